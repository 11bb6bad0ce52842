"""The suite `overhead`: the host's time per call, for a new size, to compile, and to import."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

import glasshost as gh
from glasshost.arrays import HOST
from glasshost.bench.results import check
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext, Work
from glasshost.core.op import Op
from glasshost.dispatch.plugins import CALLS

_CALLS, _TURNS = 500, 41
# Row counts or batch lengths. The limit and the goal are in seconds.
_NEW_SIZES, _NEW_SIZE_LIMIT, _NEW_SIZE_GOAL = range(129, 529), 200e-6, 50e-6

_TIME_IMPORT = """
import importlib, sys, time
start = time.perf_counter()
importlib.import_module(sys.argv[1])
print(time.perf_counter() - start)
"""

# The first product starts the driver and loads the compiler; the second is the new variant.
_TIME_NEW_VARIANT = """
import sys, time, numpy, glasshost as gh
for side in (5, 24):
    a = gh.to_device(numpy.ones((100, side, side), "float32"), sys.argv[1])
    start = time.perf_counter()
    gh.run(gh.Gemm(a, a)).numpy()
print(time.perf_counter() - start)
"""


def _in_new_process(program: str, argument: str, environment: Mapping[str, str]) -> float:
    command = [sys.executable, "-c", program, argument]
    return float(subprocess.check_output(command, env={**os.environ, **environment}))


def _per_call(bench: BenchContext) -> list[Row]:
    a, b, c = (bench.random((8, 8), "float32") for _ in range(3))
    check(gh.Gemm(a, b, out=c))
    step, calls = gh.plan(gh.Gemm(a, b, out=c)), max(1, int(_CALLS * bench.scale))

    def seconds(work: Work) -> float:
        bench.device.synchronize(bench.current_stream())
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    works: list[Work] = [
        lambda: gh.run(gh.Gemm(a, b, out=c)),
        lambda: step(),
        lambda: torch.mm(a, b, out=c),
    ]
    turns = [[seconds(work) for work in works] for _ in range(_TURNS)]
    run, planned, peer = map(statistics.median, zip(*turns, strict=True))
    winner = gh.explain(gh.Gemm(a, b, out=c)).candidate or ""
    return [
        Row.against(Bar("torch.mm(out=)", 1.0, 1 / 0.6), "run, 8x8", winner, run, peer),
        Row.against(Bar("torch.mm(out=)", 1 / 0.65, 1 / 0.45), "plan, 8x8", winner, planned, peer),
    ]


def _new_size(bench: BenchContext, work: str, op_of: Callable[[int], Op]) -> list[Row]:
    """The median of calls that are not cached, but find their kernels and their traces ready."""
    ops = [op_of(size) for size in _NEW_SIZES[: bench.count(len(_NEW_SIZES))]]
    check(ops[-1])
    for op in ops:  # This compiles every variant, and runs its first-use tests.
        gh.run(op)
    CALLS.clear()

    def seconds(op: Op) -> float:
        bench.device.synchronize(bench.current_stream())
        start = time.perf_counter()
        gh.run(op)
        return time.perf_counter() - start

    median = statistics.median(map(seconds, ops))
    bar = Bar("the limit", 1.0, _NEW_SIZE_LIMIT / _NEW_SIZE_GOAL)
    winner = gh.explain(ops[-1]).candidate or ""
    return [Row.against(bar, f"new size, {work}", winner, median, _NEW_SIZE_LIMIT)]


def _new_sizes(bench: BenchContext) -> Iterator[Benchmark]:
    def linear(
        width: int, dtype: str, has_bias: bool = False, activation: str | None = None
    ) -> list[Row]:
        x, y = (bench.random((_NEW_SIZES.stop, width), dtype) for _ in range(2))
        w, bias = (
            bench.random((width, width), dtype),
            bench.random((width,), dtype) if has_bias else None,
        )
        work = ", ".join(
            filter(None, [f"Mx{width}x{width} {dtype}", "bias" * has_bias, activation])
        )
        return _new_size(
            bench, work, lambda m: gh.Gemm(x[:m], w.mT, bias=bias, activation=activation, out=y[:m])
        )

    def batch() -> list[Row]:
        a, b, c = (bench.random((_NEW_SIZES.stop, 6, 6), "float32") for _ in range(3))
        return _new_size(bench, "batch of 6x6", lambda n: gh.Gemm(a[:n], b[:n], out=c[:n]))

    yield partial(linear, 8, "float32")
    if bench.device.place != HOST:  # On the CPU the call would wait for the arithmetic.
        yield partial(linear, 1024, "float16")
        yield partial(linear, 1024, "float16", has_bias=True, activation="silu")
        yield batch


def _first_calls(bench: BenchContext) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for cache, limit, goal in (("cold", 3.0, 1.0), ("warm", 0.3, 0.05)):
            seconds = _in_new_process(
                _TIME_NEW_VARIANT, bench.device.name, {"GLASSHOST_CACHE": folder}
            )
            bar = Bar("the limit", 1.0, limit / goal)
            rows.append(Row.against(bar, f"new variant, {cache} cache", "", seconds, limit))
    return rows


def _import() -> list[Row]:
    turns = [
        [_in_new_process(_TIME_IMPORT, x, {}) for x in ("glasshost", "numpy")] for _ in range(5)
    ]
    ours, peer = map(statistics.median, zip(*turns, strict=True))
    return [Row.against(Bar("import numpy", 1 / 2, 1 / 1.3), "import glasshost", "", ours, peer)]


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    yield partial(_per_call, bench)
    yield from _new_sizes(bench)
    yield partial(_first_calls, bench)
    yield _import
