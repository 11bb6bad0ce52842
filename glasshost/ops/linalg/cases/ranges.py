"""Eliminations at the ends of a type's range, where the oracle excuses what underflow loses.

Each problem is one of small integers, whose rows, columns and right sides are scaled by powers of
two. So even its subnormal operands are exact, and its results are those of the integers, scaled.
"""

from typing import Any, NamedTuple

import numpy as np

from glasshost.ops.linalg.cases.checks import check_same_bits, check_values, with_info
from glasshost.ops.linalg.op import Cholesky, Inv, Slogdet, Solve
from glasshost.ops.linalg.reference.judge import THRESHOLD
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Trial

# The integers have at most so many bits.
_BITS = 10


class _Scaled(NamedTuple):
    """A batch, and the exponents that made it of one matrix of integers."""

    a: Values
    integers: Values
    rows: Values
    columns: Values
    sides: Values


def check_cholesky(side: int, dtype: str, trial: Trial) -> None:
    batch = _scaled(trial, side, dtype, "pos")
    factors = trial.check(with_info(Cholesky(batch.a)))
    _check_scaled(factors, np.linalg.cholesky(batch.integers), batch.rows)


def check_solve(assume_a: str, shape: tuple[int, int], dtype: str, trial: Trial) -> None:
    batch, integers = _scaled(trial, shape[0], dtype, assume_a), _odd(trial, shape)
    b = np.ldexp(integers, batch.rows + batch.sides).astype(dtype)

    def solve(places: Values) -> Solve:
        return Solve(batch.a[places], b[places], assume_a=assume_a)

    x = trial.check(solve(every := np.arange(len(b))))
    expected = np.linalg.solve(batch.integers, integers)
    _check_scaled(x, expected, batch.sides - batch.columns.swapaxes(1, 2))
    if trial.device.place.platform == "cpu":  # There the problems of a vector branch together.
        check_same_bits(trial, solve, every, 3)


def check_inv(side: int, dtype: str, trial: Trial) -> None:
    """The inverse of a subnormal matrix overflows, so these are only as small as it allows."""
    limit, integers = np.finfo(dtype).maxexp - 2, _integers(trial, side, "gen")
    odd = np.arange(side)[:, None] % 2
    rows = np.array(np.broadcast_arrays(0, -limit, -limit * odd, limit - 3 * _BITS))
    x = trial.check(Inv(np.ldexp(integers, rows).astype(dtype)))
    _check_scaled(x, np.linalg.inv(integers), -rows.swapaxes(1, 2))


def check_slogdet(side: int, dtype: str, trial: Trial) -> None:
    batch = _scaled(trial, side, dtype, "gen")
    sign, logarithm = trial.check(Slogdet(batch.a))
    own_sign, own = np.linalg.slogdet(batch.integers)
    terms = np.log(2) * np.hstack([batch.rows[:, :, 0], batch.columns[:, 0]])
    check_values(sign, own_sign)
    tolerance = np.finfo(dtype).eps * (2 * abs(terms).sum(1) + THRESHOLD * side)
    check_values(logarithm, own + terms.sum(1), tolerance)


def _check_scaled(result: Values, expected: Values, exponents: Values) -> None:
    tolerance = THRESHOLD * len(expected) * np.finfo(result.dtype).eps * abs(expected).max()
    check_values(np.ldexp(result.astype(np.float64), -exponents), expected, tolerance)


def _scaled(trial: Trial, side: int, dtype: str, assume_a: str) -> _Scaled:
    info, odd = np.finfo(dtype), np.arange(side) % 2
    # Apple's GPUs may take subnormal operands for zero.
    least = info.minexp - info.nmant * (trial.device.place.platform != "metal") + 2
    most, margin = info.maxexp - 2 * _BITS, info.nmant + 7
    # The exponents of the rows, of the columns, and of the right sides beyond their rows'.
    kinds: list[tuple[Any, Any, int]] = [
        (0, 0, 0),
        (least, 0, 0),
        (least * odd, 0, 0),
        (np.where(odd, least, most), 0, 0),
        (np.where(odd, most, least // 2), 0, 0),
        (0, least * odd, least // 2),
        (least // 2 * odd, least // 2 * odd, 0),
        (least * odd, most * odd, 0),
        (-margin, 0, least + margin),
        (most + _BITS, 0, 0),
    ]
    rows, columns = (np.array([x[i] + 0 * odd for x in kinds]) for i in range(2))
    if assume_a == "pos":
        rows = columns = (rows + columns) // 2
    rows, columns, integers = rows[:, :, None], columns[:, None], _integers(trial, side, assume_a)
    a, sides = np.ldexp(integers, rows + columns), np.array([[[x[2]]] for x in kinds])
    return _Scaled(a.astype(dtype), integers, rows, columns, sides)


def _integers(trial: Trial, side: int, assume_a: str) -> Values:
    """With a dominant diagonal, so that it is well conditioned."""
    a = _odd(trial, (side, side)) + 8 * side * np.eye(side)
    lower = np.tril(a)
    parts = {"pos": lower + np.tril(a, -1).T, "lower": lower, "upper": np.triu(a)}
    return parts.get(assume_a, a)


def _odd(trial: Trial, shape: tuple[int, int]) -> Values:
    return 2.0 * trial.choice(np.arange(-4, 4), shape) + 1
