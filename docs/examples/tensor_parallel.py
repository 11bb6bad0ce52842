"""A feed-forward layer, split over processes. Run it with `torchrun --nproc-per-node 2`.

glasshost computes on one device. Moving results between devices is torch.distributed's job.
"""

import argparse
import os
from typing import Any

import torch
from torch import distributed

import glasshost as gh

TOKENS, WIDTH, HIDDEN = 24, 96, 384


def layer(x: Any, up: Any, down: Any, device: str | None) -> Any:
    """Each rank has some of the hidden units, so the results only have to be added."""
    hidden = gh.run(gh.Gemm(x, up.T, activation="gelu"), device=device)
    result = gh.run(gh.Gemm(hidden, down.T), device=device)
    distributed.all_reduce(result)
    return result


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
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
