"""Forward and back substitution, with a lane for each row of the right sides or for each column.

Both take each sum in the same order, so they give the same bits.
"""

import numpy as np

from glasshost.ops.linalg.kernels.reals import divided, prepared_divisor, quotient
from glasshost.ops.linalg.kernels.teams import Elements, Scalars, Team, is_column_major

# The sweeps over a lane's own column are unrolled. More multiply-adds take too long to compile.
_MOST_UNROLLED = 48 * 48


def suits_columns(team: Team, b: Elements, triangles: int) -> bool:
    """A lane that has a column needs nothing from the others, but reads the whole triangle."""
    rows, columns = b.shape
    is_short = triangles * rows * rows // 2 <= _MOST_UNROLLED
    return team.lanes > 1 and is_short and 4 * columns >= rows + 8


def by_rows(
    team: Team,
    rows: Scalars,
    b: Scalars,
    positions: Scalars,
    is_lower: bool,
    diagonal: Scalars = None,
    scales: Scalars = 1.0,
) -> Scalars:
    """Each slot has one row of the triangle and of `b`. Without `diagonal`, that is all ones.

    The triangle's other elements are multiplied by their rows' `scales` as they are needed.
    """
    code, n, x = team.code, rows.shape[1], b.copy()

    def solved(slots: Scalars) -> Scalars:
        return x[slots] if diagonal is None else quotient(code, x[slots], diagonal[slots, None])

    in_order = (rows if is_lower else rows[:, ::-1]).copy()
    for stage in team.stages(n - 1, x.size):
        for step in team.sweep(in_order[:, : stage.stop], stage, x):
            k = step.k if is_lower else n - 1 - step.k
            is_after = code.less(k, positions) if is_lower else code.less(positions, k)
            factors = code.select(is_after, step.rest[:, 0] * scales, 0.0)
            is_own = code.equal(positions, k)
            slots = np.flatnonzero([each is not False for each in is_own])
            known = team.uniform(team.chosen(solved(slots), is_own[slots]))
            x[...] = code.fma(-factors, known[:, None], x.T).T
    return solved(np.arange(len(x)))


def divisors(team: Team, diagonal: Scalars, n: int) -> Elements:
    """For `by_columns`. The lane that has an element of the diagonal prepares it for all."""
    return team.held(np.column_stack(prepared_divisor(team.code, diagonal)), n)


def by_columns(
    team: Team, triangle: Elements, b: Scalars, is_lower: bool, diagonal: Elements = None
) -> Scalars:
    """`b` has a column for each slot. `diagonal` comes from `divisors`, or else is all ones."""
    code, n, x = team.code, len(triangle), b.copy()
    team.barrier()  # Loads that an earlier sweep shared with this one would all stay in registers.
    order = range(n) if is_lower else range(n)[::-1]
    parts = None if diagonal is None else team.uniform(diagonal)
    factors = team.uniform(triangle)
    places = [(i, k) for i in range(n) for k in range(i + 1)]
    if is_column_major(triangle):
        places.sort(key=lambda place: place[1])
    for i, k in ((order[i], order[k]) for i, k in places):
        if i != k:
            x[i] = code.fma(-factors[i, k], x[k], x[i])
        elif parts is not None:
            x[i] = divided(code, x[i], *parts[i])
    return x
