"""The suite `linalg`: long batches of each op, some fused functions, and a first call."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.ops.linalg.bench import bars, tasks
from glasshost.ops.linalg.bench.libraries import TORCH, OneByOne, Torch, installed
from glasshost.ops.linalg.bench.races import race
from glasshost.ops.linalg.bench.tasks import Shape, Task
from glasshost.ops.linalg.op import ASSUMPTIONS

# For each kind: its sides in float32, and in float64. A solve has one right side.
_SIDES = {
    "cholesky": ((2, 3, 4, 6, 8, 14, 16, 24, 32, 64), (3, 14, 32)),
    "pos": ((3, 6, 14, 16, 24, 32, 48), (6, 16, 32)),
    "lower": ((3, 16, 32), (16,)),
    "upper": ((7, 24), (32,)),
    "gen": ((3, 6, 8, 16, 32, 64), (8,)),
    "inv": ((3, 6, 8, 16, 32, 40), (4, 8)),
    "slogdet": ((3, 8, 24), (8,)),
    "eigh": ((3, 6, 16, 32), (3, 12)),
    "svd": ((3, 6, 16, 32), (3, 12)),
    "qr": ((3, 16, 48), (12,)),
}
SHAPES = (
    *(
        Shape(kind, n, 1 if kind in ASSUMPTIONS else n, dtype)
        for kind, each in _SIDES.items()
        for dtype, sides in zip(("float32", "float64"), each, strict=True)
        for n in sides
    ),
    *(Shape("pos", 7, 14), Shape("svd", 12, 6), Shape("qr", 24, 6)),
)

_FIRST_CALL_LIMIT, _FIRST_CALL_GOAL = 3.0, 1.0
# The driver starts before the clock does. Tracing, compiling and any self-test come after.
_TIME_FIRST_CALL = """
import sys, time, numpy, glasshost as gh
from glasshost.ops.fuse.cases.functions import kalman
shapes = (6,), (6, 6), (6, 6), (6, 6), (3, 6), (3, 3), (3,)
one = (numpy.eye(*x) if len(x) == 2 else numpy.ones(x) for x in shapes)
arrays = [gh.to_device(numpy.array([x] * 1000, "float32"), sys.argv[1]) for x in one]
start = time.perf_counter()
kalman(*arrays)[0].numpy()
print(time.perf_counter() - start)
"""


def _race_op(bench: BenchContext, shape: Shape) -> list[Row]:
    task = tasks.of_op(shape, tasks.operands(bench, shape))
    return race(bench, task, [bars.bar_of(shape)], installed(bench.torch_device))


def _race_fused(bench: BenchContext, make: Callable[[], Task], *own: Bar) -> list[Row]:
    libraries = [OneByOne(), *installed(bench.torch_device)]
    return race(bench, make(), [bars.ANY_FUSED, *own], libraries)


def _race_skinning(bench: BenchContext) -> list[Row]:
    """torch indexes first, and then computes on the gathered copy."""
    return race(bench, tasks.skinning(bench, 128), [Bar(TORCH, 1.0)], [Torch()])


def _first_call(bench: BenchContext) -> list[Row]:
    command = [sys.executable, "-c", _TIME_FIRST_CALL, bench.device.name]
    with tempfile.TemporaryDirectory() as folder:
        # NVIDIA's driver and compiler keep a cache of their own.
        cold = {**os.environ, "GLASSHOST_CACHE": folder, "CUDA_CACHE_DISABLE": "1"}
        seconds = float(subprocess.check_output(command, env=cold))
    bar = Bar("the limit", 1.0, _FIRST_CALL_LIMIT / _FIRST_CALL_GOAL)
    return [Row.against(bar, "first Kalman step, cold cache", "", seconds, _FIRST_CALL_LIMIT)]


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    fused, has_float64 = partial(_race_fused, bench), bench.device.target.has_float64
    yield partial(fused, partial(tasks.kalman, bench, 6, 3), bars.KALMAN)
    yield partial(fused, partial(tasks.riccati, bench, 14, 7), bars.RICCATI)
    yield partial(fused, partial(tasks.kalman, bench, 15, 6))
    yield partial(fused, partial(tasks.riccati, bench, 28, 14))
    if has_float64:
        yield partial(fused, partial(tasks.kalman, bench, 6, 3, "float64"))
    yield partial(_race_skinning, bench)
    yield partial(_first_call, bench)
    yield from (partial(_race_op, bench, x) for x in SHAPES if has_float64 or x.dtype == "float32")
