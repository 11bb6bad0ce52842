"""The same values, laid out in memory in awkward ways. What lies between them is NaN, or wild."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glasshost.verify.oracle import Values


def _inside(values: Values, shape: tuple[int, ...], *index: slice) -> Values:
    whole: Any = np.full(shape, -1 << 30 if values.dtype.kind == "i" else np.nan, values.dtype)
    view: Values = whole[(..., *index)]
    view[...] = values
    return view


def transposed(x: Values) -> Values:
    return x if x.ndim < 2 else np.swapaxes(np.swapaxes(x, -1, -2).copy(), -1, -2)


def padded(x: Values, by: int = 8) -> Values:
    return _inside(x, (*x.shape[:-1], x.shape[-1] + by), slice(x.shape[-1]))


def oddly_padded(x: Values) -> Values:
    return padded(x, by=1 + x.shape[-1] % 2)


def every_other(x: Values) -> Values:
    return _inside(x, tuple(2 * n for n in x.shape), *[slice(None, None, 2)] * x.ndim)


def reversed_axes(x: Values) -> Values:
    return _inside(x, x.shape, *[slice(None, None, -1)] * x.ndim)


def batch_innermost(x: Values) -> Values:
    return np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0)


def misaligned(x: Values) -> Values:
    """Contiguous, but one element past an aligned address."""
    return _inside(x.ravel(), (x.size + 1,), slice(1, None)).reshape(x.shape)


LAYOUTS: dict[str, Callable[[Values], Values]] = {
    layout.__name__.replace("_", " "): layout
    for layout in (
        transposed,
        padded,
        oddly_padded,
        every_other,
        reversed_axes,
        batch_innermost,
        misaligned,
    )
}
