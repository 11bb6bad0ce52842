"""What quantising and dequantising should give, from the formats' definitions.

It shares no code with `cpu.numpy`, which it has to judge too.
"""

import math
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from glasshost.core.checks import chosen_dtype
from glasshost.core.target import Target
from glasshost.ops.quantize.op import Dequantize, Quantize
from glasshost.verify.inputs import Pick
from glasshost.verify.oracle import Check, Reference, Values, compare_bytes

_BLOCK = 32
_SCALES = np.array([2.0 ** (byte - 127) for byte in range(255)] + [math.nan])


class _Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    bias: int
    # The codes that do not follow from the fields.
    specials: dict[int, float]


_E5M2_NANS = dict.fromkeys((0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), math.nan)
_FORMATS = {
    "e2m1": _Format(2, 1, 1, {}),
    "e4m3": _Format(4, 3, 7, {0x7F: math.nan, 0xFF: math.nan}),
    "e5m2": _Format(5, 2, 15, {0x7C: math.inf, 0xFC: -math.inf, **_E5M2_NANS}),
    "e4m3fnuz": _Format(4, 3, 8, {0x80: math.nan}),
    "e5m2fnuz": _Format(5, 2, 16, {0x80: math.nan}),
}
_INTEGERS = {"uint4": range(16), "uint8": range(256), "int8": [*range(128), *range(-128, 0)]}
# The least that a scale of `Quantize` may be, unless it is 0.
_LEAST_SCALE = np.float32(2.0**-126)


@cache
def code_values(format: str) -> Values:
    """By code. `format` is one that the ops take, or such a name followed by "fnuz"."""
    if format in _INTEGERS:
        return np.array(_INTEGERS[format], np.float64)
    exponent_bits, mantissa_bits, bias, specials = _FORMATS[format]
    sizes = [
        (bool(exponent) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(2**mantissa_bits)
    ]
    values = np.array(sizes + [-size for size in sizes])
    values[list(specials)] = list(specials.values())
    return values


def code_bits(format: str) -> int:
    return len(code_values(format)).bit_length() - 1


def packed(codes: Values, format: str) -> Values:
    """As bytes, along the last axis."""
    pairs = codes[..., ::2] + 16 * codes[..., 1::2] if code_bits(format) == 4 else codes
    return pairs.astype(np.uint8)


class Decoded(NamedTuple):
    """The values of a `Dequantize` in float64, and what their rounding errors depend on."""

    values: Values
    # `(|(code - zero) scale| + |bias|) |factor|`, or None if they are exact, as MX's are.
    sizes: Values | None
    # The values before the factor.
    unfactored: Values
    is_fp8: bool
    is_mx: bool = False


def dequantized(op: Dequantize, axis: int | None = None) -> Values:
    return decoded(op, axis=axis).values


def decoded(op: Dequantize, *picks: Pick, axis: int | None = None) -> Decoded:
    """For an op on NumPy arrays, or on arrays that are `Readable` with those picks of its values.

    In a product, `axis` is that of K.
    """
    (format, count), rank = _codes_of(op), len(op.elements.shape)
    along, block = _geometry(op, count, axis)
    counts = [count if i == along else 1 for i in range(rank)]
    shape = [n * each for n, each in zip(op.elements.shape, counts, strict=True)]
    padded = (*[None] * rank, *picks)[len(picks) :]
    places = [
        np.arange(n) if x is None else np.atleast_1d(x) % n
        for x, n in zip(padded, shape, strict=True)
    ]
    dropped = tuple(i for i, x in enumerate(padded) if x is not None and not np.ndim(x))

    def shared(x: Any, sides: list[int]) -> Values:
        """What each value has of an array that has one element for so many along each axis."""
        return _taken(x, [at // n for at, n in zip(places, sides, strict=True)]).squeeze(dropped)

    def term(x: Any) -> Any:
        return _number(x) if _is_number(x) else shared(x, block).astype(np.float64)

    items, scales = shared(op.elements, counts), shared(op.scales, block)
    shifts = (places[along] % count * code_bits(format)).astype(np.uint8)
    shifts = shifts.reshape([-1 if i == along else 1 for i in range(rank)]).squeeze(dropped)
    codes = items.view(f"u{items.itemsize}") >> shifts & 2 ** code_bits(format) - 1
    is_e8m0, is_fp8 = scales.dtype.name in ("uint8", "float8_e8m0fnu"), format[:2] in ("e4", "e5")
    powers = _SCALES[scales.view(np.uint8)] if is_e8m0 else scales.astype(np.float64)
    with np.errstate(all="ignore"):
        values = code_values(format)[codes]
        values = (values if op.zeros is None else values - term(op.zeros)) * powers
        is_plain = op.zeros is None and op.biases is None and op.factor is None
        if is_plain and is_e8m0 and format in _FORMATS:
            is_mx = math.prod(block) == block[axis or along] == _BLOCK
            return Decoded(values, None, values, is_fp8, is_mx)
        bias = 0 if op.biases is None else term(op.biases)
        factor: Any = 1 if op.factor is None else op.factor
        if _is_number(factor):
            factor = _number(factor)
        else:
            each = factor if isinstance(factor, np.ndarray) else factor.take()
            each = np.resize(each, (*shape[:-2], 1, 1))  # It has one value, or one for each.
            factor = shared(each, [*[1] * (rank - 2), *shape[-2:]])
        sizes = (abs(values) + abs(bias)) * abs(factor)
        return Decoded((values + bias) * factor, sizes, values + bias, is_fp8)


def values_shape(op: Dequantize) -> tuple[int, ...]:
    """For an op that `decoded` takes."""
    shape, count = op.elements.shape, _codes_of(op)[1]
    along = _geometry(op, count, None)[0]
    return tuple(n * count if i == along else n for i, n in enumerate(shape))


def _codes_of(op: Dequantize) -> tuple[str, int]:
    """Their format, and how many of them an item holds."""
    dtype = dtype_of(op.elements)
    format = dtype.name.partition("float8_")[2].removesuffix("fn") or op.format or dtype.name
    return format, 8 * dtype.itemsize // code_bits(format)


def dtype_of(x: Any) -> np.dtype[Any]:
    """Of a NumPy array, or one that is `Readable`."""
    return _taken(x, [np.arange(0)] * len(x.shape)).dtype


def _geometry(op: Dequantize, count: int, depth: int | None) -> tuple[int, list[int]]:
    """The axis along which items hold `count` codes, and a block's side along every axis."""
    items, scales, rank = op.elements.shape, op.scales.shape, len(op.scales.shape)
    if op.block is None:
        pairs = enumerate(zip(items, scales, strict=True))
        along = depth or max((n > blocks, n == 0, i) for i, (n, blocks) in pairs)[2]
        return along % rank, [_BLOCK if i == along % rank else 1 for i in range(rank)]
    block = [*[1] * (rank - 2), *op.block]
    if op.axis is not None:
        return op.axis % rank, block
    wanted = math.ceil(items[-2] / block[-2]), math.ceil(count * items[-1] / block[-1])
    return rank - (1 if scales[-2:] == wanted else 2), block


def _taken(x: Any, places: list[Values]) -> Values:
    if not isinstance(x, np.ndarray):
        return np.asarray(x.take(*places))
    if not all(map(len, places)):
        return np.empty(list(map(len, places)), x.dtype)
    for axis, at in enumerate(places):
        x = x if np.array_equal(at, np.arange(x.shape[axis])) else x.take(at, axis)
    return np.asarray(x)


def _is_number(x: object) -> bool:
    return isinstance(x, Real | np.generic)


def _number(x: Any) -> float:
    """Kernels take it as a float32."""
    return float(np.float32(x))


def quantized(op: Quantize) -> tuple[Values, Values]:
    """The bytes of the elements, and the scales, found by searching what they could be."""
    if op.block is not None:
        return _quantized_by_block(op.x.astype(np.float32), op.format, op.block)
    sizes = _sizes(op.format)
    x = np.moveaxis(op.x.astype(np.float64), op.axis, -1)
    largest = abs(x).reshape(*x.shape[:-1], x.shape[-1] // _BLOCK, _BLOCK).max(-1)
    if op.rounding == "rceil":  # The least scale under which nothing saturates.
        scales = np.searchsorted(sizes[-1] * _SCALES[:-1], largest)
    else:  # The greatest under which the largest value reaches the format's top binade.
        top_binade = 2.0 ** math.floor(math.log2(sizes[-1]))
        scales = np.searchsorted(top_binade * _SCALES[:-1], largest, "right") - 1
    scales = np.where(np.isfinite(largest), scales.clip(0, 254), 255)
    elements = packed(_nearest(x / _SCALES[scales].repeat(_BLOCK, -1), op.format), op.format)
    return np.moveaxis(elements, -1, op.axis), np.moveaxis(scales.astype(np.uint8), -1, op.axis)


def _quantized_by_block(x: Values, format: str, block: tuple[int, int]) -> tuple[Values, Values]:
    """Both divisions are rounded to float32."""
    batch, sides = x.shape[:-2], x.shape[-2:]
    height, width = (max(min(side, n), 1) for side, n in zip(block, sides, strict=True))
    rows, columns = math.ceil(sides[0] / height), math.ceil(sides[1] / width)
    whole = np.zeros((*batch, rows * height, columns * width), np.float32)
    whole[..., : sides[0], : sides[1]] = x
    blocks = whole.reshape(*batch, rows, height, columns, width)
    largest = abs(blocks).max((-3, -1), keepdims=True)
    scales = (largest / np.float32(_sizes(format)[-1])).clip(_LEAST_SCALE)
    scales[~np.isfinite(largest)] = np.nan
    codes = _nearest(blocks / scales, format).astype(np.uint8).reshape(whole.shape)
    return codes[..., : sides[0], : sides[1]], (scales * (largest != 0)).squeeze((-3, -1))


def _sizes(format: str) -> Values:
    """The finite magnitudes that its codes have, in order."""
    values = code_values(format)
    sizes: Values = values[np.isfinite(values) & ~np.signbit(values)]
    return sizes


def _nearest(x: Values, format: str) -> Values:
    """The codes, with ties to even. NaN gets 0."""
    sizes = _sizes(format)
    halfway = (sizes[:-1] + sizes[1:]) / 2
    below, above = np.searchsorted(halfway, abs(x)), np.searchsorted(halfway, abs(x), "right")
    codes = np.where(below % 2, above, below) + np.signbit(x) * len(code_values(format)) // 2
    return np.where(np.isnan(x), 0, codes)


def exactly(values: Values) -> Reference | Values:
    """What `quantized` gave, as a sample expects it: bytes, or floats with no tolerance."""
    if values.dtype == np.uint8:
        return values
    return Reference(values.astype(np.float64), np.zeros(values.shape), has_signed_zeros=True)


def quantize_reference(op: Quantize, target: Target | None = None) -> Check:
    """Only the definition's own bytes will do."""
    expected = list(map(exactly, quantized(op)))

    def check(*results: Values) -> None:
        for name, result, wanted in zip(op.results, results, expected, strict=True):
            if isinstance(wanted, Reference):
                wanted(result)
            else:
                compare_bytes(name, result, wanted)

    return check


def dequantize_reference(op: Dequantize, target: Target | None = None) -> Reference:
    given = op.out_dtype if op.out is None else op.out.dtype
    return decoding_reference(op, decoded(op), chosen_dtype("out", None, given, "float32"))


def decoding_reference(op: Dequantize, x: Decoded, dtype: str) -> Reference:
    """For a result of that type. Each step of the formula may be rounded."""
    if x.sizes is None:
        return Reference(x.values, np.zeros(x.values.shape), has_signed_zeros=True)
    steps = 1 + sum(part is not None for part in (op.zeros, op.biases, op.factor))
    if dtype == "float64":  # The reference's own roundings count too.
        return Reference(x.values, 2 * steps * 2.0**-53 * x.sizes)
    return Reference(x.values, steps * (2.0**-24 * x.sizes + 2.0**-149 * (x.sizes > 0)))
