"""The suite `small`: long batches of small products, as a share of the memory's speed."""

from collections.abc import Iterator
from functools import partial

import torch

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.survey import SHARE_OF_MUST
from glasshost.bench.timing import COPY, BenchContext
from glasshost.ops.gemm.op import Gemm, Gemv

BMM = "torch.bmm"
# For sides from 65 to 127. Their geometric mean must reach 1.4, and so each of them this.
MEDIUM = Bar(BMM, SHARE_OF_MUST * 1.4, 2.0)

_UP_TO_16 = (3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_UP_TO_32 = (*_UP_TO_16, 20, 24, 31, 32)


def gemm(bench: BenchContext, m: int, n: int, k: int, dtype: str, form: str = "") -> Gemm:
    """`form` is "", "b transposed", "a broadcast" or "with c"."""
    elements = m * k * (form != "a broadcast") + k * n + m * n * (2 if form == "with c" else 1)
    count = max(2, bench.traffic_bytes // (elements * ITEMSIZE[dtype]))
    a = bench.random((1 if form == "a broadcast" else count, m, k), dtype)
    b = (
        bench.random((count, n, k), dtype).mT
        if form == "b transposed"
        else bench.random((count, k, n), dtype)
    )
    c = bench.random((count, m, n), dtype) if form == "with c" else None
    return Gemm(a, b, c=c, out=bench.empty((count, m, n), dtype))


def gemv(bench: BenchContext, n: int, dtype: str) -> Gemv:
    count = max(2, bench.traffic_bytes // ((n * n + 2 * n) * ITEMSIZE[dtype]))
    a, x = bench.random((count, n, n), dtype), bench.random((count, n), dtype)
    return Gemv(a, x, out=torch.empty_like(x))


def _race_gemm(
    bench: BenchContext, sides: tuple[int, int, int], dtype: str, form: str, bars: list[Bar]
) -> list[Row]:
    op = gemm(bench, *sides, dtype, form)
    title = f"{dtype} {'x'.join(map(str, sides))} {form}".strip()
    return bench.race(title, op, bars, {BMM: lambda: torch.bmm(op.a, op.b, out=op.out)})


def _race_gemv(bench: BenchContext, n: int) -> list[Row]:
    return bench.race(
        f"float32 gemv {n}x{n}", gemv(bench, n, "float32"), [Bar(COPY, 0.85, 0.98)], {}
    )


def _race_rotations(bench: BenchContext) -> list[Row]:
    points = bench.random((12, bench.count(100_000), 3, 1), "float32")
    op = Gemm(bench.random((12, 1, 3, 3), "float32"), points, out=torch.empty_like(points))
    peers = {"multiply and sum": lambda: (op.a * op.b.mT).sum(-1)}
    return bench.race("float32 12 rotations of points", op, [Bar("multiply and sum", 1.0)], peers)


def _race_long(bench: BenchContext, count: int, side: int, form: str) -> list[Row]:
    """Two sides are tiny and one is long."""
    length = max(65, bench.traffic_bytes // (count * 2 * side * 4))
    x, y = (bench.random((count, length, side), "float32") for _ in range(2))
    small = bench.random((count, side, side), "float32")
    a, b = {"points": (x, small), "columns": (small, x.mT.contiguous()), "JᵀJ": (x.mT, y)}[form]
    title = f"float32 {form}, {count} of {a.shape[1]}x{b.shape[2]}x{a.shape[2]}"
    return bench.race(title, Gemm(a, b), [Bar(COPY, 0.70, 0.95)], {})


def _race_interleaved(bench: BenchContext) -> list[Row]:
    plain, peer = gemm(bench, 6, 6, 6, "float32"), "contiguous"
    arrays = {name: x.permute(1, 2, 0).contiguous() for name, x in plain.arrays().items()}
    op = plain.replacing({name: x.permute(2, 0, 1) for name, x in arrays.items()})
    peers = {peer: bench.timed_call(plain)}
    return bench.race("float32 6x6x6 batch innermost", op, [Bar(peer, 0.85, 1.0)], peers)


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    def cubes(
        sides: tuple[int, ...], dtype: str, bars: list[Bar], form: str = ""
    ) -> Iterator[Benchmark]:
        if dtype != "float64" or bench.device.target.has_float64:
            yield from (partial(_race_gemm, bench, (n, n, n), dtype, form, bars) for n in sides)

    variations, matrix_units = [Bar(COPY, 0.80, 0.95)], [Bar(COPY, 0.60, 0.95), Bar(BMM, 0.95)]
    yield from cubes(_UP_TO_32, "float32", [Bar(COPY, 0.85, 0.98), Bar(BMM)])
    yield from cubes((40, 48, 56, 64), "float32", [Bar(COPY, None, 0.90), Bar(BMM, 1.1)])
    yield from cubes((65, 72, 87, 96, 100, 111, 120, 127), "float32", [MEDIUM])
    yield from cubes(_UP_TO_16, "float64", variations)
    for form in ("b transposed", "a broadcast", "with c"):
        yield from cubes(_UP_TO_16, "float32", variations, form)
    yield partial(_race_gemm, bench, (14, 7, 14), "float32", "", variations)
    yield from cubes((*_UP_TO_32, 33, 40, 48, 50, 63, 64), "bfloat16", matrix_units)
    yield from cubes((24, 31, 32, 40, 48, 50, 52, 63, 64), "float64", matrix_units)
    yield from (partial(_race_gemv, bench, n) for n in (3, 5, 6, 14, 20, 32, 55, 64))
    yield partial(_race_rotations, bench)
    yield partial(_race_interleaved, bench)
    for form, count, side in (
        *(("points", 1, 3), ("points", 999, 4), ("points", 1, 8), ("columns", 1, 3)),
        *(("JᵀJ", 1, 6), ("JᵀJ", 999, 8), ("JᵀJ", bench.count(200_000), 3)),
    ):
        yield partial(_race_long, bench, count, side, form)
