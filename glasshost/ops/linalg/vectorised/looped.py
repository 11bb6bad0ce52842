"""The factorisations of matrices that are too large to unroll, and too small for LAPACK's blocks.

They give what lapack.py's do. A problem that leaves any doubt is computed again by those, so that
failures and extreme scales are handled in one place. A fused function's products come here too.
It needs llvmlite.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from itertools import accumulate
from typing import Any

import numpy as np

from glasshost.cpu import llvm, loops
from glasshost.cpu.notation import Array, Number, Writer
from glasshost.ops.gemm.cpu_epilogue import Epilogue
from glasshost.ops.gemm.cpu_kernels import small_matrices
from glasshost.ops.linalg.evaluation import apply_primitive
from glasshost.ops.linalg.lapack import Batch, are_finite, transposed
from glasshost.ops.linalg.vectorised import textbook
from glasshost.ops.linalg.vectorised.task import TALL, suits_loops

# Given a function of textbook.py and its arrays, it runs that on each problem and returns them.
Run = Callable[..., Sequence[Batch]]

# About 200 microseconds, which repays waking a thread.
_ELEMENTS_FOR_A_THREAD = 1 << 16


def apply(source_hash: str, primitive: str, *operands: Batch) -> Sequence[Batch]:
    if not suits_loops(primitive, operands[0].dtype.name, [x.shape[-2:] for x in operands]):
        return apply_primitive(primitive, *operands)
    if primitive == "matmul":
        return [_product(source_hash, *operands)]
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


def _product(source_hash: str, a: Batch, b: Batch) -> Batch:
    """Of a fused function's values, which have one batch axis."""
    (m, k), n, dtype = a.shape[1:], b.shape[2], a.dtype.name
    out = np.empty((max(len(a), len(b)), m, n), dtype)
    if n == 1 or b.strides[2] != b.itemsize:  # The kernel needs vectors along the rows of `b`.
        np.matmul(a, b, out)
    else:
        small_matrices(dtype, dtype, m, k, n, source_hash)(a, b, out, Epilogue())
    return out


def _solve(kernel: Any, run: Run, a: Batch, b: Batch) -> tuple[Batch, Batch]:
    factor, x, _ = run(kernel, *_padded(a, a, b, (textbook.BLOCK, a.shape[-1])))
    pivots = _diagonals(factor) ** (2 if kernel is textbook.cholesky else 1)
    return x, _is_solved(pivots, b, x)


def _substitute(run: Run, a: Batch, b: Batch, *, is_lower: bool) -> tuple[Batch, Batch]:
    if b.shape[-1] == 1:
        # By the order of the strides, which is the same for a part of the batch.
        is_transposed = abs(a.strides[-2]) < abs(a.strides[-1])
        lines = transposed(a) if is_transposed else a
        lines = lines if lines.strides[-1] == a.itemsize else lines.copy()
        arrays = lines, *_padded(a, transposed(b))
        _, x = run(textbook.substitute, *arrays, is_lower=is_lower, is_transposed=is_transposed)
        return transposed(x), are_finite(x, x.dtype)
    _, x = run(textbook.lower if is_lower else textbook.upper, a, *_padded(a, b))
    return x, _is_solved(_diagonals(a), b, x)


def _cholesky(run: Run, a: Batch) -> tuple[Batch, Batch]:
    factor, columns = _padded(a, a, (textbook.BLOCK, a.shape[-1]))
    run(textbook.cholesky, factor, factor[..., :0], columns)
    return factor, _are_normal(_diagonals(factor) ** 2)


def _slogdet(run: Run, a: Batch) -> tuple[Batch, Batch, Batch]:
    factor, signs = _padded(a, a, (1, a.shape[-1]))
    run(textbook.lu, factor, factor[..., :0], signs)
    pivots = _diagonals(factor) * signs
    logarithm = np.log(abs(pivots), dtype=np.float64).sum(-1, keepdims=True)
    return np.sign(pivots).prod(-1, keepdims=True), logarithm, _are_normal(pivots)


def _qr(run: Run, a: Batch) -> tuple[Batch, Batch, Batch]:
    m, rank = a.shape[-2], min(a.shape[-2:])
    rt, qt, _ = run(textbook.qr, *_padded(a, transposed(a), (rank, m), (rank, m)))
    return transposed(qt), transposed(rt[..., :rank]), _is_moderate(rt[..., :rank])


def _eigh(run: Run, a: Batch) -> tuple[Batch, Batch, Batch]:
    n = a.shape[-1]
    _, bands, vt, _ = run(textbook.eigh, *_padded(a, a, (2, n + 1), (n, n), (n, n)))
    values = bands[..., :1, :n]
    order = _order(values)
    vt = vt[order]
    vt *= _leading_signs(vt)
    return transposed(transposed(values)[order]), transposed(vt), _is_moderate(values)


def _svd(run: Run, a: Batch) -> tuple[Batch, Batch, Batch, Batch]:
    m, n = a.shape[-2:]
    if m >= TALL * n:  # The rotations then turn short rows, and not the long columns of u.
        q, r, is_sound = _qr(run, a)
        u, s, v, has_converged = _svd(run, r)
        return q @ u, s, v, is_sound & has_converged
    arrays = _padded(a, transposed(a), (2, n + 1), (n, m), (n, n), (n, m), (n, n))
    _, bands, ut, vt, _, _ = run(textbook.svd, *arrays)
    values = bands[..., :1, :n]
    order = _order(-abs(values))
    ut, s, vt = ut[order], transposed(values)[order], vt[order]
    vt *= (signs := _leading_signs(vt))
    ut *= np.where(s < 0, -signs, signs)
    return transposed(ut), transposed(abs(s)), transposed(vt), _is_moderate(values)


_PRIMITIVES: dict[str, Callable[..., tuple[Batch, ...]]] = {
    "solve_gen": partial(_solve, textbook.lu),
    "solve_pos": partial(_solve, textbook.cholesky),
    "solve_lower": partial(_substitute, is_lower=True),
    "solve_upper": partial(_substitute, is_lower=False),
    "cholesky": _cholesky,
    "slogdet": _slogdet,
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
}


def _padded(like: Batch, *wanted: Batch | tuple[int, int]) -> list[Batch]:
    """For each problem: a copy of each of those matrices, or zeros of each of those shapes.

    They share one allocation, since the C library would give several back to the system each time.
    """
    size, batch = llvm.vector_bytes(), like.shape[:-2]
    shapes = [x if isinstance(x, tuple) else x.shape[-2:] for x in wanted]
    # A row has an odd number of vectors, so that a column spreads over the cache.
    pitches = [(-(-columns * like.itemsize // size) | 1) * size for _, columns in shapes]
    lengths = [math.prod(batch) * rows * x for (rows, _), x in zip(shapes, pitches, strict=True)]
    block = np.zeros(sum(lengths) + size, np.uint8)
    starts, arrays = accumulate(lengths, initial=-block.ctypes.data % size), []
    for x, (rows, columns), pitch, start in zip(wanted, shapes, pitches, starts, strict=False):
        whole: Batch = np.ndarray((*batch, rows, pitch // like.itemsize), like.dtype, block, start)
        arrays.append(whole[..., :columns])
        if not isinstance(x, tuple):
            arrays[-1][...] = x
    return arrays


def _diagonals(x: Batch) -> Batch:
    return x.diagonal(0, -2, -1)[..., None, :]


def _are_normal(pivots: Batch) -> Batch:
    """Whether they, and their ratios, are far from underflow.

    An element that is not finite spoils a pivot or the solution.
    """
    info, sizes = np.finfo(pivots.dtype), abs(pivots)
    least = info.tiny / info.eps * sizes.max((-2, -1), initial=1)
    return np.asarray(are_finite(pivots, pivots.dtype) & (sizes.min((-2, -1)) >= least))


def _is_solved(pivots: Batch, b: Batch, x: Batch) -> Batch:
    """Whether the solution is finite, and neither a pivot nor a right side is near underflow."""
    info = np.finfo(b.dtype)
    is_sound = _are_normal(pivots) & are_finite(x, x.dtype)
    if (is_tiny := abs(b) < info.tiny / info.eps).any():
        is_sound &= ~(is_tiny & (b != 0)).any((-2, -1))
    return np.asarray(is_sound)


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


def _run(
    source_hash: str, function: Callable[..., None], *arrays: Batch, **constants: bool
) -> Sequence[Batch]:
    """The arrays that it writes come from `_padded`, so reshaping does not copy them."""
    *batch, rows, columns = arrays[0].shape
    flat = [x.reshape(math.prod(batch), *x.shape[-2:]) for x in arrays]
    fewest = _ELEMENTS_FOR_A_THREAD // (rows * columns) + 1
    loops.run(source_hash, _for_one(function), flat, len(flat[0]), fewest, **constants)
    return arrays


@cache
def _for_one(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function)
    def one(w: Writer, problem: Number, *arrays: Array, **constants: bool) -> None:
        function(w, *(x[problem] for x in arrays), **constants)

    return one
