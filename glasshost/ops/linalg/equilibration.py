"""Scaling by powers of two, which is exact, to keep LAPACK's float64 eliminations from underflow.

OpenBLAS even leaves a column undivided under a subnormal pivot, and reports nothing. float32
operands need none, since they are widened. kernels/scaling.py does the same in generated code.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Batch = NDArray[Any]


def safe_exponents(dtype: Any) -> tuple[int, int]:
    """Of the least and the greatest size of a row or a column that an elimination can be given.

    Their ratio, and the least one's square, keep all their digits in the type's normal range.
    """
    limit = int(np.finfo(dtype).maxexp)
    return -limit // 4, limit // 2


_LOW, _HIGH = safe_exponents(np.float64)
# The exponent of zero. It is under that of any number, however that has been scaled.
_NOTHING = -4096
_UNSCALED = np.zeros((1, 1), np.int32)


class Equilibrated(NamedTuple):
    """Matrices, and the exponents of two by which their rows and their columns were scaled."""

    matrices: Batch
    rows: Batch = _UNSCALED
    columns: Batch = _UNSCALED

    @property
    def is_scaled(self) -> bool:
        return self.rows is not _UNSCALED

    @property
    def exponent(self) -> Batch:
        """That of the power of two by which each determinant has grown."""
        return np.asarray((self.rows + self.columns.swapaxes(-1, -2)).sum((-2, -1), np.int32))


def equilibrated(a: Batch, *, is_definite: bool = False) -> Equilibrated:
    """A matrix that needs no scaling gets none, whatever its neighbours need."""
    if a.itemsize < 8 or not a.size:
        return Equilibrated(a)
    # An element on the diagonal vouches that neither its row nor its column is tiny.
    has_tiny = _is_tiny(_diagonals(a)).any()
    if not has_tiny and (is_definite or max(a.max(), -a.min()) < 2.0**_HIGH):
        return Equilibrated(a)
    if is_definite:
        rows = (_lift(_exponents(_diagonals(a))) + 1) // 2
        columns = rows.swapaxes(-1, -2)
    else:
        largest = (exponents := _exponents(a)).max(-1, keepdims=True)
        rows = largest.clip(_LOW, _HIGH) - largest
        columns = _lift((exponents + rows).max(-2, keepdims=True))
    return Equilibrated(np.ldexp(a, rows + columns), rows, columns)


def system(a: Batch, b: Batch, assume_a: str) -> tuple[Batch, Batch, Batch | None]:
    """Both scaled, and the exponents of two that take their solution to that of `a` and `b`."""
    if a.itemsize < 8:
        return a, b, None
    if assume_a in ("lower", "upper"):
        return *_triangular_system(a, b, assume_a), None
    scaled = equilibrated(a, is_definite=assume_a == "pos")
    if not scaled.is_scaled and not b[_is_tiny(b)].any():
        return a, b, None
    sides = _lift((_exponents(b) + scaled.rows).max(-2, keepdims=True))
    b = np.ldexp(b, scaled.rows + sides)
    return scaled.matrices, b, scaled.columns.swapaxes(-1, -2) - sides


def _triangular_system(a: Batch, b: Batch, triangle: str) -> tuple[Batch, Batch]:
    """An equation with a tiny pivot or side gets a pivot near 1, if its row does not overflow."""
    has_tiny_pivot, is_tiny = _is_tiny(_diagonals(a)), _is_tiny(b) & (b != 0)
    if not (has_tiny_pivot.any() or is_tiny.any()):
        return a, b
    largest = _exponents((np.tril if triangle == "lower" else np.triu)(a)).max(-1, keepdims=True)
    most = np.minimum(-1 - _exponents(_diagonals(a)), np.finfo(a.dtype).maxexp - 1 - largest)
    rows = np.where(has_tiny_pivot | is_tiny.any(-1, keepdims=True), most.clip(0), 0)
    return np.ldexp(a, rows), np.ldexp(b, rows)


def _diagonals(a: Batch) -> Batch:
    """Each as a column."""
    return np.diagonal(a, 0, -2, -1)[..., None]


def _is_tiny(x: Batch) -> Batch:
    return np.asarray(abs(x) < 2.0**_LOW)


def _exponents(x: Batch) -> Batch:
    return np.where(x == 0, _NOTHING, np.frexp(x)[1] - 1)


def _lift(exponents: Batch) -> Batch:
    return np.asarray(np.maximum(_LOW - exponents, 0))
