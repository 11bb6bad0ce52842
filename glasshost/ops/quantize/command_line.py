"""The ops that `glasshost explain` makes of specs."""

import re
from typing import Annotated, Any

from glasshost.arrays import Layout, spec
from glasshost.core.checks import choice
from glasshost.core.command_line import Batch, Described, Dtype, Option, OutDtype, batched
from glasshost.core.op import Op
from glasshost.errors import OpError
from glasshost.ops.quantize.arguments import block_sides
from glasshost.ops.quantize.formats import ALL_FORMATS, BLOCK, codes_per_item
from glasshost.ops.quantize.op import Dequantize, Quantize
from glasshost.ops.quantize.stored import mx_block, resized, scales_shape

PANEL = "Quantised operands"
_EXAMPLE = "uint4:block=128x1,scales=bf16,zeros=8"
FORMAT_HELP = f"e4m3, e5m2 or e2m1 for MX, or as in {_EXAMPLE}."
Format = Annotated[str, Option(f"For a conversion: {FORMAT_HELP} Default: e4m3.", panel=PANEL)]
Words = Annotated[bool, Option("Elements are in uint32, as MLX's are.", panel=PANEL)]
Down = Annotated[bool, Option("A conversion's codes are packed along M.", panel=PANEL)]


def encoded_spec(
    batch: int | None,
    sides: tuple[int, int],
    axis: int,
    format: str,
    *,
    words: bool,
    transposed: bool = False,
) -> Dequantize:
    """Matrices whose codes are packed along `sides[axis]`, as MX's blocks then run."""
    name, given = _parsed(format, ("block", "scales", "zeros", "biases", "factor"))
    storage, block = "uint32" if words else "uint8", given.pop("block", None)
    count = codes_per_item(ALL_FORMATS[choice("format", name, tuple(ALL_FORMATS))], storage)
    if sides[axis] % (unit := count if block else BLOCK):
        along = "packed axis" if block else "blocks"
        raise OpError(f"size: expected a multiple of {unit} along the {along}; got {sides[axis]}")

    def array(part: str, dtype: str) -> Layout:
        if part == "factor":
            return spec(() if batch is None else (batch,), dtype)
        shape = scales_shape(sides, block or mx_block(axis))
        return batched(batch, dtype, *shape, transposed=transposed)

    items = resized(sides, axis, sides[axis] // count)
    op = Dequantize(batched(batch, storage, *items, transposed=transposed), None, name)
    if block:
        op.block, op.axis = block, axis - 2
    given.setdefault("scales", "float32" if block else "uint8")
    return op.replacing({x: array(x, y) if isinstance(y, str) else y for x, y in given.items()})


def _parsed(text: str, keys: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """A format's name, and what follows its colon: a block, numbers, and the types of arrays."""
    name, _, rest = text.partition(":")
    given: dict[str, Any] = {}
    for key, _, value in (x.partition("=") for x in rest.split(",") if rest):
        if key not in keys or not value or key in given:
            raise OpError(f"format: takes a value for each of {', '.join(keys)}; got {text!r}")
        if key == "block":
            if not (match := re.fullmatch("([0-9]{1,18})x([0-9]{1,18})", value)):
                raise OpError(f"block: expected ROWSxCOLUMNS, such as 128x1; got {value!r}")
            given[key] = block_sides(tuple(map(int, match.groups())))
        else:
            is_number = key in ("zeros", "factor") and re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", value)
            given[key] = float(value) if is_number else value
    return name, given


def _quantize(
    m: int,
    n: int,
    *,
    batch: Batch = None,
    dtype: Dtype = "float32",
    format: Format = "e4m3",
    down: Down = False,
    rounding: Annotated[str, Option("floor or rceil. Default: floor.", panel=PANEL)] = "floor",
) -> Op:
    x, (name, given) = batched(batch, dtype, m, n), _parsed(format, ("block",))
    return Quantize(x, name, axis=-2 if down else -1, rounding=rounding, **given)


def _dequantize(
    m: int,
    n: int,
    *,
    batch: Batch = None,
    out_dtype: OutDtype = None,
    format: Format = "e4m3",
    down: Down = False,
    words: Words = False,
) -> Op:
    stored = encoded_spec(batch, (m, n), 0 if down else 1, format, words=words)
    return stored.replacing({"out_dtype": out_dtype})


def described() -> dict[str, Described]:
    return {"quantize": Described("MxN", _quantize), "dequantize": Described("MxN", _dequantize)}
