"""What a product should give. It shares no code with the CPU's candidate, which it judges too."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from glasshost.core.target import Target
from glasshost.dispatch.settings import current_numerics
from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.gemm.factors import Product
from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.quantize.reference import Decoded, decoded, dequantize_reference
from glasshost.verify.oracle import (
    Reference,
    Values,
    float_info,
    flush_error,
    flushed_below,
    round_to,
    sum_error,
)

# No activation's slope is steeper: GELU's peaks at 1.129.
_STEEPEST = 1.13


def reference(
    op: Gemm | Gemv, target: Target | None = None, *, worst_case: bool = False
) -> Reference:
    """For an op on NumPy arrays, with the bounds of `sum_error`, and what `target` may flush."""
    is_double = op.a.dtype == np.float64
    # The reference's own error must not count against a float64 kernel.
    wide = np.longdouble if is_double else np.float64
    roundoff = 2.0**-53 if is_double else 2.0**-24
    a, b = op.a.astype(wide), (op.b[..., None] if isinstance(op, Gemv) else op.b).astype(wide)

    with np.errstate(all="ignore"):
        sums, error = a @ b, sum_error(a, b, op.a.dtype, worst_case=worst_case)
        error = error + flush_error(a, b, *(flushed_below(x.dtype, target) for x in (op.a, op.b)))
        if isinstance(op, Gemv):
            sums, error = sums[..., 0], error[..., 0]
        terms, tolerance = [op.alpha * sums], abs(op.alpha) * error
        if op.c is not None:
            terms.append(op.beta * op.c.astype(wide) if op.beta else np.zeros(op.c.shape, wide))
        if op.bias is not None:
            terms.append(op.bias.astype(wide))
        x = np.asarray(sum(terms))
        if len(terms) > 1 or op.alpha != 1:
            # Rounding a scalar, multiplying, and two additions.
            tolerance = tolerance + 4 * roundoff * sum(map(abs, terms))
        x, tolerance = activated(x, tolerance, op.activation, roundoff)
    return Reference(x, np.broadcast_to(tolerance, x.shape))


def activated(
    x: Values, tolerance: Values, activation: str | Clamp | None, roundoff: float
) -> tuple[Values, Values]:
    """The values and their tolerance, after the activation."""
    if activation is None:
        return x, tolerance
    # A few roundings, and a library function that is good to a few more.
    return _activate(x, activation), _STEEPEST * tolerance + 8 * roundoff * abs(x)


def _activate(x: Values, activation: str | Clamp) -> Values:
    if isinstance(activation, Clamp):
        return np.asarray(np.minimum(np.maximum(x, activation.low), activation.high))
    if activation == "relu":
        return np.where(x < 0, 0, x)
    if activation == "gelu":
        gate = np.vectorize(math.erf, otypes=[np.float64])(x.astype(np.float64) / math.sqrt(2))
    elif activation == "gelu_tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        gate = np.tanh(x / 2)  # Swish: the sigmoid is (1 + tanh(x / 2)) / 2.
    return np.asarray(x * (1 + gate) / 2)


# FP8 units may cut each of 128 products to 13 bits of their sum before float32 takes over.
_FP8_ROUNDOFF = 2.0**-6
# Where the terms have random signs, those cuts mostly cancel.
_RANDOM_FP8_ROUNDOFF = 2.0**-11
# A weight's one rounding to 16 bits may follow steps that cost a twentieth as much.
_WEIGHT_ROUNDINGS = 1.05
# The four steps of a weight's formula in float32, and the reference's own cast.
_DECODING_ROUNDOFF = 5 * 2.0**-24
_LEAST_NORMAL = 2.0**-126

_PlainReference = Callable[[Any, Target | None], Reference]


def product_reference(
    op: Product, plain: _PlainReference, target: Target | None = None
) -> Reference:
    """For a product whose factors may be a `Dequantize`, or `Decoded`.

    `plain` is the reference for one whose factors are arrays.
    """
    factors = {
        name: decoded(x, axis=axis) if isinstance(x, Dequantize) else x
        for name, x, axis in (("a", op.a, -1), ("b", op.b, -2))
        if isinstance(x, Dequantize | Decoded)
    }
    if not factors:
        return plain(op, target)
    beside = next((getattr(op, x).dtype for x in "ab" if x not in factors), ml_dtypes.bfloat16)
    with np.errstate(all="ignore"):
        exact = _with(op, {name: x.values for name, x in factors.items()})
        expected = plain(exact, target)
        errors = {name: _weight_errors(x, beside) for name, x in factors.items()}
        tolerance = expected.tolerance + _effect(exact, errors, _fp8_roundoff(factors), plain)

        # Values that bfloat16 lacks, at the ends of MX's range, may be rounded or flushed.
        nearest = {x: _in_bfloat16(y.values, target) for x, y in factors.items() if y.sizes is None}
        if all(np.array_equal(factors[x].values, y, equal_nan=True) for x, y in nearest.items()):
            return expected._replace(tolerance=tolerance)
        change = abs(plain(_with(exact, nearest), target).values - expected.values)
    finite = np.isfinite(change)
    tolerance = tolerance + np.where(finite, change, 0)
    return Reference(expected.values, tolerance, ~finite & np.isfinite(expected.values))


def _with(op: Product, factors: Mapping[str, Values]) -> Any:
    other = copy.copy(op)
    for name, x in factors.items():
        setattr(other, name, x.astype(np.float32))
    return other


def _in_bfloat16(values: Values, target: Target | None) -> Values:
    nearest = round_to(values, ml_dtypes.bfloat16)
    return np.where(abs(nearest) < flushed_below(ml_dtypes.bfloat16, target), 0, nearest)


def _weight_errors(x: Decoded, beside: Any) -> Values | None:
    """How far each may be off in a product with values of that type. Its range costs nothing."""
    if x.sizes is None:
        return None
    errors = _DECODING_ROUNDOFF * x.sizes + np.where(x.sizes < _LEAST_NORMAL, x.sizes, 0)
    if np.dtype(beside).itemsize == 2:
        digits = float_info(beside).nmant + 1
        is_exact = _has_digits(x.values, digits) & _has_digits(x.unfactored, digits)
        errors += np.where(is_exact, 0, _WEIGHT_ROUNDINGS * 2.0**-digits * abs(x.values))
    return np.where(np.isfinite(errors), errors, 0)


def _has_digits(values: Values, digits: int) -> Values:
    """Whether each has no more significant bits than that."""
    whole = np.ldexp(np.frexp(values)[0], digits)
    return np.asarray(whole == np.rint(whole))


def _fp8_roundoff(factors: Mapping[str, Decoded]) -> float:
    if len(factors) < 2 or current_numerics().precision != "fast":
        return 0
    if all(x.is_mx for x in factors.values()):
        return _FP8_ROUNDOFF
    if not all(x.is_fp8 for x in factors.values()):
        return 0
    has_both_signs = any((x.values < 0).any() and (x.values > 0).any() for x in factors.values())
    return _RANDOM_FP8_ROUNDOFF if has_both_signs else _FP8_ROUNDOFF


def _effect(
    op: Any, errors: Mapping[str, Values | None], roundoff: float, plain: _PlainReference
) -> Values | float:
    """On the result: of errors in the factors, and of one in the sums relative to sum|a||b|."""
    if not roundoff and all(x is None for x in errors.values()):
        return 0
    bare = op.replacing({x: None for x in ("c", "bias", "activation") if x in op.kinds})
    slope = abs(getattr(op, "alpha", 1)) * (_STEEPEST if op.activation else 1)
    bare = bare.replacing({"alpha": 1} if "alpha" in op.kinds else {})

    def product(a: Values, b: Values) -> Values:
        return plain(_with(bare, {"a": a, "b": b}), None).values

    a, b = (abs(x.astype(np.float32)) for x in (op.a, op.b))
    a_errors, b_errors = errors.get("a"), errors.get("b")
    total = product(a, b) * roundoff if roundoff else np.zeros(())
    if a_errors is not None:
        total, a = total + product(a_errors, b), a + a_errors
    if b_errors is not None:
        total = total + product(a, b_errors)
    return np.asarray(slope * np.where(np.isnan(total), 0, total))


def _adds_integers_exactly(op: Product, target: Target | None) -> bool:
    """Units that cannot are off only on 16-bit products, and only where signs differ."""
    if target is None or target.has_exact_integer_sums:
        return True
    factors = op.a, op.b
    return not op.mx_factors and not any(x.itemsize == 2 and np.signbit(x).any() for x in factors)


def whole_reference(op: Product, plain: _PlainReference, target: Target | None) -> Reference:
    """`product_reference`, and the checks of the encoded factors that have an `out`."""
    materialised = (x for x in op.mx_factors.values() if x.out is not None)
    return product_reference(op, plain, target)._replace(
        can_be_exact=_adds_integers_exactly(op, target),
        others=tuple(map(dequantize_reference, materialised)),
    )


def dense_reference(
    op: Gemm | Gemv, target: Target | None = None, *, worst_case: bool = False
) -> Reference:
    return whole_reference(op, partial(reference, worst_case=worst_case), target)
