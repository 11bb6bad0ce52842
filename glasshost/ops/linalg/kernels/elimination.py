"""Cholesky's method and Gaussian elimination, with a row of the matrix in each lane.

Each function takes matrices of elements and returns its primitive's results, `info` last.
"""

import math
from typing import Any

import numpy as np

from glasshost.kit.sizes import VECTOR_BYTES
from glasshost.ops.linalg.kernels.code import Code
from glasshost.ops.linalg.kernels.reals import (
    MAGNITUDE,
    Exponents,
    are_finite,
    as_matrix,
    divided,
    is_positive,
    quotient,
)
from glasshost.ops.linalg.kernels.scaling import (
    Scaling,
    spread_diagonal,
    triangle_scales,
    with_rows_scaled,
)
from glasshost.ops.linalg.kernels.substitution import by_columns, by_rows, divisors, suits_columns
from glasshost.ops.linalg.kernels.teams import Elements, Scalars, Step, Team, objects

# The lowest bits of a candidate pivot's size make way for its position, so one maximum finds both.
_POSITION_BITS = 63


def cholesky(team: Team, a: Elements) -> tuple[Elements, ...]:
    code, n, scaling = team.code, len(a), Scaling(team, a, a[:, :0], is_definite=True)
    lower, pivots = _ldl(team, scaling.rows)
    info = _info(team, n, team.indices(n), is_positive(code, pivots))
    factor = lower * team.gather(code.call("sqrt", pivots), 0, n)
    return team.held(scaling.cholesky_factor(factor), n), info


def solve_pos(team: Team, a: Elements, b: Elements) -> tuple[Elements, ...]:
    code, n, positions = team.code, len(a), team.indices(len(a))
    scaling = Scaling(team, a, b, is_definite=True)
    rows, pivots = _ldl(team, scaling.rows)
    lower, is_good = team.held(rows, n), is_positive(code, pivots)
    if suits_columns(team, b, triangles=2):
        team.publish(np.hstack([lower, diagonal := divisors(team, pivots, n)]))
        x = by_columns(team, lower, scaling.sides_by_columns(b), is_lower=True)
        x = divided(code, x, *team.uniform(diagonal).T[:, :, None])
        x = by_columns(team, lower.T, x, is_lower=False)
        return _from_columns(team, scaling.solution_by_columns(x), b, is_good)
    team.set_aside(lower)
    x = scaling.sides_by_rows(b)
    x = by_rows(team, team.spread(lower), x, positions, is_lower=True)
    x = quotient(code, x, pivots[:, None])
    x = by_rows(team, team.spread(lower.T), x, positions, is_lower=False)
    x = scaling.solution_by_rows(x, positions)
    return team.held(x, n), _info(team, n, positions, is_good, are_finite(code, x))


def solve_triangular(team: Team, a: Elements, b: Elements, is_lower: bool) -> tuple[Elements, ...]:
    code, n, positions = team.code, len(a), team.indices(len(a))
    scales = triangle_scales(team, a, b, is_lower)
    pivots = spread_diagonal(team, a) * scales
    is_good = is_positive(code, abs(pivots))
    if suits_columns(team, b, triangles=1):
        a, diagonal = with_rows_scaled(team, a, scales), divisors(team, pivots, n)
        sides = team.gather(scales, 0, n)[:, None] * team.spread(b.T).T
        x = by_columns(team, a, sides, is_lower, diagonal)
        return _from_columns(team, x, b, is_good)
    sides = team.spread(b) * scales[:, None]
    x = by_rows(team, team.spread(a), sides, positions, is_lower, pivots, scales)
    return team.held(x, n), _info(team, n, positions, is_good, are_finite(code, x))


def solve_gen(team: Team, a: Elements, b: Elements) -> tuple[Elements, ...]:
    code, n, scaling = team.code, len(a), Scaling(team, a, b, is_definite=False)
    if suits_columns(team, b, triangles=2):
        rows, positions = _lu(team, scaling.rows, n)
        factors = team.placed(rows, positions, n)
        sides = team.placed(scaling.sides_by_rows(b), positions, n)
        x = by_columns(team, factors, team.spread(sides.T).T, is_lower=True)
        pivots = spread_diagonal(team, factors)
        x = by_columns(team, factors, x, False, divisors(team, pivots, n))
        is_good = is_positive(code, abs(pivots))
        return _from_columns(team, scaling.solution_by_columns(x), b, is_good)
    rows, positions = _lu(team, np.hstack([scaling.rows, scaling.sides_by_rows(b)]), n)
    pivots = np.full(len(positions), code.one)
    for k in range(n):
        pivots = code.select(code.equal(positions, k), rows[:, k], pivots)
    x = by_rows(team, rows[:, :n], rows[:, n:], positions, is_lower=False, diagonal=pivots)
    x = scaling.solution_by_rows(x, positions)
    info = _info(team, n, positions, is_positive(code, abs(pivots)), are_finite(code, x))
    return team.placed(x, positions, n), info


def slogdet(team: Team, a: Elements) -> tuple[Elements, ...]:
    code = team.code
    fraction, exponent, info = _determinant(team, a)
    sign = code.select(code.less(fraction, 0), -1.0, code.select(code.less(0, fraction), 1.0, 0.0))
    size = code.fma(code.convert("to_real", exponent), math.log(2), code.call("log", abs(fraction)))
    return as_matrix(sign), as_matrix(size), info


def det(team: Team, a: Elements) -> tuple[Elements, ...]:
    bits = Exponents(team.code)
    value, exponent, info = _determinant(team, a)
    # In two steps, since the power itself may be out of range.
    exponent = team.code.clamp(exponent, 2 - 2 * bits.bias, 2 * bits.bias)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        value = value * bits.two_to(part)
    return as_matrix(value), info


def _ldl(team: Team, rows: Scalars) -> tuple[Scalars, Scalars]:
    """The L and the diagonal D of `a = L D L'`, where L has a unit diagonal. It needs no roots."""
    code, n = team.code, rows.shape[1]
    positions, pivots = team.indices(n), np.full(len(rows), code.one)
    for k in range(n):
        # By symmetry, the column is the pivot's row.
        column = team.gather(rows[:, k], k, n)
        pivots = code.select(code.equal(positions, k), column[0], pivots)
        rows[:, k] = _eliminate(code, rows[:, k:], code.at_most(k, positions), column)
    return rows, pivots


def _lu(team: Team, rows: Scalars, n: int) -> tuple[Scalars, Scalars]:
    """The rows of U and their positions; with L below U, unless the rows end in right sides."""
    code, positions = team.code, team.indices(n)
    for stage in team.stages(n, rows.size):
        for step in team.sweep(rows, stage, positions):
            _, pivot_row = _choose_pivot(team, n, step, positions)
            is_below = code.less(step.k, positions)
            multipliers = _eliminate(code, step.rest, is_below, pivot_row)
            if rows.shape[1] == n:
                step.rest[:, 0] = code.select(is_below, multipliers, step.rest[:, 0])
    return rows, positions


def _choose_pivot(team: Team, n: int, step: Step, positions: Scalars) -> tuple[Any, Scalars]:
    """Moves the column's largest to the diagonal. Gives where it was, and the rest of its row."""
    code, k, other = team.code, step.k, step.k
    if k != n - 1:
        sizes = code.call("high_bits", step.rest[:, 0]) & (MAGNITUDE - _POSITION_BITS)
        is_candidate = code.at_most(k, positions) & code.less(team.indices(n), n)
        best = team.maximum(code.select(is_candidate, sizes | (_POSITION_BITS - positions), -1))
        other = _POSITION_BITS - (best & _POSITION_BITS)
        team.exchange(step.rest, positions, k, other)
    # A vector store takes neighbouring registers, so every step groups the columns alike.
    early = step.at % (VECTOR_BYTES // code.dtype.itemsize)
    row = team.chosen(step.rows[:, step.at - early :], code.equal(positions, k))
    return other, team.uniform(row[early:])


def _eliminate(code: Code, rows: Scalars, is_updated: Scalars, pivot_row: Scalars) -> Scalars:
    """Gives the multipliers, which are 0 for the rows that are not updated."""
    multipliers = code.select(is_updated, quotient(code, rows[:, 0], pivot_row[0]), 0.0)
    for j in range(1, rows.shape[1]):
        rows[:, j] = code.fma(-multipliers, pivot_row[j], rows[:, j])
    return multipliers


def _from_columns(team: Team, x: Scalars, b: Elements, is_good: Scalars) -> tuple[Elements, ...]:
    """A solve's results, from the lanes' columns of the solution."""
    code, (n, count) = team.code, b.shape
    is_finite = code.at_most(count, team.indices(count)) | are_finite(code, x.T)
    from_end = code.select(is_good | code.at_most(n, team.indices(n)), 0, n - team.indices(n))
    return team.held(x.T, count).T, _first(team, n, [*from_end, *code.select(is_finite, 0, 1)])


def _determinant(team: Team, a: Elements) -> tuple[Any, Any, Elements]:
    """As a fraction and a power of two, neither of which can overflow."""
    code, n, positions, bits = team.code, len(a), team.indices(len(a)), Exponents(team.code)
    scaling = Scaling(team, a, a[:, :0], is_definite=False)
    rows, so_far = scaling.rows, objects([code.one, 0 - scaling.exponent, True])

    def split(x: Any) -> tuple[Any, Any]:
        down, up = bits.powers(bits.of(x))
        return x * down, (code.call("high_bits", up) >> bits.shift) - bits.bias

    for stage in team.stages(n, rows.size):
        for step in team.sweep(rows, stage, positions, so_far):
            other, pivot_row = _choose_pivot(team, n, step, positions)
            (fraction, exponent, is_valid), pivot = so_far, pivot_row[0]
            (own_fraction, own_exponent), is_zero = split(pivot), code.equal(pivot, 0)
            so_far[0] = code.select(code.equal(other, step.k), fraction, -fraction) * own_fraction
            so_far[1] = exponent + own_exponent
            so_far[2] = is_valid & are_finite(code, as_matrix(pivot))[0]
            # The whole column is then 0. Going on shows whether the rest is finite.
            pivot_row[0] = code.select(is_zero, 1.0, pivot)
            _eliminate(code, step.rest, code.less(step.k, positions), pivot_row)
    fraction, exponent, is_valid = so_far
    fraction, carried = split(fraction)
    return fraction, exponent + carried, as_matrix(code.select(is_valid, 0.0, 1.0))


def _info(
    team: Team, n: int, positions: Scalars, is_good: Scalars, is_finite: Scalars = True
) -> Elements:
    """The first pivot that is not good, from 1; or the last, if only the solution is not finite."""
    code = team.code
    from_end = code.select(is_good, code.select(is_finite, 0, 1), n - positions)
    return _first(team, n, code.select(code.less(team.indices(n), n), from_end, 0))


def _first(team: Team, n: int, from_end: Scalars) -> Elements:
    """Of failures that are counted from the last pivot, which is 1."""
    code, first = team.code, team.maximum(from_end)
    return as_matrix(code.select(code.less(0, first), code.convert("to_real", n + 1 - first), 0.0))
