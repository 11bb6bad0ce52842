"""Singular values and eigenvalues by one-sided Jacobi, which rotates pairs of columns until all are
orthogonal. It never forms `a' a`, so it does not square the condition number.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from glasshost.ops.linalg.kernels.code import Code
from glasshost.ops.linalg.kernels.householder import orthogonal_factor, triangulate
from glasshost.ops.linalg.kernels.reals import (
    Exponents,
    any_is_bad,
    are_finite,
    as_matrix,
    divided,
    dot,
    reciprocal,
    unit_rows,
)
from glasshost.ops.linalg.kernels.teams import Elements, Scalars, Team, Workspace, objects

# LAPACK's bound. A problem that needs more fails.
_MOST_SWEEPS = 30
# The shift, as a multiple of a bound on the eigenvalues.
_SHIFT = 1.125


def svd(team: Team, a: Elements) -> tuple[Elements, ...]:
    """For a matrix that is no wider than tall. It gives u, s and v."""
    code, (m, n) = team.code, a.shape
    columns, up = _scaled(team, team.spread(a.T), n)
    spaces = [team.workspace(columns, n), team.workspace(unit_rows(team, n, n), n)]
    has_failed = _orthogonalise(team, spaces, n)

    columns = team.spread(spaces[0].elements())
    sizes = code.call("sqrt", dot(code, columns, columns)) * up
    has_failed = has_failed | any_is_bad(team, are_finite(code, sizes[:, None]), n)
    v = team.spread(spaces[1].elements())
    sizes, columns, v = _zero_if(code, has_failed, sizes, columns, v)
    ranks = _ranks(team, -sizes, n)
    s, ordered = team.placed(sizes[:, None], ranks, n), team.placed(columns, ranks, n)
    signs = _leading_signs(code, v)[:, None]
    v, signs = team.placed(v * signs, ranks, n), team.placed(signs, ranks, n)

    # Dividing each column by its norm would not give an orthonormal u where the rank is low.
    reflectors = triangulate(team, columns := team.spread(ordered), n)
    diagonal = dot(code, columns, unit_rows(team, n, m))[:, None]
    signs = team.spread(signs) * code.select(code.less(diagonal, 0), -1.0, 1.0)
    u = team.held(orthogonal_factor(team, reflectors, m, n) * signs, n)
    return u.T, s.T, v.T, as_matrix(code.select(has_failed, 1.0, 0.0))


def eigh(team: Team, a: Elements) -> tuple[Elements, ...]:
    """A shift makes `a` positive definite and well conditioned. Its left singular vectors are then
    the eigenvectors, so the rotations need not be accumulated.
    """
    code, n = team.code, len(a)
    columns, _ = _scaled(team, team.spread(np.where(np.tri(n, dtype=bool), a, a.T)), n)
    bound = code.call("sqrt", sum(team.gather(dot(code, columns, columns), 0, n)))
    if n > 4:  # The largest sum of a row is often the closer bound, by up to the root of n.
        other = reduce(code.larger, team.gather(sum(abs(columns).T), 0, n))
        bound = code.select(code.less(other, bound), other, bound)
    shift = code.select(code.less(0, bound), bound * _SHIFT, 1.0)
    space = team.workspace(code.fma(unit_rows(team, n, n), shift, columns), n)
    has_failed = _orthogonalise(team, [space], n)

    columns = team.spread(space.elements())
    norms = code.call("sqrt", dot(code, columns, columns))
    # After the shift no norm is far from 1, so the division needs no scaling.
    norms = (norms * _leading_signs(code, columns))[:, None]
    v = divided(code, columns, code.one, norms, reciprocal(code, norms))
    # The Rayleigh quotient keeps the small eigenvalues that subtracting the shift would lose.
    w, lower = np.full(len(v), code.zero), team.uniform(a)
    for i in range(n):
        half = code.fma(v[:, i] * 0.5, lower[i, i], dot(code, v[:, :i], lower[i, :i]))
        w = code.fma(v[:, i], half, w)
    w = w + w
    has_failed = has_failed | any_is_bad(team, are_finite(code, w[:, None]), n)
    w, v = _zero_if(code, has_failed, w, v)
    ranks = _ranks(team, w, n)
    w, v = team.placed(w[:, None], ranks, n), team.placed(v, ranks, n)
    return w.T, v.T, as_matrix(code.select(has_failed, 1.0, 0.0))


def _zero_if(code: Code, has_failed: Any, *values: Scalars) -> list[Scalars]:
    """NaNs have no order to be sorted by, and their bits would follow the neighbours' sweeps."""
    return [code.select(has_failed, 0.0, x) for x in values]


def _scaled(team: Team, columns: Scalars, n: int) -> tuple[Scalars, Any]:
    """With the largest element near 1, so that squares stay in range; and the way back."""
    code, bits = team.code, Exponents(team.code)
    own = code.select(code.less(team.indices(n), n), bits.largest_in_rows(columns), 0)
    down, up = bits.powers(team.maximum(own))
    return columns * down, up


def _orthogonalise(team: Team, spaces: Sequence[Workspace], n: int) -> Any:
    """Rotates the rows of all alike, until those of the first are orthogonal. True if that fails.

    The pairs of a round are disjoint, as in a round-robin tournament, and each goes to one lane.
    """
    if n < 2:
        return False
    code, circle, pairs = team.code, n - 1 | 1, n // 2
    is_unsettled = code.variable(True)
    with code.loop(_MOST_SWEEPS):
        # A problem that is done must keep its bits while its neighbours go on.
        is_active = code.read(is_unsettled) if team.shares_loops else True
        found = code.variable(objects([False, False]))
        for turn in team.rounds(circle):
            for index in team.indices(pairs):
                has_pair, distance = (
                    code.less(index, pairs),
                    code.clamp(index, 0, pairs - 1) + n % 2,
                )
                p = (turn + distance) % circle
                q = code.select(
                    code.equal(distance, 0), circle, (turn + circle - distance) % circle
                )
                _rotate(code, spaces, p, q, is_active & has_pair, found)
        # Small rotations disturb other pairs only in second order, so they need no further sweep.
        overlapped, was_large = (team.any([x]) for x in code.read(found))
        code.assign(is_unsettled, is_active & overlapped & was_large)
        code.emit("break_unless", None, team.any_in_loop(code.read(is_unsettled)))
    return code.read(is_unsettled)


def _rotate(
    code: Code, spaces: Sequence[Workspace], p: Any, q: Any, is_active: Any, found: Scalars
) -> None:
    """Makes rows p and q orthogonal. It sets the variables `found`: the first if they overlapped by
    more than rounding explains, the second if the cosine between them or the rotation was large.
    """
    x, y = spaces[0].read(p), spaces[0].read(q)
    roundoff = float(np.finfo(code.dtype).eps) / 2
    # For the square of a cosine. Rounding alone gives about that much.
    noise = 2 * len(x) * roundoff**2
    # It keeps the rotation's squares normal, and columns so small count for nothing.
    floor = roundoff**2.5
    xx, yy, xy = dot(code, x, x), dot(code, y, y), dot(code, x, y)
    overlap, sizes = xy * xy, code.fma(xx, yy, floor)
    turns = is_active & code.less(sizes * noise, overlap)

    # In the last sweep hardly any pair turns.
    with code.skipped_unless(turns):
        # The cosine and the sine of twice the angle are in proportion to these.
        adjacent = abs(yy - xx) + floor / 4
        c, s = _half_angle(code, adjacent, xy * code.select(code.less(yy, xx), -2.0, 2.0))
        c, s = code.select(turns, c, 1.0), code.select(turns, s, 0.0)
        for space in spaces:
            if space is not spaces[0]:
                x, y = space.read(p), space.read(q)
            pairs = [
                (code.fma(c, a, -(s * b)), code.fma(c, b, s * a)) for a, b in zip(x, y, strict=True)
            ]
            for row, values in zip((p, q), np.array(pairs, object).T, strict=True):
                space.write(row, values, turns)
        is_wide = code.less(math.sqrt(roundoff) / 2, abs(s))
        is_large = is_wide | code.less(sizes * (roundoff / 4), overlap)
        own = objects([code.less(sizes * (4 * noise), overlap), is_large])
        code.assign(found, code.read(found) | own & turns)


def _half_angle(code: Code, adjacent: Any, opposite: Any) -> tuple[Any, Any]:
    """Its cosine and sine."""
    scale = code.call("rsqrt", code.fma(adjacent, adjacent, opposite * opposite))
    c, s = code.fma(adjacent, scale, 1.0), opposite * scale
    # `rsqrt` is approximate. One step of Newton's method makes the rotation orthogonal.
    length = code.fma(c, c, s * s)
    scale = code.call("rsqrt", length)
    scale = code.fma(code.fma(-(length * scale), scale, 1.0), scale * 0.5, scale)
    return c * scale, s * scale


def _ranks(team: Team, keys: Scalars, n: int) -> Scalars:
    """Each key's position in ascending order. Equal ones keep their order."""
    code, positions = team.code, team.indices(n)

    def goes_before(i: int, key: Any) -> Scalars:
        earlier = code.at_most(key, keys) & code.less(i, positions)
        return code.select(earlier | code.less(key, keys) & code.less(positions, i), 1, 0)

    each = (goes_before(i, key) for i, key in enumerate(team.gather(keys, 0, n)))
    return reduce(operator.add, each)


def _leading_signs(code: Code, rows: Scalars) -> Scalars:
    """Those of each row's largest element."""
    largest = reduce(lambda x, y: code.select(code.less(abs(x), abs(y)), y, x), rows.T)
    return code.select(code.less(largest, 0), -1.0, 1.0)
