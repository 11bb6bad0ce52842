"""A language model answers several prompts at once, over a paged cache.

A new prompt joins at each step, so one PagedAttention call has its prefill beside the others'
decodes. It needs torch and transformers, and downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import argparse
import logging
import re
import time
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import glasshost as gh
from glasshost.integrations.torch import patch_linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is a Kalman filter?", "Name three rivers.", "Why is the sky blue?")
PAGE_SIZE = 16


@dataclass
class Request:
    tokens: list[int]
    prompt_length: int
    # How many of the tokens are in the cache, and on which pages.
    cached: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Decisions(logging.Handler):
    """The kernels that glasshost reports for each op."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: dict[str, set[str]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.match(r"(\w+) .*?: ([\w.]+) \(", record.getMessage()):
            self.kernels.setdefault(found[1], set()).add(found[2])


class Engine:
    def __init__(self, model: Any, pages: int) -> None:
        config = model.config
        token = config.num_key_value_heads, config.head_dim
        shape = config.num_hidden_layers, 2, pages, PAGE_SIZE, *token
        self.model, self.free_pages = model, count()
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        AttentionInterface.register("paged_example", self._attend)
        model.set_attn_implementation("paged_example")

    def step(self, requests: list[Request]) -> None:
        """Feeds each request's new tokens, packed as one sequence, and appends the next."""
        for request in requests:
            while len(request.pages) * PAGE_SIZE < len(request.tokens):
                request.pages.append(next(self.free_pages))
        new = [(x, i) for x in requests for i in range(x.cached, len(x.tokens))]
        lengths = [len(x.tokens) - x.cached for x in requests]
        width = max(len(x.pages) for x in requests)
        self.slots = self._tensor(
            [x.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for x, i in new]
        )
        self.batch = {
            "cu_seqlens_q": self._tensor([0, *accumulate(lengths)]),
            "kv_lens": self._tensor([len(x.tokens) for x in requests]),
            "block_table": self._tensor([(x.pages + [-1] * width)[:width] for x in requests]),
            "max_q_len": max(lengths),
        }
        logits = self.model(
            self._tensor([[x.tokens[i] for x, i in new]]),
            position_ids=self._tensor([[i for _, i in new]]),
            logits_to_keep=self.batch["cu_seqlens_q"][1:] - 1,
            use_cache=False,
        ).logits
        for request, token in zip(requests, logits[0].argmax(-1).tolist(), strict=True):
            request.cached = len(request.tokens)
            request.tokens.append(token)

    def _attend(self, layer: Any, *arrays: Any, scaling: float, **_: Any) -> tuple[Any, None]:
        q, k, v = (x[0].transpose(0, 1) for x in arrays[:3])
        caches = self.caches[layer.layer_idx]
        gh.run(gh.WriteCache(k, v, caches[0], caches[1], self.slots))
        op = gh.PagedAttention(q, caches[0], caches[1], scale=scaling, **self.batch)
        return gh.run(op)[None], None

    def _tensor(self, values: list[Any]) -> Any:
        return torch.tensor(values, device=self.model.device)


def answer(engine: Engine, prompts: list[list[int]], most: int, end: int) -> list[list[int]]:
    requests = [Request(list(tokens), len(tokens)) for tokens in prompts]
    for admitted in count(1):
        running = [x for x in requests[:admitted] if len(x.answer) < most and end not in x.answer]
        if running:
            engine.step(running)
        elif admitted >= len(requests):
            break
    return [x.answer for x in requests]


def best_device() -> str:
    """Of those that both torch and glasshost can use."""
    platforms = {device.name.partition(":")[0] for device in gh.devices()}
    if platforms & {"cuda", "hip"} and torch.cuda.is_available():
        return "cuda"
    return "mps" if "metal" in platforms and torch.backends.mps.is_available() else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=40, help="the longest answer")
    parser.add_argument("--weights", choices=("e4m3", "e2m1"), help="quantise to this MX format")
    arguments, device = parser.parse_args(), best_device()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    chats = [[{"role": "user", "content": text}] for text in arguments.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    pages = sum((len(x) + arguments.tokens) // PAGE_SIZE + 1 for x in prompts)
    engine = Engine(patch_linear(model, arguments.weights), pages)

    logger, decisions = logging.getLogger("glasshost.dispatch"), Decisions()
    logger.setLevel(logging.INFO)
    logger.addHandler(decisions)
    start = time.perf_counter()
    with torch.no_grad():
        answers = answer(engine, prompts, arguments.tokens, tokenizer.eos_token_id)
    seconds = time.perf_counter() - start
    for text, tokens in zip(arguments.prompts, answers, strict=True):
        print(f"> {text}\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n")
    print(f"{sum(map(len, answers)) / seconds:.1f} tokens a second on {device}, with any compiling")
    for op, kernels in decisions.kernels.items():
        print(f"{op} ran on {', '.join(sorted(kernels))}")


if __name__ == "__main__":
    main()
