"""Random weights in each layout that checkpoints have, for the benchmarks of products."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from glasshost.bench.timing import BenchContext
from glasshost.dispatch import run
from glasshost.kit.sizes import ceil_div
from glasshost.ops.quantize.bench import mx_weights
from glasshost.ops.quantize.op import Dequantize

_FP8 = "float8_e4m3fn"
# Trained weights are about this large.
_SIZE = 0.02


class Checkpoint(NamedTuple):
    bits: int
    # From a bfloat16 `b [..., K, N]` that is stored `[..., N, K]`, to an operand of its shape.
    weights: Callable[[BenchContext, Any], Dequantize]


def _bytes(bench: BenchContext, b: Any, bits: int) -> Any:
    *batch, k, n = b.shape
    return _uniform(bench, (*batch, n, k * bits // 8), 256).to(torch.uint8).mT


def _uniform(bench: BenchContext, shape: tuple[int, ...], end: float) -> Any:
    """From 0 to just under `end`."""
    return torch.special.ndtr(bench.random(shape, "float32")).mul_(0.999 * end)


def _blocks(bench: BenchContext, b: Any, block: tuple[int, int], end: float) -> Any:
    """A value from half of `end` to `end` for each block, stored as the weights are."""
    *batch, k, n = b.shape
    shape = (*batch, ceil_div(n, block[1]), ceil_div(k, block[0]))
    return _uniform(bench, shape, end / 2).add_(end / 2).mT


def _integers(bits: int, bench: BenchContext, b: Any) -> Dequantize:
    block, zero = (128, 1), 1 << (bits - 1)
    scales = _blocks(bench, b, block, _SIZE / zero).to(b.dtype)
    return Dequantize(
        _bytes(bench, b, bits), scales, f"uint{bits}", block=block, axis=-2, zeros=zero
    )


def _awq(bench: BenchContext, b: Any) -> Dequantize:
    """Its scales are float16 beside any activations. They and its zeros are dense along N."""
    block = (128, 1)
    scales = _blocks(bench, b, block, _SIZE / 8).contiguous().half()
    zeros = _blocks(bench, b, block, 11).contiguous().to(torch.uint8)
    return Dequantize(_bytes(bench, b, 4), scales, "uint4", block=block, axis=-2, zeros=zeros)


def _affine(bench: BenchContext, b: Any) -> Dequantize:
    block = (64, 1)
    scales = _blocks(bench, b, block, _SIZE / 8).to(b.dtype)
    codes = _bytes(bench, b, 4)
    return Dequantize(codes, scales, "uint4", block=block, axis=-2, biases=-7.5 * scales)


def _nvfp4(bench: BenchContext, b: Any) -> Dequantize:
    block = (16, 1)
    scales = _blocks(bench, b, block, 448).to(getattr(torch, _FP8))
    codes = _bytes(bench, b, 4)
    return Dequantize(codes, scales, "e2m1", block=block, axis=-2, factor=_SIZE / 2688)


def _fp8(block: tuple[int, int] | None, bench: BenchContext, b: Any) -> Dequantize:
    block = block or (b.shape[-2], 1)
    codes = (64 * b).to(getattr(torch, _FP8))
    return Dequantize(codes, _blocks(bench, b, block, _SIZE / 64), block=block)


CHECKPOINTS = {
    "MXFP4": Checkpoint(4, lambda _, b: mx_weights(b, "e2m1")),
    "W4A16": Checkpoint(4, lambda bench, b: _integers(4, bench, b)),
    "AWQ": Checkpoint(4, _awq),
    "NVFP4": Checkpoint(4, _nvfp4),
    "MLX affine": Checkpoint(4, _affine),
    "MXFP8": Checkpoint(8, lambda _, b: mx_weights(b, "e4m3")),
    "block FP8": Checkpoint(8, lambda bench, b: _fp8((128, 128), bench, b)),
    "channel FP8": Checkpoint(8, lambda bench, b: _fp8(None, bench, b)),
    "W8A16": Checkpoint(8, lambda bench, b: _integers(8, bench, b)),
}


def quantized(bench: BenchContext, checkpoint: str, b: Any) -> Dequantize:
    """Weights in that layout. Their values are written to `b`, for the peer."""
    weights = CHECKPOINTS[checkpoint].weights(bench, b)
    run(weights.replacing({"out": b}))
    return weights


def checkpoints_of(bits: int) -> list[str]:
    return [name for name, x in CHECKPOINTS.items() if x.bits == bits]


def bar_between(bars: Mapping[int, float], rows: float) -> float:
    """The bars are listed by rows. Between two of those it falls evenly with each doubling."""
    rows = min(max(rows, min(bars)), max(bars))
    low, high = next((low, high) for low, high in pairwise(bars) if rows <= high)
    return bars[low] + (bars[high] - bars[low]) * math.log(rows / low, high / low)
