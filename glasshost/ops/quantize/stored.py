"""A quantised tensor that has been validated, and how it becomes a problem's matrices."""

from collections.abc import Mapping
from typing import NamedTuple

from glasshost.arrays import Layout
from glasshost.core.matrices import Matrices, merge_batch_axes
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.formats import BLOCK, codes_per_item
from glasshost.records import replace


class Stored(NamedTuple):
    """Codes and E8M0 scales have plain unsigned types here, as in every problem."""

    format: str
    # By their names in `PARTS`. A factor has the shape `[..., 1, 1]`.
    parts: Mapping[str, Layout]
    # The one along which codes are packed, from 0. MX's blocks run along it too.
    axis: int
    # Over the last two axes. It is None for MX.
    block: tuple[int, int] | None = None
    # Which of "zeros" and "factor" are numbers.
    numbers: tuple[str, ...] = ()
    is_symmetric: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values."""
        codes = self.parts["codes"]
        length = codes.shape[self.axis] * codes_per_item(self.format, codes.dtype)
        return resized(codes.shape, self.axis, length)

    def layouts(self, name: str) -> dict[str, Layout]:
        """By the operands' names, given that of the codes."""
        return {operand_name(name, part): x for part, x in self.parts.items()}

    def encoded(self, name: str, matrices: Mapping[str, Matrices]) -> Encoded:
        """Given those operands as matrices over their last two axes."""
        packed_axis = self.axis + 2 - len(self.parts["codes"].shape)
        return self._encoded(name, matrices, packed_axis, self.block)

    def by_rows(
        self, name: str, values_name: str, values: Layout
    ) -> tuple[tuple[int, ...], Matrices, Encoded]:
        """The batch, the values and their encoding, with the packed axis as the columns."""
        axis, rank = self.axis, len(values.shape)
        others = [i for i in range(rank) if i != axis]

        def reordered(name: str, x: Layout) -> Matrices:
            """An MX row is a matrix of its own, so that all its other axes can be merged."""
            shape, strides = ([each[i] for i in others] for each in (x.shape, x.strides))
            if not self.block:
                shape, strides = [*shape, 1], [*strides, 0]
            x = replace(x, shape=(*shape, x.shape[axis]), strides=(*strides, x.strides[axis]))
            return Matrices.of(name, x, len(shape) - 1)

        batch, operands = merge_batch_axes(
            [values.shape[i] for i in (others[:-1] if self.block else others)],
            [reordered(*x) for x in (self.layouts(name) | {values_name: values}).items()],
        )
        if batch and not self.block:
            operands = [
                replace(x, rows=batch[-1], row_stride=steps[-1], batch_strides=steps[:-1])
                for x in operands
                for steps in (x.batch_strides,)
            ]
            batch = batch[:-1]
        block = self.block and (self.block if axis == rank - 1 else self.block[::-1])
        return batch, operands[-1], self._encoded(name, {x.name: x for x in operands}, 1, block)

    def _encoded(
        self,
        name: str,
        matrices: Mapping[str, Matrices],
        packed_axis: int,
        block: tuple[int, int] | None,
    ) -> Encoded:
        parts = {part: matrices[operand_name(name, part)] for part in self.parts}
        scalars = {f"{x}_scalar": operand_name(name, f"{x}_value") for x in self.numbers}
        return Encoded(
            self.format,
            block=block or mx_block(packed_axis),
            packed_axis=packed_axis,
            is_mx=not block,
            is_symmetric=self.is_symmetric,
            **parts,  # type: ignore[arg-type]
            **scalars,  # type: ignore[arg-type]
        )


def operand_name(codes: str, part: str) -> str:
    """The name of a part, given that of the codes: "b_scales" in a product, or else "scales"."""
    if part == "codes":
        return codes
    return part if codes == "elements" else f"{codes}_{part}"


def mx_block(packed_axis: int) -> tuple[int, int]:
    return (1, BLOCK) if packed_axis else (BLOCK, 1)


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def scales_shape(values: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*values[:-2], *(-(-n // side) for n, side in zip(values[-2:], block, strict=True)))
