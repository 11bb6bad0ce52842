"""Equilibration: scaling by powers of two, which is exact, to keep an elimination from underflow.

Only sizes outside `safe_exponents` are scaled, so an ordinary matrix keeps LAPACK's pivots. It pays
for a quick test, and the rest is in branches. A problem that passes the test would get factors of
1 there, so it keeps its bits when a neighbour in the CPU's vector takes it along.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from glasshost.ops.linalg.equilibration import safe_exponents
from glasshost.ops.linalg.kernels.code import Code
from glasshost.ops.linalg.kernels.reals import Exponents
from glasshost.ops.linalg.kernels.teams import Elements, Scalars, Team, Thread, objects


class Scaling:
    """Turns `a x = b` into `(R a C) y = R b S`, where R, C and S are diagonal and `x = C y / S`."""

    def __init__(self, team: Team, a: Elements, b: Elements, *, is_definite: bool) -> None:
        code, n, (low, high) = team.code, len(a), safe_exponents(team.code.dtype)
        self._team, self._bits = team, Exponents(code)
        # An identity is safe at any scale of the rows.
        is_identity = {*b.flat} <= {code.zero, code.one}
        team.publish(np.hstack([a, b]))
        is_doubtful = False if is_identity else _has_tiny(code, team.spread(b))
        diagonal, rows = spread_diagonal(team, a), team.spread(a)
        # An element on the diagonal vouches that neither its row nor its column is tiny.
        is_doubtful |= _is_tiny(code, diagonal)
        if not is_definite:
            sizes = self._bits.log2(sum(abs(x) for x in rows.T))
            is_doubtful |= code.less(high, sizes)
        self._is_needed = team.any(is_doubtful & code.less(team.indices(n), n))

        if is_definite:
            # No other element exceeds the geometric mean of its two on the diagonal.
            self._r = self._c = self._factors(n, lambda: (self._lift(diagonal) + 1) >> 1)
        else:
            # A huge row is scaled down, or the multipliers of a small one would underflow.
            self._r = self._factors(n, lambda: code.clamp(sizes, low, high) - sizes)
            self._c = self._column_factors(a)
        self._s = np.full(b.shape[1], code.one) if is_identity else self._column_factors(b)

        with _rarely(team, self._is_needed, exponent := objects([0])):
            exponent[0] = sum(map(self._bits.log2, team.uniform(np.hstack([self._r, self._c]))))
        with _rarely(team, self._is_needed, rows):
            self._scale(rows, self._c)
        # The rows of R a C, and the exponent of two by which its determinant exceeds that of `a`.
        self.rows, self.exponent = rows, exponent[0]

    def sides_by_rows(self, b: Elements) -> Scalars:
        """R b S. This and the next three suit the functions of substitution.py."""
        with _rarely(self._team, self._is_needed, rows := self._team.spread(b)):
            self._scale(rows, self._s)
        return rows

    def sides_by_columns(self, b: Elements) -> Scalars:
        with _rarely(self._team, self._is_needed, columns := self._team.spread(b.T)):
            columns *= self._spread(self._s)
            columns *= self._team.uniform(self._r)
        return columns.T

    def solution_by_rows(self, y: Scalars, positions: Scalars) -> Scalars:
        team, code = self._team, self._team.code
        with _rarely(team, self._is_needed, x := y.copy()):
            c, places = team.uniform(self._c)[:, None], objects(range(len(self._c)))
            own = np.array([Thread(code).chosen(c, code.equal(i, places)) for i in positions])
            self._unscale(x, own[:, 0], team.uniform(self._s))
        return x

    def solution_by_columns(self, y: Scalars) -> Scalars:
        with _rarely(self._team, self._is_needed, x := y.copy()):
            self._unscale(x, self._team.uniform(self._c), self._spread(self._s)[:, 0])
        return x

    def cholesky_factor(self, scaled: Scalars) -> Scalars:
        with _rarely(self._team, self._is_needed, rows := scaled.copy()):
            rows *= self._inverse(self._spread(self._r))
        return rows

    def _scale(self, rows: Scalars, columns: Elements) -> None:
        """R comes last, so what underflows is negligible in both its row and its column."""
        rows *= self._team.uniform(columns)
        rows *= self._spread(self._r)

    def _unscale(self, y: Scalars, c: Scalars, s: Scalars) -> None:
        """By one factor, since the product with either alone may be out of range."""
        for i, k in np.ndindex(y.shape):
            y[i, k] *= c[i] * self._inverse(s[k])

    def _column_factors(self, matrix: Elements) -> Elements:
        """They scale up the columns that would be tiny once the rows are scaled."""
        team = self._team

        def exponents() -> Scalars:
            pairs = zip(team.spread(matrix.T).T, team.uniform(self._r), strict=True)
            return self._lift(sum(abs(x * factor) for x, factor in pairs))

        return self._factors(matrix.shape[1], exponents)

    def _factors(self, count: int, exponents: Callable[[], Scalars]) -> Elements:
        """A diagonal, which a team of lanes keeps in shared memory."""
        team = self._team
        factors = np.full(len(team.indices(count)), team.code.one)
        with _rarely(team, self._is_needed, factors):
            factors[:] = self._bits.two_to(exponents())
        team.set_aside(diagonal := team.held(factors[:, None], count)[:, 0])
        return diagonal

    def _spread(self, diagonal: Elements) -> Scalars:
        return self._team.spread(diagonal[:, None])

    def _lift(self, sizes: Scalars) -> Scalars:
        """The exponents that take them up to the least safe size."""
        code = self._team.code
        return code.larger(safe_exponents(code.dtype)[0] - self._bits.log2(sizes), 0)

    def _inverse(self, factors: Scalars) -> Scalars:
        """Without a division, whose own branches would lengthen the code."""
        one, bits = self._team.code.one, self._bits
        return one if factors is one else bits.two_to(0 - bits.log2(factors))


def triangle_scales(team: Team, a: Elements, b: Elements, is_lower: bool) -> Scalars:
    """For each slot: a factor for its equation, which is 1 unless its pivot or a side is tiny.

    Once a pivot is near 1, the terms of its sum underflow no sooner than its unknown does.
    """
    code, bits, positions = team.code, Exponents(team.code), team.indices(len(a))
    team.publish(a)
    diagonal, scales = spread_diagonal(team, a), np.full(len(positions), code.one)
    is_tiny = _is_tiny(code, diagonal) | _has_tiny(code, team.spread(b))
    with _rarely(team, reduce(operator.or_, is_tiny), scales):
        # The other elements count only as far as they could overflow.
        sizes, weight = abs(diagonal), 2.0 ** (1 - bits.bias)
        for k, column in enumerate(team.spread(a).T):
            is_read = code.less(k, positions) if is_lower else code.less(positions, k)
            sizes = code.fma(code.select(is_read, abs(column), 0.0), weight, sizes)
        scales[:] = code.select(is_tiny, code.larger(bits.under_one(sizes), 1.0), 1.0)
    return scales


def with_rows_scaled(team: Team, matrix: Elements, scales: Scalars) -> Elements:
    rows = team.spread(matrix) * scales[:, None]
    team.barrier()  # So that the copy may take the matrix's place in shared memory.
    team.set_aside(scaled := team.held(rows, len(matrix)))
    return scaled


def spread_diagonal(team: Team, a: Elements) -> Scalars:
    return team.spread(np.diagonal(a)[:, None])[:, 0]


def _is_tiny(code: Code, x: Scalars) -> Scalars:
    return code.less(abs(x), 2.0 ** safe_exponents(code.dtype)[0])


def _has_tiny(code: Code, rows: Scalars) -> Scalars:
    """Other than zeros."""
    each = (_is_tiny(code, x) & code.binary("!=", x, 0) for x in rows.T)
    return reduce(operator.or_, each, objects([False] * len(rows)))


@contextmanager
def _rarely(team: Team, condition: Any, *arrays: Scalars) -> Iterator[None]:
    """A branch that changes those arrays in place. It may run even if the condition fails.

    The teams of a warp may diverge here, so the body must have no barrier or shuffle.
    """
    code = team.code
    before, variables = [x.copy() for x in arrays], [*map(code.variable, arrays)]
    with code.skipped_unless(condition, is_rare=True):
        yield
        changes = [x != old for x, old in zip(arrays, before, strict=True)]
        for x, own, is_changed in zip(arrays, variables, changes, strict=True):
            code.assign(own[is_changed], x[is_changed])
    for x, own, is_changed in zip(arrays, variables, changes, strict=True):
        x[is_changed] = code.read(own[is_changed])
