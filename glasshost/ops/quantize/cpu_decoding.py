"""Quantised matrices as NumPy arrays, which are decoded some rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.formats import CODE_BITS, INTEGER_BITS

Array = NDArray[Any]

# So many elements stay in the cache from being decoded until they are used.
_PIECE_ELEMENTS = 1 << 18
E8M0_BIAS, E8M0_NAN = 127, 255


@dataclass(frozen=True)
class EncodedArray:
    """An index picks from the batch axes."""

    # Only its format and blocks count here, not its strides.
    encoding: Encoded
    # By their names in `PARTS`.
    parts: Mapping[str, Array]
    # The "zeros" and the "factor" that are numbers.
    numbers: Mapping[str, float]

    @classmethod
    def of(cls, encoding: Encoded, arguments: Mapping[str, Any]) -> "EncodedArray":
        """Given a call's operands as arrays, and its scalars, by name."""
        parts = {part: arguments[x.name] for part, x in encoding.by_part.items()}
        return cls(encoding, parts, {part: arguments[x] for part, x in encoding.scalars.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in self.parts.values()))
        return (*batch, *self.encoding.sides)

    @property
    def mT(self) -> "EncodedArray":
        parts = {part: x.swapaxes(-1, -2) for part, x in self.parts.items()}
        return EncodedArray(self.encoding.T, parts, self.numbers)

    def __getitem__(self, index: Any) -> "EncodedArray":
        parts = {part: x[index] for part, x in self.parts.items()}
        return EncodedArray(self.encoding, parts, self.numbers)

    def pieces(self, unit: int = 1) -> Iterator[slice]:
        """Of the rows, each small enough to expand. They start at multiples of `unit`."""
        *batch, rows, length = self.shape
        unit = unit if self.encoding.packed_axis else self.encoding.codes_per_item
        step = unit * max(1, _PIECE_ELEMENTS // max(1, math.prod(batch) * length * unit))
        return (slice(first, first + step) for first in range(0, rows, step))

    def values(self, rows: slice = slice(None), dtype: str = "float32") -> Array:
        """Of one of the `pieces`. MX is exact, short of overflow: its least value is 2^-144."""
        values = self._elements(rows, dtype)
        if values.shape[:-2] != (batch := self.shape[:-2]):
            values = np.broadcast_to(values, (*batch, *values.shape[-2:])).copy()
        for part, apply in _STEPS.items():
            if part in self.numbers:
                apply(values, np.float32(self.numbers[part]), out=values)
            elif part == "factor" and part in self.parts:
                apply(values, self.parts[part], out=values)
            elif part in self.parts:
                _apply_by_block(
                    apply, values, self._by_row(part, rows, dtype), self.encoding.block[1]
                )
        return values

    def _elements(self, rows: slice, dtype: str) -> Array:
        """The values of the codes, in a new array."""
        x, codes = self.encoding, self.parts["codes"]
        if x.packed_axis:
            return _unpacked(codes[..., rows, :], x.format, dtype)
        first, end, _ = rows.indices(x.sides[0])
        items = codes[..., first // x.codes_per_item : end // x.codes_per_item, :]
        return _unpacked(items.swapaxes(-1, -2), x.format, dtype).swapaxes(-1, -2).copy()

    def _by_row(self, part: str, rows: slice, dtype: str) -> Array:
        """What the blocks have of that part, for each of those rows of values."""
        x, height = self.parts[part], self.encoding.block[0]
        picks = np.arange(*rows.indices(self.encoding.sides[0])) // height if height > 1 else rows
        x = x[..., picks, :]
        is_e8m0 = part == "scales" and x.dtype == np.uint8
        return _powers(dtype).take(x) if is_e8m0 else x.astype(dtype)


_STEPS: dict[str, np.ufunc] = {
    "zeros": np.subtract,
    "scales": np.multiply,
    "biases": np.add,
    "factor": np.multiply,
}


def _apply_by_block(apply: np.ufunc, values: Array, terms: Array, width: int) -> None:
    """In place, with one of the `terms` for each `width` columns."""
    count = values.shape[-1] // width
    whole, edge = values[..., : count * width], values[..., count * width :]
    blocks = whole.reshape(*values.shape[:-1], count, width)  # Splitting an axis makes no copy.
    apply(blocks, terms[..., :count, None], out=blocks)
    if edge.size:
        apply(edge, terms[..., count:], out=edge)


def _unpacked(items: Array, format: str, dtype: str) -> Array:
    codes = np.ascontiguousarray(items).view(np.uint8)
    values = _byte_values(format, dtype).take(codes, axis=0)
    return values.reshape(*codes.shape[:-1], codes.shape[-1] * values.shape[-1])


@cache
def _byte_values(format: str, dtype: str) -> Array:
    """The one or two values that each byte holds."""
    import ml_dtypes

    every, bits = np.arange(256, dtype=np.uint8)[:, None], CODE_BITS[format]
    codes = every >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    if format in INTEGER_BITS:
        held = numpy_dtype("uint8" if format.startswith("u") else "int8")
    else:
        held = getattr(ml_dtypes, format)
    values: Array = codes.view(held).astype(dtype)
    return values


@cache
def _powers(dtype: str) -> Array:
    return np.append(np.ldexp(1.0, np.arange(E8M0_NAN) - E8M0_BIAS), np.nan).astype(dtype)
