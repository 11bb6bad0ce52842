"""The ops that `glasshost explain` makes of specs."""

from typing import Annotated

from glasshost.core.checks import choice
from glasshost.core.command_line import Batch, Described, Dtype, Option, OutDtype, batched
from glasshost.core.op import Op
from glasshost.errors import OpError
from glasshost.ops.quantize.formats import BLOCK, FORMATS, codes_per_block
from glasshost.ops.quantize.op import Dequantize, Quantize
from glasshost.ops.quantize.stored import resized

Format = Annotated[str, Option("For quantize and dequantize. Default: e4m3.", panel="MX")]
Words = Annotated[bool, Option("Elements are in uint32, as MLX's are.", panel="MX")]
Down = Annotated[bool, Option("A conversion's blocks run along M.", panel="MX")]


def mx_spec(
    batch: int | None,
    sides: tuple[int, int],
    axis: int,
    format: str,
    *,
    words: bool,
    transposed: bool = False,
) -> Dequantize:
    """MX matrices, with their blocks along `sides[axis]`."""
    storage = "uint32" if words else "uint8"
    per_block = codes_per_block(FORMATS[choice("format", format, tuple(FORMATS))], storage)
    blocks, spare = divmod(sides[axis], BLOCK)
    if spare:
        raise OpError(f"size: expected a multiple of {BLOCK} along the blocks; got {sides[axis]}")
    elements, scales = (
        batched(batch, dtype, *resized(sides, axis, length), transposed=transposed)
        for dtype, length in ((storage, blocks * per_block), ("uint8", blocks))
    )
    return Dequantize(elements, scales, format)


def _quantize(
    m: int,
    n: int,
    *,
    batch: Batch = None,
    dtype: Dtype = "float32",
    format: Format = "e4m3",
    down: Down = False,
    rounding: Annotated[str, Option("floor or rceil. Default: floor.", panel="MX")] = "floor",
) -> Op:
    x = batched(batch, dtype, m, n)
    return Quantize(x, format, axis=-2 if down else -1, rounding=rounding)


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
    stored = mx_spec(batch, (m, n), 0 if down else 1, format, words=words)
    return Dequantize(stored.elements, stored.scales, format, out_dtype=out_dtype)


def described() -> dict[str, Described]:
    return {"quantize": Described("MxN", _quantize), "dequantize": Described("MxN", _dequantize)}
