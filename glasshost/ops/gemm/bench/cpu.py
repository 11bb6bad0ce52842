"""Products in the suite `cpu`, against NumPy, or against torch for what NumPy lacks."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import find_device
from glasshost.ops.gemm.bench.large import linear
from glasshost.ops.gemm.op import Gemm
from glasshost.ops.sparse.op import GatherGemm, GroupedGemm, MaskedGemm, SegmentedGemm

_NUMPY, _TORCH = [Bar("NumPy", 0.9)], [Bar("torch", 0.9)]


def _square(bench: BenchContext, dtype: str) -> list[Row]:
    op = linear(bench, 1024, 1024, 1024, dtype)
    a, b, out = (x.numpy() for x in (op.a, op.b, op.out))
    peers = {"numpy.matmul": lambda: np.matmul(a, b, out=out)}
    return bench.race(f"{dtype} 1024x1024x1024", op, [Bar("numpy.matmul", 1 / 1.2)], peers)


def _layer(bench: BenchContext, dtype: str, rows: int, activation: str) -> list[Row]:
    n, k = bench.sides(4096, 1024, unit=16)
    x, w, bias = (bench.random(shape, dtype) for shape in ((rows, k), (n, k), (n,)))
    x /= k**0.5
    op, activate = Gemm(x, w.mT, bias=bias, activation=activation), getattr(functional, activation)
    peers = {"torch": lambda: activate(functional.linear(x, w, bias))}
    return bench.race(f"{dtype} {rows}x{n}x{k} with bias and {activation}", op, _TORCH, peers)


def _experts(bench: BenchContext, rows: int) -> list[Row]:
    (n, k), offsets = bench.sides(1024, 1024, unit=16), range(0, 9 * rows, rows)
    x, w = bench.random((8 * rows, k), "bfloat16"), bench.random((8, n, k), "bfloat16").mT
    peers = {"torch": lambda: torch.cat([y @ z for y, z in zip(x.split(rows), w, strict=True)])}
    op = GroupedGemm(x, w, bench.indices(offsets))
    return bench.race(f"bfloat16 8 experts of {rows}x{n}x{k}", op, _TORCH, peers)


def _gathers(bench: BenchContext) -> list[Row]:
    count = bench.count(40_000)
    a, b = (bench.random((count, 6, 6), "float32") for _ in range(2))
    picks = np.random.default_rng(0).integers(count, size=count)
    op = GatherGemm(a, b, b_index=bench.indices(picks))
    peers = {"NumPy": lambda: a.numpy() @ b.numpy()[picks]}
    return bench.race("float32 gathered 6x6 products", op, _NUMPY, peers)


def _segments(bench: BenchContext) -> list[Row]:
    ends = [*pairwise(range(0, 20 * bench.count(4000) + 1, 20))]
    j = bench.random((ends[-1][1], 6), "float32")
    op, x = SegmentedGemm(j.mT, j, bench.indices(ends)), j.numpy()
    peers = {"NumPy": lambda: np.stack([x[first:end].T @ x[first:end] for first, end in ends])}
    return bench.race("float32 6x6 sums over segments of 20", op, _NUMPY, peers)


def _masked(bench: BenchContext) -> list[Row]:
    (side,) = bench.sides(768, unit=32)
    a, b = (bench.random((side, side), "float32") for _ in range(2))
    mask = np.random.default_rng(0).random((side // 32, side // 32)) < 0.5
    op = MaskedGemm(a, b, block_size=32, mask_b=torch.from_numpy(mask))
    blocks = b.numpy().reshape(len(mask), 32, len(mask), 32)
    peers = {"NumPy": lambda: a.numpy() @ (blocks * mask[:, None, :, None]).reshape(side, side)}
    return bench.race(f"float32 {side}x{side}x{side} with half of b masked", op, _NUMPY, peers)


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    host = BenchContext(find_device("cpu"), bench.scale)
    yield from (partial(_square, host, dtype) for dtype in ("float32", "float64"))
    yield from (partial(_layer, host, dtype, 1, "silu") for dtype in ("bfloat16", "float16"))
    yield partial(_layer, host, "bfloat16", 256, "silu")
    yield partial(_layer, host, "float32", 256, "gelu")
    yield from (partial(_experts, host, rows) for rows in (2, 64))
    yield from (partial(race, host) for race in (_gathers, _segments, _masked))
