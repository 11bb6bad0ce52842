"""A product's epilogue and its final rounding, in NumPy."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# An activation makes several passes, over pieces that stay in the cache.
_PIECE_ELEMENTS = 1 << 15
_GELU_FACTOR = math.sqrt(8 / math.pi)


class Epilogue(NamedTuple):
    c: Array | None = None
    bias: Array | None = None
    alpha: float = 1.0
    beta: float = 1.0
    low: float = 0.0
    high: float = 0.0
    activation: str | None = None

    @property
    def is_empty(self) -> bool:
        return self.c is None and self.bias is None and self.alpha == 1 and not self.activation

    def sums_for(self, out: Array, dtype: Any) -> Array:
        """Where the sums go: in `out` if it has their type, unless `c` may be `out`."""
        is_free = self.c is None or not np.may_share_memory(self.c, out)
        return out if is_free and out.dtype == dtype else np.empty(out.shape, dtype)

    def finish(self, sums: Array, out: Array) -> None:
        """It overwrites `sums`, and computes in a type that is wide enough for `out` too."""
        x = sums.astype(np.float64, copy=False) if out.itemsize == 8 else sums
        if self.alpha != 1:
            x *= x.dtype.type(self.alpha)
        if self.c is not None:
            c = widened(self.c, x.dtype)
            x += c if self.beta == 1 else x.dtype.type(self.beta) * c
        if self.bias is not None:
            x += widened(self.bias, x.dtype)
        if self.activation:
            for piece in pieces(x):
                _activate(piece, self.activation, self.low, self.high)
        if x is not out:
            _store(out, x)


def widened(x: Array, dtype: Any) -> Array:
    """In that type, with a copy only if it has another."""
    if x.itemsize == 2 and x.dtype != np.float16 and dtype == np.float32:
        # A bfloat16 is the upper half of a float32, and NumPy shifts faster than ml_dtypes casts.
        bits: Array = np.left_shift(x.view(np.uint16), 16, dtype=np.uint32)
        return bits.view(np.float32)
    return x.astype(dtype, copy=False)


def pieces(x: Array) -> Iterator[Array]:
    """Views that cover it."""
    flat = x.reshape(-1) if x.flags.c_contiguous else x
    step = max(1, _PIECE_ELEMENTS * len(flat) // max(flat.size, 1))
    return (flat[first : first + step] for first in range(0, len(flat), step))


def _activate(x: Array, activation: str, low: float, high: float) -> None:
    if activation == "relu":
        np.maximum(x, 0, out=x)
    elif activation == "clamp":
        np.clip(x, x.dtype.type(low), x.dtype.type(high), out=x)
    elif activation == "gelu":
        from scipy.special import ndtr

        x *= ndtr(x)
    else:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
        t = -x if activation == "swish" else x * (x * x * (-0.044715 * _GELU_FACTOR) - _GELU_FACTOR)
        np.exp(t, out=t)
        t += 1
        x /= t


def _store(out: Array, values: Array) -> None:
    """Assign, with one rounding."""
    if values.itemsize == 8 and out.itemsize == 2:
        # ml_dtypes goes by way of float32. Rounding that step to odd makes it harmless.
        narrow = values.astype(np.float32)
        bits = narrow.view(np.uint32)
        inexact = (narrow != values) & ~np.isnan(values)
        bits -= np.abs(narrow) > np.abs(values)
        bits |= inexact
        values = narrow
    out[...] = values
