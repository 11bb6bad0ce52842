"""SciPy's LAPACK, a matrix at a time, for what NumPy's batched functions lack.

They have no positive definite or triangular solve, and compute in float64 only. A call from Python
takes about two microseconds, so these are for the larger matrices. LAPACK takes a row-major matrix
for its transpose, and is given that where it spares a transposing copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

Batch = NDArray[Any]

# LAPACK's blocked code wants a workspace of so many columns.
_BLOCK = 64


def cholesky(a: Batch) -> Batch:
    """In float64. A matrix that is not positive definite gets NaN."""
    factors = a.astype(np.float64, order="C")
    for x in _matrices(factors):
        if lapack.dpotrf(x.T, overwrite_a=True)[1]:
            x[...] = np.nan
    return factors


def solve_definite(a: Batch, b: Batch) -> Batch:
    """In float64. `b` has the whole batch. A matrix that is not positive definite gives NaN."""
    factors = np.broadcast_to(a, (*b.shape[:-2], *a.shape[-2:])).astype(np.float64, order="C")
    x = b.swapaxes(-1, -2).astype(np.float64, order="C").swapaxes(-1, -2)
    for factor, sides in zip(_matrices(factors.swapaxes(-1, -2)), _matrices(x), strict=True):
        if lapack.dposv(factor, sides, False, True, True)[2]:
            sides[...] = np.nan
    return x


def substitute(a: Batch, x: Batch, triangle: str) -> None:
    """In place, on contiguous float64 right sides. `a` has their batch, or broadcasts to it."""
    a = np.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))
    is_lower = triangle == "upper"
    for matrix, sides in zip(_matrices(a), _matrices(x), strict=True):
        # From the right, as x.T @ a.T = b.T.
        blas.dtrsm(1.0, matrix.T, sides.T, 1, is_lower, False, False, True)


def eigh(a: Batch) -> list[Batch]:
    """This and the next compute in float32."""
    return _each(partial(lapack.ssyevd, lower=True), a)


def svd(a: Batch) -> list[Batch]:
    workspace = int(lapack.sgesdd_lwork(*a.shape[-2:], full_matrices=False)[0]) + 1
    return _each(partial(lapack.sgesdd, full_matrices=False, lwork=workspace), a)


def qr(a: Batch) -> list[Batch]:
    """In the type of `a`. It spares some of the copies that NumPy's makes."""
    rank, workspace = min(a.shape[-2:]), _BLOCK * a.shape[-1]
    geqrf, orgqr = lapack.get_lapack_funcs(("geqrf", "orgqr"), dtype=a.dtype)

    def factorise(x: Batch) -> tuple[Batch, Batch, int]:
        packed, scales, _, _ = geqrf(x, workspace)
        r = np.triu(packed[:rank])
        q, _, info = orgqr(packed[:, :rank], scales, workspace, overwrite_a=True)
        return q, r, info

    return _each(factorise, a)


def _each(function: Callable[[Batch], Any], a: Batch) -> list[Batch]:
    """Its results but the last, which is LAPACK's `info`. Where that is not 0, they are NaN."""
    *columns, infos = zip(*map(function, _matrices(a)), strict=True)
    results = [np.stack(x) for x in columns]
    if any(infos):
        for x in results:
            x[np.flatnonzero(infos)] = np.nan
    return [x.reshape(*a.shape[:-2], *x.shape[1:]) for x in results]


def _matrices(x: Batch) -> list[Batch]:
    """Views, whatever the strides."""
    if x.ndim <= 3:
        return [x] if x.ndim == 2 else list(x)
    return [matrix for part in x for matrix in _matrices(part)]
