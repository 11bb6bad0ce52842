"""What each MX format costs a small language model, in perplexity.

The text is the start of Python's own language reference, which comes with Python. It needs torch
and transformers, and downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from glasshost.integrations.torch import patch_linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    total = arguments.windows * arguments.length
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=total)
    windows = torch.tensor(tokens["input_ids"]).view(arguments.windows, 1, arguments.length)
    for weights in (None, "e4m3", "e5m2", "e2m1"):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        patch_linear(model.model, weights)  # The output layer is tied to the embedding.
        with torch.no_grad():
            loss = sum(model(x, labels=x).loss.item() for x in windows) / len(windows)
        print(f"{weights or 'float32':8}{math.exp(loss):.2f}")


if __name__ == "__main__":
    main()
