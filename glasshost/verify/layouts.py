"""The same values, laid out in memory in awkward ways. What lies between them is NaN, or wild."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import numpy_dtype
from glasshost.arrays.layout import MAX_ALIGNMENT
from glasshost.verify.oracle import Values


def junk(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "u":  # NaN, as MX scales and FP8 codes.
        return np.full(shape, np.iinfo(dtype).max, dtype)
    return np.full(
        shape, max(-1 << 30, np.iinfo(dtype).min) if dtype.kind == "i" else np.nan, dtype
    )


def _inside(values: Values, shape: tuple[int, ...], *index: slice) -> Values:
    view: Values = junk(shape, values.dtype)[(..., *index)]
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


def resembling(model: Layout, x: Values) -> Values:
    """In the type and alignment of `model`, whose sizes may differ, and with strides like its."""
    strides = _strides_like(model, x.shape)
    return at_strides(Layout(x.shape, strides, model.dtype, model.alignment), x)


def at_strides(layout: Layout, x: Values) -> Values:
    """In just that layout, which has the shape of `x`."""
    low, high = layout.span
    first = -low + (layout.alignment + low) % MAX_ALIGNMENT
    whole = junk(((first + high) // layout.itemsize,), numpy_dtype(layout.dtype))
    strides = [step * layout.itemsize for step in layout.strides]
    view: Values = np.ndarray(x.shape, whole.dtype, whole, first, strides)
    view[...] = x
    return view


def _strides_like(model: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """In the same order, with the same signs and alignments, and with gaps where it has them."""
    if model.is_contiguous:
        return Layout.contiguous(shape, model.dtype).strides
    sizes, steps = model.shape, [abs(step) for step in model.strides]
    strides, unit = [0] * len(shape), MAX_ALIGNMENT // model.itemsize
    reach = model_reach = 1
    # An axis that is broadcast, or whose stride means nothing, goes outermost.
    for axis in sorted(range(len(shape)), key=lambda i: (sizes[i] < 2 or not steps[i], steps[i])):
        stride = reach + (steps[axis] != model_reach)
        stride += (steps[axis] - stride) % unit
        strides[axis] = -stride if model.strides[axis] < 0 else stride
        reach, model_reach = stride * shape[axis], steps[axis] * sizes[axis]
    return tuple(strides)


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
