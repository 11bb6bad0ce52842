"""A feed-forward layer and an expert layer, each split over processes.

Run it with `torchrun --nproc-per-node 2`.
glasshost computes on one device. Moving results between devices is torch.distributed's job.
"""

import argparse
import os
from typing import Any

import torch
from torch import distributed

import glasshost as gh

TOKENS, WIDTH, HIDDEN = 24, 96, 384
EXPERTS, TOP_K, EXPERT_HIDDEN = 8, 2, 32


def layer(x: Any, up: Any, down: Any, device: str | None) -> Any:
    """Each rank has some of the hidden units, so the results only have to be added."""
    hidden = gh.run(gh.Gemm(x, up.T, activation="gelu"), device=device)
    result = gh.run(gh.Gemm(hidden, down.T), device=device)
    distributed.all_reduce(result)
    return result


def expert_layer(x: Any, w_in: Any, w_out: Any, ids: Any, weights: Any, device: str | None) -> Any:
    """Each rank has an equal share of the experts. The others get the id -1, and add nothing."""
    own = ids - distributed.get_rank() * len(w_in)
    own = own.where((own >= 0) & (own < len(w_in)), -1)
    result = gh.run(gh.MoE(x, w_in.mT, w_out.mT, own, weights), device=device)
    distributed.all_reduce(result)
    return result


def check_experts(x: Any, home: str, device: str | None) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    assert EXPERTS % ranks == 0, "the ranks must divide the experts"
    w_in = torch.randn(EXPERTS, 2 * EXPERT_HIDDEN, WIDTH) / WIDTH**0.5
    w_out = torch.randn(EXPERTS, WIDTH, EXPERT_HIDDEN)
    weights, ids = torch.randn(TOKENS, EXPERTS).softmax(-1).topk(TOP_K)
    own = x, w_in.chunk(ranks)[rank], w_out.chunk(ranks)[rank], ids, weights
    x_here, in_here, out_here, ids_here, weights_here = (each.to(home) for each in own)
    result = expert_layer(x_here, in_here, out_here, ids_here, weights_here, device).cpu()

    gate, up = torch.einsum("th,tjih->tji", x, w_in[ids]).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    expected = torch.einsum("tj,tji,tjhi->th", weights, hidden, w_out[ids])
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    print(f"rank {rank} of {ranks} agrees with all the experts\n", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="keep the tensors on the host, and compute here")
    device = parser.parse_args().device
    has_gpu_each = not device and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    home = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu_each else "cpu"
    if has_gpu_each:
        torch.cuda.set_device(home)
    distributed.init_process_group("nccl" if has_gpu_each else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)  # So that every rank makes the same whole layer.
    x, up, down = torch.randn(TOKENS, WIDTH), torch.randn(HIDDEN, WIDTH), torch.randn(WIDTH, HIDDEN)
    own = x, up.tensor_split(ranks)[rank], down.tensor_split(ranks, dim=1)[rank]
    x_here, up_here, down_here = (each.to(home) for each in own)
    result = layer(x_here, up_here, down_here, device).cpu()

    expected = torch.nn.functional.gelu(x.double() @ up.double().T) @ down.double().T
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-2)
    print(f"rank {rank} of {ranks} agrees with the whole layer\n", end="")
    check_experts(x, home, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
