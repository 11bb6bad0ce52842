"""The ops on the CPU, at any size. They call the primitives directly, so they need no graph."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from glasshost.core.numpy_step import numpy_recipe
from glasshost.core.recipe import Recipe
from glasshost.ops.linalg.evaluation import Apply, apply_primitive
from glasshost.ops.linalg.formulas import FORMULAS
from glasshost.ops.linalg.lapack import Batch, transposed
from glasshost.ops.linalg.problem import LinalgProblem

# The problems are taken about so many elements at a time, so that temporaries stay in the cache.
_CHUNK_ELEMENTS = 1 << 18
_FEW_COLUMNS = 8


class _Arrays:
    """With `out`, a primitive of lapack.py can write its result in place, which spares a copy."""

    constant = staticmethod(np.asarray)

    def __init__(self, apply: Apply, out: Batch | None) -> None:
        self._apply = apply
        self._out = () if out is None else (out,)

    def apply(self, primitive: str, *operands: Batch) -> Sequence[Batch]:
        return self._apply(primitive, *operands, *self._out)


def recipe(problem: LinalgProblem) -> Recipe:
    return numpy_recipe(problem, compute, "lapack")


def compute(p: LinalgProblem, arrays: dict[str, Any], apply: Apply = apply_primitive) -> None:
    shapes = p.shapes

    def matrices(name: str) -> Batch:
        x, own = arrays[name], shapes[name]
        if x.shape != (*p.batch, *own):
            x = np.broadcast_to(x, (*p.batch, *own))
        with_axes: Batch = x[..., *[None] * (2 - len(own)), *[slice(None)] * len(own)]
        return with_axes

    inputs, outputs = [*map(matrices, p.argument_names)], [*map(matrices, p.outputs)]
    is_lapack = apply is apply_primitive
    direct = outputs[0] if "out" in p.outputs and is_lapack else None
    if direct is not None and (p.settings.get("upper") or p.settings.get("is_vector")):
        direct = transposed(direct)  # As the formula transposes the primitive's result.
    for chunk in _chunks(p.batch, _chunk_length(p, is_lapack)):
        algebra: Any = _Arrays(apply, None if direct is None else direct[chunk])
        *results, info = FORMULAS[p.op](algebra, *(x[chunk] for x in inputs), **p.settings)
        if info.any():
            results = [np.where(info != 0, np.nan, x) for x in results]
        for output, x in zip(outputs, (*results, info), strict=False):
            _assign(output[chunk], x)


def _assign(out: Batch, x: Batch) -> None:
    """NumPy's inner loop follows the rows of `out`, and is slow if they are short."""
    rows, columns = x.shape[-2:]
    if columns <= _FEW_COLUMNS < rows and x.strides[-2] < x.strides[-1]:
        for j in range(columns):
            out[..., j] = x[..., j]
    else:
        out[...] = x


def _chunk_length(p: LinalgProblem, is_lapack: bool) -> int:
    sizes = [*map(math.prod, p.cores)]
    if not is_lapack and p.settings.get("assume_a") in ("lower", "upper"):
        sizes[0] //= 16  # Our loops read a triangle where it lies, if one stride walks the batch.
    if not is_lapack and p.op in ("qr", "svd"):
        sizes[0] *= 2  # Our loops keep several arrays as large as the matrix.
    return max(_CHUNK_ELEMENTS // max(1, *sizes), 1)


def _chunks(batch: tuple[int, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut the batch into views of at most so many problems."""
    if math.prod(batch) <= most:
        yield (...,)
    elif (inner := math.prod(batch[1:])) <= most:
        step = most // inner
        yield from ((slice(first, first + step),) for first in range(0, batch[0], step))
    else:
        yield from ((i, *rest) for i in range(batch[0]) for rest in _chunks(batch[1:], most))
