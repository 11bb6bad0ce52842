"""Whether a bfloat16 product could have lost anything to units that take subnormals for zero.

The tests read the bits as integers, which are in the order of the magnitudes.
"""

import math

import numpy as np

from glasshost.ops.gemm.cpu_epilogue import Array

_SIGN, _MANTISSA_BITS, _BIAS = 1 << 15, 7, 127
LEAST_NORMAL = 2.0**-126
# A loss that is so many times smaller than a result is under a hundredth of its error bound.
_NEGLIGIBLE = 2.0**32
# A term has 16 bits, so sums of terms this large are never subnormal.
LEAST_TERM = _NEGLIGIBLE * LEAST_NORMAL


def may_have_flushed(
    a: Array, b: Array, addends: list[Array], out: Array, alpha: float, beta: float
) -> bool:
    least_scale, _, greatest_scale = sorted((1.0, abs(alpha), abs(beta)))
    # The diagonal of JᵀJ bounds J's elements, so the result alone can show that no loss matters.
    is_gram = alpha == 1 and not addends and _is_transpose(a, b)
    if is_gram and _hides_losses(out, a.shape[-1], _greatest(out)):
        return False
    small, large = (a, b) if a.size < b.size else (b, a)
    if (least := _least_nonzero(small)) < LEAST_NORMAL:
        return True
    # Reading a layer's weights again would take as long as the product.
    if out.size < large.size and _hides_losses(out, a.shape[-1], _greatest(small), greatest_scale):
        return False
    other = _least_nonzero(large)
    if other < LEAST_NORMAL or least * other * least_scale < LEAST_TERM:
        return True
    return any(_least_nonzero(x) * least_scale < LEAST_TERM for x in addends)


def _hides_losses(out: Array, depth: int, factor: float, scale: float = 1.0) -> bool:
    """A flushed element or sum costs each term at most the least normal number, times `factor`."""
    return _value(_least_bits(out)) > _NEGLIGIBLE * depth * LEAST_NORMAL * max(1.0, factor) * scale


def _is_transpose(a: Array, b: Array) -> bool:
    return bool(a.swapaxes(-1, -2).__array_interface__ == b.__array_interface__)


def _least_bits(x: Array) -> int:
    """Unsigned, the positive numbers come first, and signed, the negative. So it needs no copy."""
    return min(int(x.view(np.uint16).min()) % _SIGN, int(x.view(np.int16).min()) % _SIGN)


def _least_nonzero(x: Array) -> float:
    if bits := _least_bits(x):
        return _value(bits)
    # Doubling drops the sign, and subtracting then wraps zero round to the greatest.
    doubled = x.view(np.uint16) * np.uint16(2)
    doubled -= np.uint16(1)
    return _value((int(doubled.min()) + 1) // 2)


def _greatest(x: Array) -> float:
    return _value(max(int(x.view(np.uint16).max()) % _SIGN, int(x.view(np.int16).max()) % _SIGN))


def _value(bits: int) -> float:
    """A magnitude, rounded down to a power of two. NaN counts as infinite."""
    exponent = bits >> _MANTISSA_BITS
    return math.inf if exponent > 2 * _BIAS else math.ldexp(1.0, exponent - _BIAS) * bool(exponent)
