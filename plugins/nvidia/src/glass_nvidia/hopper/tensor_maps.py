"""Arrays as TMA reads them, and launches that take them. This is pure data: no driver is loaded."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from glasshost.kit.sizes import VECTOR_BYTES
from glasshost.plugin import Kernel, Launch

# A box's rows are as long as the widest swizzle.
SWIZZLE_WIDTH, ELEMENT_BYTES = 64, 2

RANK = 4
# Coordinates are signed, and a box may reach past the end.
_MAX_SIZE, _MAX_STRIDE_BYTES = 2**31 - 2**12, 2**40


class Axis(NamedTuple):
    size: int
    # In bytes.
    stride: int


class FlatMap(NamedTuple):
    """A `TensorMap` as the driver takes it."""

    operand: str
    # The sizes, the strides, the box, and the steps within the box.
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """An array of 16-bit elements, to be read `box_rows` lines of a panel at a time."""

    operand: str
    alignment: int
    # The elements of a line, the lines, and up to two more.
    axes: tuple[Axis, ...]
    box_rows: int
    # How far a box reaches along the third axis.
    box_depth: int = 1

    @property
    def refusal(self) -> str | None:
        elements, *outer = self.axes
        sizes, strides = [x.size for x in self.axes], [x.stride for x in outer if x.size > 1]
        if min(sizes) <= 0 or max(sizes) > _MAX_SIZE:
            return f"TMA cannot read {self.operand}: it is empty, or too long"
        if elements.size > 1 and elements.stride != ELEMENT_BYTES:
            return f"TMA cannot read {self.operand}: its elements are not neighbours"
        if any(x % VECTOR_BYTES for x in (self.alignment, *strides)):
            return f"TMA cannot read {self.operand}: its lines are not aligned to 16 bytes"
        if strides and (min(strides) <= 0 or max(strides) >= _MAX_STRIDE_BYTES):
            return f"TMA cannot read {self.operand}: a stride is negative, zero or too long"
        return None

    @property
    def sizes(self) -> list[int]:
        return _padded((x.size for x in self.axes), 1)

    @property
    def byte_strides(self) -> list[int]:
        """Of all axes but the first, which need not nest. One of size 1 needs a valid one too."""
        own = (x.stride if x.size > 1 else VECTOR_BYTES for x in self.axes)
        return _padded(own, VECTOR_BYTES)[1:]

    @property
    def box(self) -> list[int]:
        return _padded((SWIZZLE_WIDTH, self.box_rows, self.box_depth), 1)

    @property
    def flat(self) -> FlatMap:
        return FlatMap(self.operand, (*self.sizes, *self.byte_strides, *self.box, *[1] * RANK))


@dataclass(frozen=True)
class HopperKernel(Kernel):
    """It is compiled for sm_90a, and runs on no other chip."""


@dataclass(frozen=True, kw_only=True)
class MappedLaunch(Launch):
    """Its kernel takes the maps, and then the arguments as one struct."""

    maps: tuple[TensorMap, ...]

    @cached_property
    def flat_maps(self) -> tuple[FlatMap, ...]:
        return tuple(x.flat for x in self.maps)


@dataclass(frozen=True, kw_only=True)
class ClusterLaunch(Launch):
    """Its blocks form clusters of so many neighbours."""

    cluster: int


def first_refusal(maps: Iterable[TensorMap]) -> str | None:
    return next(filter(None, (x.refusal for x in maps)), None)


def _padded(values: Iterable[int], filler: int) -> list[int]:
    return [*values, *[filler] * RANK][:RANK]
