"""The host's side of weight_decoders.h: which way a format is decoded, and for which scales.

A K step with a scale outside that range takes the kernel's slower path, which scales in float32.
The limits here are all exponents of 2.
"""

from functools import cache
from typing import NamedTuple

from glasshost.kit.source import Config
from glasshost.ops.quantize.formats import FP4, INTEGER_BITS
from glasshost.plugin import Encoded


class _Codes(NamedTuple):
    """The least magnitude above zero, and a bound on the largest."""

    least: int
    most: int


# An integer code's magnitude is that of its difference from the zero point.
CODES = {
    FP4: _Codes(-1, 3),
    "float8_e4m3fn": _Codes(-9, 9),
    "float8_e5m2": _Codes(-16, 16),
    **{name: _Codes(0, bits) for name, bits in INTEGER_BITS.items()},
}
_E8M0, _E4M3 = "uint8", "float8_e4m3fn"
# float16's least subnormal, least normal and largest power.
_HALF_TINY, _HALF_NORMAL, _HALF_MOST = -24, -14, 15
# Weights are mostly far under 1. With this shift, float16's range ends at weights of 16.
_HALF_SHIFT = 12
# The decoders multiply a scale by a large power of two, which leaves it these limits: for E2M1,
# for integers in float16, and for integers whose zero point is fused.
_FP4_MOST, _HALF_INTEGER_MOST, _FUSED_MOST = 1, 6, -6
# These shifts make room for an E4M3 scale of 448, and for the scales of integers of up to 1 or 64.
_FP4_SHIFT, _HALF_INTEGER_SHIFT, _FUSED_SHIFT = -7, 6, -12
# Well inside bfloat16's range, where a scale's low part is normal too.
_BFLOAT_LIMIT = 100
# The low part of a float16 scale is precise enough only this far above the subnormals.
_LOW_PART_MARGIN = 6


class _Range(NamedTuple):
    # The decoder multiplies the weights by 2^shift, and the sums are divided by it.
    shift: int
    # The limits of a scale times 2^shift, where it needs any.
    least: int | None
    most: int | None


class Decoder(NamedTuple):
    config: Config
    # Of one block's terms in shared memory.
    term_bytes: int
    # For the weights of one wgmma.
    instructions: int


def decoder(b: Encoded, dtype: str) -> Decoder:
    # The decoder adds 128 to a signed code, which counts as a zero point.
    offsets = (b.zeros or b.zeros_scalar, b.format == "int8", b.biases)
    may_fuse = b.is_symmetric and sum(map(bool, offsets)) <= 1
    return _decoder(b.format, b.scales.dtype, dtype, b.biases is not None, may_fuse)


@cache
def _decoder(format: str, scales: str, dtype: str, has_biases: bool, may_fuse: bool) -> Decoder:
    """`may_fuse` says that a block's offset is exact in as many digits as its scale has."""
    is_integer = format in INTEGER_BITS
    has_few_digits = scales in (_E8M0, _E4M3, "bfloat16", dtype)
    splits = (is_integer or format == FP4) and not has_few_digits
    fuses = is_integer and may_fuse and has_few_digits and dtype == "bfloat16"
    if format == FP4 and scales == _E4M3:
        limits = _Range(_FP4_SHIFT, None, None)
    elif fuses:
        limits = _Range(_FUSED_SHIFT, -_BFLOAT_LIMIT, _FUSED_MOST)
    elif dtype == "bfloat16":
        least = -_BFLOAT_LIMIT if scales in ("float32", "bfloat16") else None
        limits = _Range(0, least, _FP4_MOST if format == FP4 else _BFLOAT_LIMIT)
    else:
        limits = _half_range(format, scales, splits)
    config: Config = {
        "kShift": limits.shift,
        "kLeastScale": (limits.least or 0) - limits.shift,
        "kMostScale": (limits.most or 0) - limits.shift,
        "kMostBias": _HALF_MOST if dtype == "float16" else _BFLOAT_LIMIT,
        "checks_least": limits.least is not None,
        "checks_most": limits.most is not None,
        "splits_scale": splits,
        "fuses_zero": fuses,
        "is_integer": is_integer,
    }
    if format == FP4:
        return Decoder(config, 2 + 2 * splits, 15 + 4 * splits)
    if not is_integer:
        return Decoder(config, 4, 20 if scales == _E8M0 and dtype == "bfloat16" else 24)
    terms = 2 + (not fuses and (splits or has_biases))
    return Decoder(config, 2 * terms, 9 + 4 * (not fuses) + 4 * splits)


def _half_range(format: str, scales: str, splits: bool) -> _Range:
    codes = CODES[format]
    # A power of two loses nothing among the subnormals. Other scales' products must be normal.
    floor = _HALF_TINY if scales == _E8M0 else _HALF_NORMAL + splits * _LOW_PART_MARGIN
    if format == FP4:
        return _Range(0, floor - codes.least, _FP4_MOST)
    if format not in INTEGER_BITS:
        return _Range(_HALF_SHIFT, floor - codes.least, _HALF_MOST - codes.most)
    if scales == "float16":  # Its products are whole multiples of the least subnormal.
        return _Range(0, None, _HALF_INTEGER_MOST)
    return _Range(_HALF_INTEGER_SHIFT, floor, _HALF_INTEGER_MOST)
