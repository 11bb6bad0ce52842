"""The work that is timed: an op or a fused function on tensors, and the same for the peers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.bench.timing import BenchContext
from glasshost.core.op import Op
from glasshost.ops.fuse.cases import functions
from glasshost.ops.fuse.take import Take
from glasshost.ops.linalg.bench.libraries import Computation, Library
from glasshost.ops.linalg.op import ASSUMPTIONS, Cholesky, Eigh, Inv, Qr, Slogdet, Solve, Svd

_FACTORISATIONS: dict[str, Any] = {x.name: x for x in (Cholesky, Inv, Slogdet, Eigh, Svd, Qr)}
# The name of an op, or for a solve its `assume_a`.
KINDS = (*_FACTORISATIONS, *ASSUMPTIONS)


class Task(NamedTuple):
    title: str
    op: Op
    # The peers' arguments. Each has one batch axis, which is 1 if all problems share the operand.
    tensors: Sequence[Any]
    compute: Computation


class Shape(NamedTuple):
    """Of one problem. A solve's sides are those of its b."""

    kind: str
    rows: int
    columns: int
    dtype: str = "float32"

    @property
    def elements(self) -> int:
        """In its inputs and its results."""
        rows, columns, rank = self.rows, self.columns, min(self.rows, self.columns)
        if self.kind in ASSUMPTIONS:
            return rows * (rows + 2 * columns)
        factors = rank * (rows + columns)
        results = {"slogdet": 2, "eigh": rank * (rows + 1), "svd": factors + rank, "qr": factors}
        return rows * columns + results.get(self.kind, rows * columns)

    def __str__(self) -> str:
        name = f"solve {self.kind}" if self.kind in ASSUMPTIONS else self.kind
        return f"{self.dtype} {name} {self.rows}x{self.columns}"


def long_batch(bench: BenchContext, elements: int, dtype: str) -> int:
    """So many problems have half a gigabyte of traffic."""
    return max(2, math.ceil(bench.traffic_bytes / 4 / (elements * ITEMSIZE[dtype])))


def operands(bench: BenchContext, shape: Shape, count: int | None = None) -> list[Any]:
    """No problem fails, and those that can pivot or iterate have to."""
    kind, rows, columns, dtype = shape
    count = count or long_batch(bench, shape.elements, dtype)
    if kind in ("svd", "qr", "eigh"):
        a = bench.random((count, rows, columns), dtype)
        return [a + a.mT if kind == "eigh" else a]
    if kind in ("cholesky", "pos"):
        a = _definite(bench, count, rows, dtype)
    elif kind in ("lower", "upper"):
        a = (torch.tril if kind == "lower" else torch.triu)(_dominant(bench, count, rows, dtype))
    else:
        shifts = (rows * bench.random((count, 1, 1), "float32")).long()
        order = (torch.arange(rows, device=shifts.device)[:, None] + shifts) % rows
        a = _dominant(bench, count, rows, dtype).gather(1, order.expand(-1, -1, rows))
    return [a, bench.random((count, rows, columns), dtype)] if kind in ASSUMPTIONS else [a]


def of_op(shape: Shape, tensors: Sequence[Any]) -> Task:
    if (kind := shape.kind) in ASSUMPTIONS:
        op = Solve(tensors[0], tensors[1], assume_a=kind)
        return Task(str(shape), op, tensors, lambda library, a, b: library.solve(a, b, kind))
    op = _FACTORISATIONS[kind](*tensors)
    return Task(str(shape), op, tensors, lambda library, a: library.factorise(a, kind))


def kalman(bench: BenchContext, n: int, m: int, dtype: str = "float32") -> Task:
    """With n states and m measurements. Each filter has all its own matrices."""
    count = long_batch(bench, 4 * n * n + 2 * n + m * (n + m + 1), dtype)
    p, q, r = (_definite(bench, count, side, dtype) for side in (n, n, m))
    f, h = (bench.random((count, rows, n), dtype) / n**0.5 for rows in (n, m))
    x, z = (bench.random((count, rows), dtype) for rows in (n, m))
    identity = torch.eye(n, dtype=x.dtype, device=x.device)[None]
    title = f"{dtype} Kalman step, {n} states, {m} measurements"
    op = functions.kalman.op(x, p, f, q, h, r, z)
    return Task(title, op, (x[..., None], p, f, q, h, r, z[..., None], identity), _kalman)


def riccati(bench: BenchContext, n: int, m: int, dtype: str = "float32") -> Task:
    """With n states and m controls."""
    count = long_batch(bench, 4 * n * n + m * (2 * n + m), dtype)
    p, q, r = (_definite(bench, count, side, dtype) for side in (n, n, m))
    a, b = (bench.random((count, n, columns), dtype) / n**0.5 for columns in (n, m))
    title = f"{dtype} Riccati step, {n} states, {m} controls"
    return Task(title, functions.riccati.op(p, a, b, q, r), (p, a, b, q, r), _riccati)


def skinning(bench: BenchContext, bones: int, dtype: str = "float32") -> Task:
    """Each vertex blends four bones, which are drawn at random."""
    count = long_batch(bench, 3 + 4 + 4 + 3, dtype)
    vertices, weights = (bench.random((count, n), dtype) for n in (3, 4))
    joints = bench.random((count, 4), "float32").mul_(100 * bones).int() % bones
    matrices = bench.random((bones, 3, 4), dtype)
    op = functions.skin.op(vertices, weights, *(Take(matrices, x) for x in joints.unbind(1)))
    title = f"{dtype} skinning, 4 of {bones} bones"
    return Task(title, op, (vertices, weights, joints), partial(_skinning, matrices))


def _skinning(bones: Any, library: Library, vertices: Any, weights: Any, joints: Any) -> Any:
    """For torch alone. It has no `bmm`, which is slow for so many tiny matrices."""
    blend = (weights[:, :, None, None] * bones[joints]).sum(1)
    return (blend[:, :, :3] * vertices[:, None]).sum(2) + blend[:, :, 3]


def _kalman(library: Library, *arrays: Any) -> tuple[Any, Any]:
    (x, p, f, q, h, r, z, identity), product = arrays, library.product
    x, p = product(f, x), product(product(f, p), _transposed(f), q)
    hp = product(h, p)
    gain = _transposed(library.solve(product(hp, _transposed(h), r), hp))
    rest, noise = product(gain, h, identity, -1), product(product(gain, r), _transposed(gain))
    x = product(gain, product(h, x, z, -1), x)
    return x[..., 0], product(product(rest, p), _transposed(rest), noise)


def _riccati(library: Library, *arrays: Any) -> tuple[Any, Any]:
    (p, a, b, q, r), product = arrays, library.product
    pa = product(p, a)
    coupling = product(_transposed(b), pa)
    gain = library.solve(product(_transposed(b), product(p, b), r), coupling)
    return product(_transposed(coupling), gain, product(_transposed(a), pa, q), -1), gain


def _transposed(x: Any) -> Any:
    return x.swapaxes(-1, -2)


def _dominant(bench: BenchContext, count: int, side: int, dtype: str) -> Any:
    """Each diagonal element outweighs the rest of its row, and of its column."""
    a = bench.random((count, side, side), dtype).clamp_(-2, 2).div_(3 * side)
    a.diagonal(0, 1, 2).add_(1)
    return a


def _definite(bench: BenchContext, count: int, side: int, dtype: str) -> Any:
    a = _dominant(bench, count, side, dtype)
    return a + a.mT
