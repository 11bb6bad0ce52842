"""A quantised tensor, as a problem has it."""

from collections.abc import Callable

from glasshost.core.matrices import Matrices
from glasshost.ops.quantize.formats import BLOCK, CODE_BITS, codes_per_item
from glasshost.records import cached_property, record, replace

# Its arrays, as `Dequantize` lists them. All but the first two are optional.
PARTS = ("codes", "scales", "zeros", "biases", "factor")


@record
class Encoded:
    """Matrices of `((code - zero) * scale + bias) * factor`, as they are stored.

    The defaults describe MX whose blocks run along the rows.
    """

    # An FP8 type's name, "float4_e2m1fn", "uint4", "uint8" or "int8".
    format: str
    # Of uint8 or uint32, however the array is typed. Their sides count those items, not codes.
    codes: Matrices
    # One for each block, named after the codes: "a_scales". uint8 is E8M0.
    scales: Matrices
    # The rows and columns of values that share a scale. A block may reach past the edges.
    block: tuple[int, int] = (1, BLOCK)
    # 0 if an item of `codes` holds neighbouring rows, and 1 if it holds neighbouring columns.
    packed_axis: int = 1
    # Whether it is plain MX, with whole blocks of 32 along `packed_axis`. In a product that is k.
    is_mx: bool = True
    # Shaped as `scales`.
    zeros: Matrices | None = None
    biases: Matrices | None = None
    # float32, 1 x 1.
    factor: Matrices | None = None
    # Where a number stands for one of those arrays: the name of its run-time scalar.
    zeros_scalar: str | None = None
    factor_scalar: str | None = None
    # Whether there is no zero point, or one number that is 0, 8 or 128.
    is_symmetric: bool = True

    @property
    def T(self) -> "Encoded":
        transposed = {part: x.T for part, x in self.by_part.items()}
        block, axis = (self.block[1], self.block[0]), 1 - self.packed_axis
        return replace(self, block=block, packed_axis=axis, **transposed)  # type: ignore[arg-type]

    @cached_property
    def by_part(self) -> dict[str, Matrices]:
        """The arrays that are present, by their names in `PARTS`."""
        return {part: x for part in PARTS if (x := getattr(self, part))}

    @property
    def parts(self) -> tuple[Matrices, ...]:
        return tuple(self.by_part.values())

    @property
    def scalars(self) -> dict[str, str]:
        """The names of the scalars that stand for parts, by those parts' names."""
        both = {"zeros": self.zeros_scalar, "factor": self.factor_scalar}
        return {part: name for part, name in both.items() if name}

    @property
    def bits(self) -> int:
        return CODE_BITS[self.format]

    @property
    def codes_per_item(self) -> int:
        return codes_per_item(self.format, self.codes.dtype)

    @property
    def sides(self) -> tuple[int, int]:
        """The rows and columns of the values."""
        rows, columns, count = self.codes.rows, self.codes.columns, self.codes_per_item
        return (rows, columns * count) if self.packed_axis else (rows * count, columns)

    @property
    def scheme(self) -> str:
        """The feature that a candidate must declare, beside the format."""
        return "mx" if self.is_mx else "quantized"

    @property
    def kind(self) -> str:
        """All of it that is neither a size nor a stride."""
        words = [f"{self.codes.name}={self.format}/{self.codes.dtype}"]
        if not self.is_mx:
            words += [f"{self.block[0]}x{self.block[1]}/{self.packed_axis}"]
            words += [f"{x.name}={x.dtype}" for x in self.parts[1:]]
            words += self.scalars.values()
            words += [] if self.is_symmetric else ["any_zeros"]
        return " ".join(words)

    def map(self, change: Callable[[Matrices], Matrices]) -> "Encoded":
        changed = {part: change(x) for part, x in self.by_part.items()}
        return replace(self, **changed)  # type: ignore[arg-type]

    def virtual(self, dtype: str, rows: int, columns: int) -> Matrices:
        """Stands for the values. It has the codes' order, and is shared if all its parts are."""
        steps = zip(*(x.batch_strides for x in self.parts), strict=True)
        batch_strides = tuple(next(filter(None, each), 0) for each in steps)
        return replace(
            self.codes, dtype=dtype, rows=rows, columns=columns, batch_strides=batch_strides
        )
