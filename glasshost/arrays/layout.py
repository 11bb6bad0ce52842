"""How an array's elements lie in memory, apart from the memory itself."""

import math
import operator
from collections.abc import Iterable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasshost.arrays.dtypes import ITEMSIZE, dtype_name, numpy_dtype
from glasshost.errors import OpError
from glasshost.records import cached_property, record, replace

# The widest access of any kernel. Finer distinctions would only split the call cache.
MAX_ALIGNMENT = 16
_MAX_ELEMENTS = 2**48


@record
class Layout:
    """Strides count elements; `alignment` is that of the first element's address, in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int = MAX_ALIGNMENT

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: str) -> "Layout":
        strides, step = [], 1
        for n in reversed(shape):
            strides.append(step)
            step *= n
        return cls(shape, tuple(reversed(strides)), dtype)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @cached_property
    def is_contiguous(self) -> bool:
        step = 1
        for n, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if n != 1 and stride != step:
                return False
            step *= n
        return True

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for each axis of size 1."""
        if 1 not in self.shape:
            return self.strides
        return tuple([0 if n == 1 else x for n, x in zip(self.shape, self.strides, strict=True)])

    @property
    def axis_order(self) -> list[int]:
        """From the shortest stride to the longest."""
        return sorted(range(len(self.shape)), key=lambda axis: abs(self.strides[axis]))

    @cached_property
    def span(self) -> tuple[int, int]:
        """The bytes from the lowest element to just past the highest, relative to the first."""
        if 0 in self.shape:
            return 0, 0
        low, high, itemsize = 0, 1, ITEMSIZE[self.dtype]
        for n, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (n - 1) * stride
            else:
                high += (n - 1) * stride
        return low * itemsize, high * itemsize

    @property
    def mT(self) -> "Layout":
        if len(self.shape) < 2:
            raise OpError(f"mT needs at least two dimensions; the shape is {self.shape}")
        return replace(self, shape=_swap_last(self.shape), strides=_swap_last(self.strides))

    def same_elements(self, other: "Layout") -> bool:
        """Whether both put every index at the same offset. A size-1 stride means nothing."""
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(
            n == 1 or ours == theirs
            for n, ours, theirs in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def view(self, address: int, owner: object = None) -> NDArray[Any]:
        """A NumPy array over `address` that keeps `owner` alive.

        Over device memory it serves for index arithmetic only, and must never be read.
        """
        itemsize = ITEMSIZE[self.dtype]
        interface = {
            "version": 3,
            "data": (address or MAX_ALIGNMENT, False),  # NumPy takes no null, even when empty.
            "shape": self.shape,
            "strides": tuple([stride * itemsize for stride in self.strides]),
            "typestr": f"=u{itemsize}",
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=owner)
        return np.asarray(holder).view(numpy_dtype(self.dtype))


def _swap_last(values: tuple[int, ...]) -> tuple[int, ...]:
    return (*values[:-2], values[-1], values[-2])


def alignment_of(*byte_offsets: int) -> int:
    """The largest power of two, up to `MAX_ALIGNMENT`, that divides them all."""
    return common_power_of_two(MAX_ALIGNMENT, *byte_offsets)


def common_power_of_two(*numbers: int) -> int:
    """The largest that divides them all. `math.gcd` would confine a trace to these very numbers."""
    bits = reduce(operator.or_, numbers)
    return operator.index(bits & -bits)


def layout_of(array: Any, address: int, role: str) -> Layout:
    """The layout of an array whose strides count bytes, as NumPy's and CuPy's do."""
    dtype = dtype_name(array.dtype, role)
    size = ITEMSIZE[dtype]
    shape, strides = tuple(array.shape), []
    for n, stride in zip(shape, array.strides, strict=True):
        if n > 1 and stride % size:
            raise OpError(f"{role}: strides {array.strides} are not multiples of {size} bytes")
        strides.append(stride // size)
    return Layout(shape, tuple(strides), dtype, alignment_of(address))


def addressable(layout: Layout, role: str) -> Layout:
    """The layout, if some memory could hold it. A wild stride that is never used becomes 0."""
    shape, strides = layout.shape, layout.strides
    # A bound that nearly every array meets, and that is quicker to find than the span.
    if 0 < sum(map(abs, strides)) * math.prod(shape) < _MAX_ELEMENTS:
        return layout
    low, high = layout.span
    if high - low > _MAX_ELEMENTS * layout.itemsize or math.prod(filter(None, shape)) > 2**59:
        raise OpError(f"{role}: shape {shape} with strides {strides} is beyond any memory")
    if max(map(abs, strides), default=0) <= _MAX_ELEMENTS:
        return layout
    return replace(layout, strides=tuple(x if abs(x) <= _MAX_ELEMENTS else 0 for x in strides))


def spec(
    shape: Iterable[int], dtype: Any = "float32", strides: Iterable[int] | None = None
) -> Layout:
    """Stand in for an array in `explain` and `tune`. Strides count elements."""
    sizes = _integers("shape", shape)
    if any(n < 0 for n in sizes):
        raise OpError(f"shape: sizes cannot be negative; got {sizes}")
    layout = Layout.contiguous(sizes, dtype_name(dtype, "dtype"))
    if strides is None:
        return layout
    steps = _integers("strides", strides)
    if len(steps) != len(sizes):
        raise OpError(f"strides: expected {len(sizes)}, one for each of {sizes}; got {steps}")
    return replace(layout, strides=steps)


def _integers(role: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        integers = tuple(map(operator.index, values))
    except TypeError:
        raise OpError(f"{role}: expected a sequence of integers; got {values!r}") from None
    if any(abs(x) > _MAX_ELEMENTS for x in integers):
        raise OpError(f"{role}: {integers} is beyond any memory")
    return integers
