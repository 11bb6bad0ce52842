"""Small problems in the suite `cpu`, against NumPy's batched code."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import find_device
from glasshost.ops.fuse.cases.functions import rodrigues
from glasshost.ops.gemm.op import Gemm
from glasshost.ops.linalg.bench import tasks
from glasshost.ops.linalg.bench.libraries import Library
from glasshost.ops.linalg.bench.tasks import Shape, Task

_NUMPY = Library("NumPy", np)
# Of a GPU's traffic. NumPy would take seconds for each call with more.
_SHARE = 1 / 32
_OTHERS = (
    *(Shape(kind, n, n) for kind in ("cholesky", "inv", "slogdet") for n in (3, 12, 32)),
    *(Shape(kind, n, n) for kind in ("eigh", "svd", "qr") for n in (3, 16)),
    *(Shape("pos", n, 1) for n in (6, 32)),
    *(Shape(kind, 24, 24, "float64") for kind in ("cholesky", "pos", "gen", "eigh")),
    *(Shape(kind, 100, 100) for kind in ("cholesky", "pos", "lower", "eigh", "svd", "qr")),
)


def _race(bench: BenchContext, make: Callable[[], Task], must: float) -> list[Row]:
    task = make()
    peers = {_NUMPY.name: _NUMPY.work(task.compute, *task.tensors)}
    return bench.race(task.title, task.op, [Bar(_NUMPY.name, must)], peers)


def _of_op(bench: BenchContext, shape: Shape) -> Task:
    return tasks.of_op(shape, tasks.operands(bench, shape))


def _products(bench: BenchContext, n: int) -> Task:
    count = tasks.long_batch(bench, 3 * n * n, "float32")
    a, b = (bench.random((count, n, n), "float32") for _ in range(2))
    return Task(f"float32 {n}x{n} products", Gemm(a, b), (a, b), Library.product)


def _rotations(bench: BenchContext) -> Task:
    w = bench.random((tasks.long_batch(bench, 12, "float32"), 3), "float32")
    return Task("float32 Rodrigues' formula", rodrigues.op(w), (w,), _rodrigues)


def _rodrigues(library: Library, w: Any) -> Any:
    (x, y, z), t = w.T, np.linalg.norm(w, axis=1)[:, None, None]
    zero = np.zeros_like(x)
    k = np.stack([zero, -z, y, z, zero, -x, -y, x, zero], axis=1).reshape(-1, 3, 3)
    return np.eye(3, dtype=w.dtype) + np.sin(t) / t * k + (1 - np.cos(t)) / t**2 * (k @ k)


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    host = BenchContext(find_device("cpu"), bench.scale * _SHARE)
    yield partial(_race, host, partial(tasks.kalman, host, 6, 3), 8)
    yield partial(_race, host, partial(_of_op, host, Shape("gen", 7, 1)), 8)
    yield partial(_race, host, partial(_products, host, 3), 3)
    yield partial(_race, host, partial(_rotations, host), 0.9)
    yield from (partial(_race, host, partial(_products, host, n), 0.9) for n in (5, 7, 12, 24))
    yield from (partial(_race, host, partial(_of_op, host, x), 0.9) for x in _OTHERS)
