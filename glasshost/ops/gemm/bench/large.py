"""The suite `gemm`: large products, with the weights stored [N, K] as a linear layer's are."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch.nn import functional

from glasshost.arrays import spec
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import COPY, BenchContext
from glasshost.dispatch import explain, options, plan
from glasshost.ops.gemm.op import Gemm, Gemv

MM, MV = "torch.mm", "torch.mv"
LINEAR_GELU = "F.gelu(F.linear())"


def dense(bench: BenchContext, m: int, n: int, k: int, *, dtype: str = "bfloat16") -> Gemm:
    """At its real sizes, whatever `bench.scale` is."""
    x, weights = bench.random((m, k), dtype), bench.random((n, k), dtype)
    return Gemm(x, weights.T, out=bench.empty((m, n), dtype))


def linear(bench: BenchContext, m: int, n: int, k: int, dtype: str) -> Gemm:
    return dense(bench, *bench.sides(m, n, k, unit=1), dtype=dtype)


def _title(sides: tuple[int, int, int], dtype: str) -> str:
    return f"{dtype} {'x'.join(map(str, sides))}"


def race_plain(
    bench: BenchContext,
    sides: tuple[int, int, int],
    dtype: str,
    bars: list[Bar],
    candidate: str | None = None,
) -> list[Row]:
    op = linear(bench, *sides, dtype)
    peers = {MM: lambda: torch.mm(op.a, op.b, out=op.out)}
    return bench.race(_title(sides, dtype), op, bars, peers, candidate)


def _race_invariant(bench: BenchContext, sides: tuple[int, int, int]) -> list[Row]:
    op = linear(bench, *sides, "bfloat16")
    peers = {"our default": plan(op)}
    with options(batch_invariant=True):
        title = f"{_title(sides, 'bfloat16')}, batch invariant"
        return bench.race(title, op, [Bar("our default", 0.5, 0.9)], peers)


def _race_fused(
    bench: BenchContext, sides: tuple[int, int, int], dtype: str, activation: str, bar: Bar
) -> list[Row]:
    op = linear(bench, *sides, dtype)
    op.bias, op.activation = bench.random(op.out.shape[1:], dtype), activation
    gelu = partial(functional.gelu, approximate="tanh" if activation == "gelu_tanh" else "none")
    peers = {LINEAR_GELU: lambda: gelu(functional.linear(op.a, op.b.T, op.bias))}
    return bench.race(f"{_title(sides, dtype)}, bias, {activation}", op, [bar], peers)


def _race_gemv(bench: BenchContext, sides: tuple[int, int], is_transposed: bool) -> list[Row]:
    m, n = bench.sides(*sides, unit=1)
    a = bench.random((n, m), "bfloat16").T if is_transposed else bench.random((m, n), "bfloat16")
    x, title = bench.random((n,), "bfloat16"), f"bfloat16 gemv {m}x{n}"
    peers = {MV: partial(torch.mv, a, x)}
    return bench.race(
        title + ", transposed" * is_transposed, Gemv(a, x), [Bar(MV, 0.95, 1.15)], peers
    )


def _tiled_candidates(bench: BenchContext) -> list[str]:
    square = spec((4096, 4096), "bfloat16")
    choice = explain(Gemm(square, square.mT), device=bench.device)
    return sorted(x for x in (choice.candidate or "", *choice.outranked) if ".tiled" in x)


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    cube = (4096, 4096, 4096)
    for dtype in ("bfloat16", "float32"):
        yield partial(race_plain, bench, cube, dtype, [Bar(MM, 0.97, 1.05)])
        yield partial(_race_fused, bench, cube, dtype, "gelu_tanh", Bar(LINEAR_GELU, 1.05, 1.15))
    for sides in ((16, 3072, 768), (200, 3072, 768), (300, 8192, 2048), (2000, 3072, 768)):
        yield partial(_race_fused, bench, sides, "bfloat16", "gelu", Bar(LINEAR_GELU, 0.95, 1.15))
    for matrix, is_transposed in product(((896, 4864), (14336, 4096)), (False, True)):
        yield partial(_race_gemv, bench, matrix, is_transposed)
    for name in _tiled_candidates(bench):
        yield partial(race_plain, bench, cube, "bfloat16", [Bar(MM, 0.55, 0.65)], name)
    for odd in ((4095, 4097, 4093), (4096, 50257, 768)):
        yield partial(race_plain, bench, odd, "bfloat16", [Bar(MM, 3.5)])
    for m, n in product((1, 16, 64), (4096, 14336)):
        bars = [Bar(MM, 0.95), Bar(COPY, None, 0.93)]
        yield partial(race_plain, bench, (m, n, 4096), "bfloat16", bars)
    for sides in (cube, (16, 4096, 4096), (16, 14336, 4096)):
        yield partial(_race_invariant, bench, sides)
