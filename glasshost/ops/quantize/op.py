"""`Quantize` and `Dequantize`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, final

from glasshost.arrays import Array, Layout
from glasshost.arrays.dtypes import FLOATS
from glasshost.core.checks import choice, chosen_dtype, require
from glasshost.core.fields import constant, declare, read, result_dtype_setting, written
from glasshost.core.op import Op, Shaped, Shapes, declared, result_layout
from glasshost.core.problem import Numerics
from glasshost.errors import OpError
from glasshost.ops.quantize.arguments import BLOCK_SETTING, FACTOR, ZEROS, block_sides, is_integer
from glasshost.ops.quantize.checks import as_unsigned, format_of, packed_axis, require_stored
from glasshost.ops.quantize.formats import (
    BLOCK,
    FORMATS,
    QUANTIZED_TYPES,
    ROUNDINGS,
    SCALE_TYPES,
    TYPED_CODES,
    codes_per_block,
    codes_per_item,
)
from glasshost.ops.quantize.problem import DequantizeProblem, QuantizeProblem
from glasshost.ops.quantize.stored import Stored, operand_name, resized, scales_shape


@declared
class Quantize(Op):
    """`(elements, scales)` in an OCP MX format, as uint8, with a scale for each 32 along `axis`.

    `format` is "e4m3", "e5m2" or "e2m1", which has two elements a byte. `out` is a pair.
    With `block=(rows, columns)` it gives FP8 codes, and a float32 scale for each such block.
    """

    name = "quantize"
    appended = ("block",)

    x: Array = read()
    format: str = constant("str")
    _: KW_ONLY
    block: tuple[int, int] | None = declare(BLOCK_SETTING, default=None)
    axis: int = constant("SymInt", default=-1)
    rounding: str = constant("str", default="floor")
    out: tuple[Array, Array] | None = written("elements", "scales", default=None)

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        shape = operands["x"].shape
        if self.block is not None:
            scales = scales_shape(shape, self._block(shape))
            return {"elements": Shaped(shape, "uint8"), "scales": Shaped(scales, "float32")}
        axis, format = self.axis % len(shape), FORMATS[self.format]
        blocks = shape[axis] // BLOCK
        lengths = {"elements": blocks * codes_per_block(format, "uint8"), "scales": blocks}
        return {name: Shaped(resized(shape, axis, n), "uint8") for name, n in lengths.items()}

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> QuantizeProblem:
        x = require(layouts, "x", layouts["x"].shape if "x" in layouts else (), QUANTIZED_TYPES)
        format = FORMATS[choice("format", self.format, tuple(FORMATS))]
        rounding = choice("rounding", self.rounding, ROUNDINGS)
        block = None if self.block is None else self._block(x.shape)
        axis = len(x.shape) - 1 if block else self._axis(x.shape)
        typed = [dtype for dtype, its_format in TYPED_CODES.items() if its_format == format]

        shapes = self.result_shapes(layouts)
        codes = as_unsigned(
            result_layout(layouts, "elements", shapes["elements"], ("uint8", *typed))
        )
        scales = result_layout(layouts, "scales", shapes["scales"], () if block else SCALE_TYPES)
        scales = scales if block else as_unsigned(scales)
        stored = Stored(format, {"codes": codes, "scales": scales}, axis, block)
        parts = stored.by_rows("elements", "x", x)
        return QuantizeProblem("quantize", codes, numerics, *parts, rounding, scales)

    def _block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        block = block_sides(self.block)
        if len(shape) < 2:
            raise OpError(f"x: has shape {shape}; with block, expected 2 or more dimensions")
        if self.format not in ("e4m3", "e5m2"):
            raise OpError(f"format: with block, expected 'e4m3' or 'e5m2'; got {self.format!r}")
        if not is_integer(self.axis) or self.axis not in (-1, len(shape) - 1):
            raise OpError(f"axis: is {self.axis!r}, but block already says how the blocks lie")
        if self.rounding != "floor":
            raise OpError(f"rounding: is {self.rounding!r}, but only MX's scales are rounded")
        return block

    def _axis(self, shape: tuple[int, ...]) -> int:
        axis, rank = self.axis, len(shape)
        if not rank:
            raise OpError("x: has shape (); expected 1 or more dimensions")
        if not is_integer(axis) or not -rank <= axis < rank:
            raise OpError(f"axis: expected an integer from {-rank} to {rank - 1}; got {axis!r}")
        if shape[axis] % BLOCK:
            raise OpError(f"x: has shape {shape}; expected a multiple of {BLOCK} along axis {axis}")
        return int(axis) % rank


@final
@declared
class Dequantize(Op):
    """`((code - zeros) * scales + biases) * factor`, with a scale for each `block` of values.

    Codes are packed along `axis`. Without `block` it is MX, whose blocks run along the axis on
    which `scales` is shorter.

    It may stand for either operand of `Gemm`, for the matrix of `Gemv`, and for the weights of
    `GroupedGemm` and `GatherGemm`. Unless it has an `out`, it is then fused into the product.
    """

    name = "dequantize"
    appended = ("block", "axis", "zeros", "biases", "factor")

    elements: Array = read()
    scales: Array = read(is_keyed=False)
    format: str | None = constant("str?", default=None)
    _: KW_ONLY
    block: tuple[int, int] | None = declare(BLOCK_SETTING, default=None)
    axis: int | None = constant("int?", default=None)
    zeros: Array | float | None = declare(ZEROS, default=None)
    biases: Array = read(default=None, is_keyed=False)
    factor: Array | float | None = declare(FACTOR, default=None)
    out: Array = written(default=None)
    out_dtype: Any = result_dtype_setting(default=None)

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        shape = self.values_shape(operands["elements"], operands["scales"].shape)
        return {"out": Shaped(shape, chosen_dtype("out", None, self.out_dtype, "float32"))}

    def values_shape(self, elements: Shaped | Layout, scales: tuple[Any, ...]) -> tuple[Any, ...]:
        codes = elements.shape
        if self.block is None:
            return tuple(n if n == m else BLOCK * m for n, m in zip(codes, scales, strict=True))
        count = codes_per_item(format_of("elements", elements.dtype, self.format), elements.dtype)
        axis = packed_axis(self.axis, count, codes, scales, block_sides(self.block))
        return resized(codes, axis % len(codes), count * codes[axis])

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> DequantizeProblem:
        stored = self.stored(layouts)
        return expansion(stored, self.result(stored, layouts, "out"), numerics)

    def stored(
        self, layouts: Mapping[str, Layout], name: str = "elements", depth: int | None = None
    ) -> Stored:
        """Validates the inputs. A product has its own `name` for the codes, and K along `depth`."""
        self.unpack()
        return require_stored(self, layouts, name, depth)

    def result(self, stored: Stored, layouts: Mapping[str, Layout], name: str) -> Layout:
        """Where the values go, if `name` is that of `out` among the `layouts`."""
        out = require(layouts, name, stored.shape, FLOATS) if name in layouts else None
        dtype = chosen_dtype(name, out, self.out_dtype, "float32")
        return out or Layout.contiguous(stored.shape, dtype)


def expansion(
    stored: Stored, result: Layout, numerics: Numerics, name: str = "elements"
) -> DequantizeProblem:
    """Its operands are named after the codes."""
    parts = stored.by_rows(name, operand_name(name, "out"), result)
    return DequantizeProblem("dequantize", result, numerics, *parts)
