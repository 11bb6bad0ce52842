"""The factorisations on the CPU: LAPACK's, with the kernels' signs and failures.

Each takes batches of matrices. Its last result is `info`, as a 1x1 matrix for each problem, and
the others may hold anything where that is not 0. One that takes `out` may put its result there.
They compute in float64, but for `eigh`, `svd` and `qr` of the larger float32 matrices.
"""

from types import ModuleType
from typing import Any

import numpy as np

# NumPy's public functions raise for a whole batch if one problem fails. These give it NaNs.
from numpy.linalg import _umath_linalg as gufuncs
from numpy.typing import NDArray

from glasshost.ops.linalg.equilibration import equilibrated, system

Batch = NDArray[Any]

# A substitution is cut in two, and joined by a product, until its sides are this short.
_SHORT_SIDE = 8
# From these sizes, a call of SciPy for each matrix pays: the multiply-adds of a substitution, the
# side of a Cholesky factor, and the shorter side of a matrix that is factorised in float32.
_LONG_SUBSTITUTION, _LONG_FACTOR, _LONG_IN_FLOAT32 = 1024, 48, 48
# From this shorter side, SciPy's QR factorisation is the faster in float64 too.
_LONG_QR = 200
# Two reductions across rows this long take less time than a transposing copy.
_LONG_ROW = 100


def cholesky(a: Batch, out: Batch | None = None) -> tuple[Batch, Batch]:
    scaled = equilibrated(a, is_definite=True)
    factor, is_valid = _factor(scaled.matrices, out)
    if scaled.is_scaled:
        np.ldexp(factor, -scaled.rows, out=factor)
    return factor, _info(scaled.matrices, ~is_valid, "pos")


def solve(a: Batch, b: Batch, out: Batch | None = None, *, assume_a: str) -> tuple[Batch, Batch]:
    a, b, exponents = system(a, b, assume_a)
    x, is_valid = _solve(a, b, out, assume_a)
    if exponents is not None:
        np.ldexp(x, exponents, out=x)
    if assume_a == "gen" and not b.size:  # There is no solution to show a failure.
        is_valid = is_valid & (slogdet(a)[0][..., 0, 0] != 0)
    return x, _info(a, ~(is_valid & are_finite(x, a.dtype)), assume_a)


def slogdet(a: Batch) -> tuple[Batch, Batch, Batch]:
    scaled = equilibrated(a)
    sign, logarithm = gufuncs.slogdet(scaled.matrices, signature="d->dd")
    logarithm = logarithm - np.log(2) * scaled.exponent
    return _scalars(sign), _scalars(logarithm), _scalars(~are_finite(a, a.dtype))


def det(a: Batch) -> tuple[Batch, Batch]:
    scaled = equilibrated(a.astype(np.float64, copy=False))
    value = np.ldexp(np.linalg.det(scaled.matrices), -scaled.exponent)
    return _scalars(value), _scalars(~are_finite(a, a.dtype))


def eigh(a: Batch) -> tuple[Batch, Batch, Batch]:
    finite, is_bad = _made_finite(a, is_lower=True)
    w, v = _scipy().eigh(finite) if finite.itemsize == 4 else np.linalg.eigh(finite)
    w = w[..., None, :]
    v *= _leading_signs(v)
    return w, v, _scalars(is_bad | ~are_finite(w, a.dtype))


def svd(a: Batch) -> tuple[Batch, Batch, Batch, Batch]:
    """Of matrices that are no wider than tall. It gives v, and not its transpose."""
    finite, is_bad = _made_finite(a)
    u, s, vh = _scipy().svd(finite) if finite.itemsize == 4 else np.linalg.svd(finite, False)
    s, signs = s[..., None, :], _leading_signs(v := transposed(vh))
    u *= signs
    v *= signs
    return u, s, v, _scalars(is_bad | ~are_finite(s, a.dtype))


def qr(a: Batch) -> tuple[Batch, Batch, Batch]:
    finite, is_bad = _made_finite(a)
    is_direct = finite.itemsize == 4 or (a.size and min(a.shape[-2:]) >= _LONG_QR)
    q, r = (_scipy() if is_direct else np.linalg).qr(finite)
    return q, r, _scalars(is_bad | ~are_finite(r, a.dtype))


def transposed(x: Batch) -> Batch:
    return x.swapaxes(-1, -2)


def are_finite(x: Batch, dtype: np.dtype[Any]) -> Batch:
    """For each matrix, once it is rounded to `dtype`."""
    is_finite = np.isfinite(x.astype(dtype, copy=False))
    # A reduction over short axes is slow, and most batches have no failure.
    return np.ones(x.shape[:-2], bool) if is_finite.all() else is_finite.all((-2, -1))


def _scipy() -> ModuleType:
    from glasshost.ops.linalg import cpu_scipy  # SciPy takes a fifth of a second to import.

    return cpu_scipy


def _scalars(values: Batch) -> Batch:
    return np.asarray(values, np.float64)[..., None, None]


def _solve(a: Batch, b: Batch, out: Batch | None, assume_a: str) -> tuple[Batch, Batch]:
    """With whether each matrix is valid, where the solution would not show it."""
    is_long = b.shape[-2] ** 2 * b.shape[-1] >= _LONG_SUBSTITUTION
    if assume_a == "gen":
        x, is_valid = gufuncs.solve(a, b, out=out, signature="dd->d"), are_finite(a, a.dtype)
    elif assume_a == "pos" and is_long:
        # Any other element that is not finite spoils a pivot or the solution.
        x, is_valid = (
            _scipy().solve_definite(a, _for_each(a, b)),
            are_finite(_diagonals(a), a.dtype),
        )
    elif assume_a == "pos":
        x, (factor, is_valid) = _right_sides(a, b), _factor(a)
        _substitute(factor, x, "lower")
        _substitute(transposed(factor), x, "upper")
    else:
        x, diagonal = _right_sides(a, b), np.diagonal(a, 0, -2, -1)
        substitute = _scipy().substitute if is_long else _substitute
        substitute(np.ascontiguousarray(a, np.float64), x, assume_a)
        is_valid = (np.isfinite(diagonal) & (diagonal != 0)).all(-1)
    return x, is_valid


def _diagonals(a: Batch) -> Batch:
    """Each as a matrix of one row."""
    return np.diagonal(a, 0, -2, -1)[..., None, :]


def _factor(a: Batch, out: Batch | None = None) -> tuple[Batch, Batch]:
    """Cholesky's, and whether it exists. An element that is not finite spoils its row's pivot."""
    if a.shape[-1] >= _LONG_FACTOR:
        factor = _scipy().cholesky(a)
    else:
        factor = gufuncs.cholesky_lo(a, out=out, signature="d->d")
    return factor, are_finite(_diagonals(factor), factor.dtype)


def _made_finite(a: Batch, *, is_lower: bool = False) -> tuple[Batch, Batch]:
    """With zeros for each matrix that is not finite, on which LAPACK may never return.

    It is in the type to compute in.
    """
    if (is_bad := ~are_finite(a, a.dtype)).any():
        is_bad = ~are_finite(np.tril(a), a.dtype) if is_lower else is_bad
        a = np.where(is_bad[..., None, None], 0, a)
    is_long = a.size and min(a.shape[-2:]) >= _LONG_IN_FLOAT32
    return a if is_long else a.astype(np.float64, copy=False), is_bad


def _leading_signs(vectors: Batch) -> Batch:
    """Those of each column's largest element."""
    if not vectors.size:
        return np.ones(())
    if vectors.shape[-1] >= _LONG_ROW:
        return np.asarray(np.copysign(1, vectors.max(-2) + vectors.min(-2))[..., None, :])
    columns = transposed(vectors).reshape(-1, vectors.shape[-2])
    places = abs(columns).argmax(1) + np.arange(0, columns.size, columns.shape[1])
    return np.asarray(np.copysign(1, columns.take(places)).reshape(*vectors.shape[:-2], 1, -1))


def _for_each(a: Batch, b: Batch) -> Batch:
    """`b`, broadcast to the batch of both."""
    return np.broadcast_to(b, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


def _right_sides(a: Batch, b: Batch) -> Batch:
    """A copy of `b` for each problem, which a substitution can overwrite."""
    return _for_each(a, b).astype(np.float64, order="C")


def _substitute(a: Batch, x: Batch, triangle: str) -> None:
    """In place. NumPy has no triangular solve, and SciPy's takes one matrix at a time."""
    if (side := x.shape[-2]) == 1:
        x /= a
    elif side and max(x.shape[-2:]) > _SHORT_SIDE:
        halves = slice(side // 2), slice(side // 2, None)
        first, second = halves if triangle == "lower" else halves[::-1]
        _substitute(a[..., first, first], x[..., first, :], triangle)
        block = a[..., second, first]
        product = np.matmul if block.shape[-1] > 1 else np.multiply
        x[..., second, :] -= product(block, x[..., first, :])
        _substitute(a[..., second, second], x[..., second, :], triangle)
    else:
        _substitute_short(a, x, triangle)


def _substitute_short(a: Batch, x: Batch, triangle: str) -> None:
    """With the batch as the last axis, so that NumPy's inner loops are long."""
    side = x.shape[-2]
    a = np.broadcast_to(a, (*x.shape[:-2], side, side))
    a, rows = (np.moveaxis(y, (-2, -1), (0, 1)) for y in (a, x))
    solved = rows.copy()
    for k in range(side) if triangle == "lower" else reversed(range(side)):
        rest = slice(k + 1, None) if triangle == "lower" else slice(k)
        solved[k] /= a[k, k]
        solved[rest] -= a[rest, k, None].copy() * solved[k]
    rows[...] = solved


def _info(a: Batch, has_failed: Batch, assume_a: str) -> Batch:
    """A failed problem's first bad pivot, or its last pivot if only the solution is bad."""
    info = np.zeros(has_failed.shape)
    if has_failed.any():
        failed = np.broadcast_to(a, (*has_failed.shape, *a.shape[-2:]))[has_failed]
        pivots = _pivots(failed.astype(np.float64), assume_a)
        is_bad = ~(np.isfinite(pivots) & (pivots > 0 if assume_a == "pos" else pivots != 0))
        is_bad[:, -1] = True
        info[has_failed] = is_bad.argmax(-1) + 1
    return _scalars(info)


def _pivots(a: Batch, assume_a: str) -> Batch:
    """Those of Gaussian elimination, which overwrites `a`."""
    each = np.arange(len(a))
    for k in range(a.shape[-1] if assume_a in ("gen", "pos") else 0):
        if assume_a == "gen":
            largest = k + abs(a[:, k:, k]).argmax(-1)
            a[each, k], a[each, largest] = a[each, largest], a[each, k]
        column = a[:, k + 1 :, k]
        row = a[:, k, k + 1 :] if assume_a == "gen" else column
        a[:, k + 1 :, k + 1 :] -= (column / a[:, k, k, None])[:, :, None] * row[:, None, :]
    return np.diagonal(a, 0, -2, -1)
