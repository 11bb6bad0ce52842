"""The factorisations of matrices that are too large to unroll, and too small for LAPACK's blocks.

They give what lapack.py's do. A problem that leaves any doubt is computed again by those, so that
failures and extreme scales are handled in one place. It needs llvmlite.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from glasshost.cpu import llvm, loops
from glasshost.ops.linalg.evaluation import apply_primitive
from glasshost.ops.linalg.lapack import Batch, transposed
from glasshost.ops.linalg.vectorised import textbook
from glasshost.ops.linalg.vectorised.task import suits_loops

# Given a function of textbook.py and its arrays, it runs that on each problem.
Run = Callable[..., None]

# About 200 microseconds, which repays waking a thread.
_ELEMENTS_FOR_A_THREAD = 1 << 16


def apply(source_hash: str, primitive: str, *operands: Batch) -> Sequence[Batch]:
    if not suits_loops(primitive, operands[0].dtype.name, [x.shape[-2:] for x in operands]):
        return apply_primitive(primitive, *operands)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
    whole = [
        x if x.shape[:-2] == batch else np.broadcast_to(x, (*batch, *x.shape[-2:]))
        for x in operands
    ]
    *results, is_sound = _PRIMITIVES[primitive](partial(_run, source_hash), *whole)
    results.append(np.zeros((*batch, 1, 1)))
    if not is_sound.all():
        again = apply_primitive(primitive, *(x[~is_sound] for x in whole))
        for x, own in zip(results, again, strict=True):
            x[~is_sound] = own
    return results


def _solve(kernel: Any, run: Run, a: Batch, b: Batch) -> tuple[Batch, Batch]:
    run(kernel, factor := _copy(a), x := _copy(b, a), _zeros(a, textbook.BLOCK, a.shape[-1]))
    return x, _are_normal(_diagonals(factor)) & _are_finite(x)


def _substitute(kernel: Any, run: Run, a: Batch, b: Batch) -> tuple[Batch, Batch]:
    run(kernel, a, x := _copy(b, a))
    return x, _are_normal(_diagonals(a)) & _are_finite(x)


def _cholesky(run: Run, a: Batch) -> tuple[Batch, Batch]:
    run(
        textbook.cholesky,
        factor := _copy(a),
        factor[..., :0],
        _zeros(a, textbook.BLOCK, a.shape[-1]),
    )
    return factor, _are_normal(_diagonals(factor))


def _slogdet(run: Run, a: Batch) -> tuple[Batch, Batch, Batch]:
    run(textbook.lu, factor := _copy(a), factor[..., :0], signs := _zeros(a, 1, a.shape[-1]))
    pivots = _diagonals(factor) * signs
    logarithm = np.log(abs(pivots), dtype=np.float64).sum(-1, keepdims=True)
    return np.sign(pivots).prod(-1, keepdims=True), logarithm, _are_normal(pivots)


def _qr(run: Run, a: Batch) -> tuple[Batch, Batch, Batch]:
    m, rank = a.shape[-2], min(a.shape[-2:])
    run(textbook.qr, r := _copy(a), qt := _zeros(a, rank, m), _zeros(a, rank, m))
    return transposed(qt), r[..., :rank, :], _is_moderate(a)


def _eigh(run: Run, a: Batch) -> tuple[Batch, Batch, Batch]:
    n = a.shape[-1]
    bands, vt = _zeros(a, 2, n + 1), _zeros(a, n, n)
    run(textbook.eigh, _copy(a), bands, vt, _zeros(a, n, n))
    values = bands[..., :1, :n]
    order = _order(values)
    vt = vt[order]
    vt *= _leading_signs(vt)
    return transposed(transposed(values)[order]), transposed(vt), _is_moderate(values)


def _svd(run: Run, a: Batch) -> tuple[Batch, Batch, Batch, Batch]:
    m, n = a.shape[-2:]
    bands, ut, vt = _zeros(a, 2, n + 1), _zeros(a, n, m), _zeros(a, n, n)
    run(textbook.svd, _copy(a), bands, ut, vt, _zeros(a, n, m), _zeros(a, n, n))
    values = bands[..., :1, :n]
    order = _order(-abs(values))
    ut, s, vt = ut[order], transposed(values)[order], vt[order]
    vt *= (signs := _leading_signs(vt))
    ut *= np.where(s < 0, -signs, signs)
    return transposed(ut), transposed(abs(s)), transposed(vt), _is_moderate(values)


_PRIMITIVES: dict[str, Callable[..., tuple[Batch, ...]]] = {
    "solve_gen": partial(_solve, textbook.lu),
    "solve_pos": partial(_solve, textbook.cholesky),
    "solve_lower": partial(_substitute, textbook.lower),
    "solve_upper": partial(_substitute, textbook.upper),
    "cholesky": _cholesky,
    "slogdet": _slogdet,
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
}


def _zeros(like: Batch, rows: int, columns: int) -> Batch:
    """A matrix for each problem. A row has an odd number of vectors, to spread over the cache."""
    size = llvm.vector_bytes()
    shape = *like.shape[:-2], rows, (-(-columns * like.itemsize // size) | 1) * size
    block = np.zeros(math.prod(shape) + size, np.uint8)
    aligned = np.ndarray(shape, np.uint8, block, -block.ctypes.data % size)
    return aligned.view(like.dtype)[..., :columns]


def _copy(x: Batch, like: Batch | None = None) -> Batch:
    copy = _zeros(x if like is None else like, *x.shape[-2:])
    copy[...] = x
    return copy


def _diagonals(x: Batch) -> Batch:
    return x.diagonal(0, -2, -1)[..., None, :]


def _are_finite(x: Batch) -> Batch:
    return np.asarray(np.isfinite(x).all((-2, -1)))


def _are_normal(x: Batch) -> Batch:
    """An element that is not finite spoils a pivot or the solution."""
    return np.asarray(_are_finite(x) & (abs(x).min((-2, -1)) >= np.finfo(x.dtype).tiny))


def _is_moderate(x: Batch) -> Batch:
    """Whether each matrix is finite, and its largest element far from overflow and underflow."""
    info, largest = np.finfo(x.dtype), abs(x).max((-2, -1))
    is_moderate: Batch = (info.tiny / info.eps < largest) & (largest < info.max * info.eps)
    return is_moderate


def _order(keys: Batch) -> tuple[Batch, ...]:
    """The index that sorts each matrix's rows by its one row of keys."""
    *problems, _ = np.indices((*keys.shape[:-2], 1), sparse=True)
    return *problems, keys[..., 0, :].argsort(kind="stable")


def _leading_signs(rows: Batch) -> Batch:
    """Those of each row's largest element."""
    signs: Batch = np.sign(np.take_along_axis(rows, abs(rows).argmax(-1, keepdims=True), -1))
    return signs


def _run(source_hash: str, function: Callable[..., None], *arrays: Batch) -> None:
    """The arrays that it writes come from `_zeros`, so reshaping does not copy them."""
    *batch, rows, columns = arrays[0].shape
    flat = [x.reshape(math.prod(batch), *x.shape[-2:]) for x in arrays]
    fewest = _ELEMENTS_FOR_A_THREAD // (rows * columns) + 1
    loops.run(source_hash, _for_one(function), flat, len(flat[0]), fewest)


@cache
def _for_one(function: Callable[..., None]) -> Callable[..., None]:
    return wraps(function)(lambda w, problem, *arrays: function(w, *(x[problem] for x in arrays)))
