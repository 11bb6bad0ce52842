"""The table that tells the driver where each operand's elements are."""

from collections.abc import Sequence
from typing import NamedTuple

from glasshost.core.matrices import Matrices
from glasshost.ops.linalg.problem import Pool

# Those that a result may have beside the arguments' own.
OTHER_TYPES = "bool", "int32"


class Row(NamedTuple):
    """Strides count bytes. In the table, those of the batch's axes follow it."""

    # Its place among a call's addresses.
    place: int
    # 0 for reals, else its place in `OTHER_TYPES`, from 1.
    type: int
    lines: int
    length: int
    line_stride: int
    element_stride: int
    # Its first slot, and the steps from there.
    slot: int
    line_slots: int
    element_slots: int
    # A gathered argument has the size of an index, its pool's place, and the stride in that pool.
    # `place` and the batch's strides are then those of the index.
    index_bytes: int = 0
    pool_place: int = 0
    pool_stride: int = 0


def row_of(x: Matrices, place: int, slot: int) -> Sequence[int]:
    return *_row(x, place, slot), *_batch_strides(x)


def gathered_row_of(
    pool: Pool, place: int, slot: int, index: Matrices, index_place: int
) -> Sequence[int]:
    row = _row(pool.matrices, index_place, slot)._replace(
        index_bytes=index.itemsize,
        pool_place=place,
        pool_stride=pool.stride * pool.matrices.itemsize,
    )
    return *row, *_batch_strides(index)


def _batch_strides(x: Matrices) -> list[int]:
    """The driver's batch has at least one axis."""
    return [step * x.itemsize for step in x.batch_strides] or [0]


def _row(x: Matrices, place: int, slot: int) -> Row:
    kind = OTHER_TYPES.index(x.dtype) + 1 if x.dtype in OTHER_TYPES else 0
    strides = x.line_stride * x.itemsize, x.element_stride * x.itemsize
    row = Row(place, kind, x.lines, x.length, *strides, slot, x.columns, 1)
    if x.column_major and x.columns > 1:
        row = row._replace(line_slots=1, element_slots=x.columns)
    elif x.is_dense:  # Longer lines move in fewer pieces.
        row = row._replace(lines=1, length=x.rows * x.columns, element_stride=x.itemsize)
    return row
