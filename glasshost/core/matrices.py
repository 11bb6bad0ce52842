"""A batch of matrices, in the form that kernels and vendor libraries want."""

import math
from collections.abc import Sequence

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.arrays.layout import MAX_ALIGNMENT, alignment_of, common_power_of_two
from glasshost.records import cached_property, record, replace


@record
class Matrices:
    """One operand. Strides count elements, and are 0 where it is broadcast or the size is 1.

    In memory a matrix is `lines` lines of `length` elements: its rows, or if it is
    `column_major`, its columns.
    """

    name: str
    dtype: str
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    alignment: int = MAX_ALIGNMENT

    @classmethod
    def of(cls, name: str, x: Layout, batch_rank: int) -> "Matrices":
        """An array, broadcast to that many batch dimensions."""
        own = (0,) * (batch_rank + 2 - len(x.shape)) + x.steps
        rows, columns = (1, 1, *x.shape)[-2:]
        return cls(name, x.dtype, rows, columns, own[-2], own[-1], own[:-2], x.alignment)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def T(self) -> "Matrices":
        sides, strides = (self.columns, self.rows), (self.column_stride, self.row_stride)
        return Matrices(self.name, self.dtype, *sides, *strides, self.batch_strides, self.alignment)

    @cached_property
    def column_major(self) -> bool:
        if self.column_stride == 1 or self.rows == 1:
            return False
        return self.columns == 1 or 0 < abs(self.row_stride) < (abs(self.column_stride) or math.inf)

    @property
    def lines(self) -> int:
        return self.columns if self.column_major else self.rows

    @property
    def length(self) -> int:
        return self.rows if self.column_major else self.columns

    @property
    def line_stride(self) -> int:
        return self.column_stride if self.column_major else self.row_stride

    @property
    def element_stride(self) -> int:
        return self.row_stride if self.column_major else self.column_stride

    @property
    def leading_dimension(self) -> int:
        """The line stride as BLAS wants it: a lone line gets one that is valid and aligned."""
        if self.lines > 1:
            return self.line_stride
        unit = MAX_ALIGNMENT // self.itemsize
        return -(-self.length // unit) * unit

    @property
    def has_dense_lines(self) -> bool:
        return self.element_stride == 1 or self.length == 1

    @property
    def is_dense(self) -> bool:
        """Whether each matrix fills one stretch of memory, in order."""
        if self.column_stride == 1 and self.row_stride == self.columns:  # As most are.
            return True
        return self.has_dense_lines and (self.lines == 1 or self.line_stride == self.length)

    @property
    def is_shared(self) -> bool:
        """Whether one matrix serves the whole batch."""
        return not any(self.batch_strides)

    @property
    def is_interleaved(self) -> bool:
        """Whether the batch is its fastest axis."""
        return bool(self.batch_strides) and abs(self.batch_strides[-1]) == 1

    @cached_property
    def line_alignment(self) -> int:
        """The alignment, in bytes, that the start of every line has."""
        step = common_power_of_two(MAX_ALIGNMENT, self.line_stride, *self.batch_strides)
        return alignment_of(self.alignment, step * ITEMSIZE[self.dtype])

    def flat_stride(self, batch: Sequence[int]) -> int | None:
        """The one stride that walks the whole batch, if there is one."""
        stride = self.batch_strides[-1] if batch else 0
        if len(batch) == len(self.batch_strides) <= 1:
            return stride
        expected = tuple(stride * math.prod(batch[axis + 1 :]) for axis in range(len(batch)))
        return stride if self.batch_strides == expected else None

    def is_packed(self, batch: Sequence[int]) -> bool:
        """Whether the matrices are dense and follow each other without gaps."""
        return self.is_dense and (not batch or self.flat_stride(batch) == self.rows * self.columns)

    def layout(self, batch: Sequence[int]) -> Layout:
        """As an array that broadcasts against the others: a repeated batch axis has size 1."""
        shape: tuple[int, ...] = (self.rows, self.columns)
        steps = self.batch_strides
        if batch or steps:
            sizes = [n if step else min(n, 1) for n, step in zip(batch, steps, strict=True)]
            shape = (*sizes, *shape)
        return Layout(
            shape, (*steps, self.row_stride, self.column_stride), self.dtype, self.alignment
        )


def merge_batch_axes(
    batch: Sequence[int], operands: Sequence[Matrices]
) -> tuple[tuple[int, ...], list[Matrices]]:
    """Drop axes of size 1, and join neighbours that every operand walks as one."""
    if len(batch) <= 1 and 1 not in batch:
        return tuple(batch), list(operands)
    sizes: list[int] = []
    kept: list[int] = []
    for axis, n in enumerate(batch):
        if n == 1:
            continue
        if kept and all(x.batch_strides[kept[-1]] == n * x.batch_strides[axis] for x in operands):
            sizes[-1] *= n
            kept[-1] = axis
        else:
            sizes.append(n)
            kept.append(axis)
    if len(kept) == len(batch):
        return tuple(sizes), list(operands)
    merged = [replace(x, batch_strides=tuple(x.batch_strides[i] for i in kept)) for x in operands]
    return tuple(sizes), merged
