"""Arithmetic that the factorisations share."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from glasshost.ops.linalg.kernels.code import Code, for_each
from glasshost.ops.linalg.kernels.teams import Elements, Scalars, Team, objects

# In the high 32 bits of a real: all but its sign.
MAGNITUDE = 0x7FFFFFFF


class Exponents:
    """Exponents as they lie in a real's high 32 bits. Scaling by a power of two is exact."""

    def __init__(self, code: Code) -> None:
        self._code, info = code, np.finfo(code.dtype)
        self.shift, self.bias = 31 - int(info.nexp), int(info.maxexp) - 1

    def of(self, x: Scalars) -> Scalars:
        return self._code.call("high_bits", x) & (2 * self.bias + 1 << self.shift)

    def log2(self, x: Scalars) -> Scalars:
        """Rounded down, as an integer. That of a subnormal number or zero is `-bias`."""
        return (self.of(x) >> self.shift) - self.bias

    def two_to(self, integer: Scalars) -> Scalars:
        return self.power((integer + self.bias) * (1 << self.shift))

    def powers(self, exponent: Scalars) -> tuple[Scalars, Scalars]:
        """The power of two that brings such a number near 1, and the one that brings it back."""
        own = self._code.clamp(exponent, 1 << self.shift, 2 * self.bias - 1 << self.shift)
        return self.power((2 * self.bias << self.shift) - own), self.power(own)

    def under_one(self, x: Scalars) -> Scalars:
        """A power of two that takes a number to just under 1; or near 1, from the range's ends."""
        own = (2 * self.bias - 1 << self.shift) - self.of(x)
        return self.power(self._code.larger(own, 1 << self.shift))

    def power(self, exponent: Scalars) -> Scalars:
        return self._code.convert("with_high_bits", exponent)

    def largest_in_rows(self, rows: Scalars) -> Scalars:
        return self.of(reduce(self._code.larger, abs(rows).T))


def dot(code: Code, x: Scalars, y: Scalars) -> Scalars:
    """Along the last axis, in order. Sums stay in a lane, so every team gives the same bits."""
    total = np.full(np.broadcast_shapes(x.shape, y.shape)[:-1], code.zero, object)
    for k in range(x.shape[-1]):
        total = code.fma(x[..., k], y[..., k], total)
    return total


@for_each
def reciprocal(code: Code, x: Any) -> Any:
    """It may be anything unless both it and `x` are normal numbers."""
    return code.one / x if x.op == "constant" else code.call("reciprocal", x)


def prepared_divisor(code: Code, x: Scalars) -> tuple[Scalars, Scalars, Scalars]:
    """A power of two that brings it near 1, its product with that, and the product's reciprocal."""
    scale = Exponents(code).under_one(x)
    return scale, x * scale, reciprocal(code, x * scale)


@for_each
def divided(code: Code, x: Scalars, scale: Scalars, divisor: Scalars, inverse: Scalars) -> Scalars:
    """By a prepared divisor. The correction makes `x / x` exactly 1, so that equal rows cancel,
    and a singular matrix gives a pivot of 0.
    """
    x = x * scale
    estimate = x * inverse
    return code.fma(code.fma(-estimate, divisor, x), inverse, estimate)


@for_each
def quotient(code: Code, x: Scalars, divisor: Scalars) -> Scalars:
    """With one reciprocal for each divisor, which must be finite and not 0."""
    return code.one if x is divisor else divided(code, x, *prepared_divisor(code, divisor))


def is_positive(code: Code, x: Scalars) -> Scalars:
    """And finite."""
    return code.less(0, x) & code.at_most(x, float(np.finfo(code.dtype).max))


def are_finite(code: Code, rows: Scalars) -> Scalars:
    each = (code.at_most(abs(x), float(np.finfo(code.dtype).max)) for x in rows.T)
    return reduce(operator.and_, each, objects([True] * len(rows)))


def unit_rows(team: Team, count: int, length: int) -> Scalars:
    """The first rows of the identity."""
    is_diagonal = team.code.equal(team.indices(count)[:, None], objects(range(length)))
    return team.code.select(is_diagonal, 1.0, 0.0)


def any_is_bad(team: Team, is_good: Scalars, count: int) -> Any:
    code = team.code
    is_excused = is_good | code.at_most(count, team.indices(count))
    return code.less(0, team.maximum(code.select(is_excused, 0, 1)))


def as_matrix(x: Any) -> Elements:
    return objects([x])[None]
