"""The textbook factorisations of one matrix, with vectors along its rows.

Sides are run-time numbers, so each is compiled once for a type. All work in place, on rows that are
padded with zeros to whole vectors. Arrays other than the operands start as zeros. None handles a
failure: it leaves a pivot or a value that shows it.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from glasshost.cpu.notation import Array, Chunk, Number, Variable, Writer

# For each eigenvalue or singular value. About two are usual.
_MOST_SWEEPS = 10
# An elimination keeps so many pivots' rows in registers, to load and store the others less often.
BLOCK = 4


def lu(w: Writer, a: Array, b: Array, signs: Array) -> None:
    """With partial pivoting. It solves for `b`, and puts -1 in `signs` for each swap of rows."""
    n, sizes = a.rows, w.zeros()
    for i in w.span(0, n):
        for j in w.chunks(0, n):
            sizes.set(abs(a[i][j]).at_least(sizes))
    # A multiplier may underflow, and what it then loses must be negligible beside every pivot.
    least = sizes.sum() * (w.least_normal / w.roundoff)
    for first in w.span(0, n, BLOCK):
        for k in w.span(first, (first + BLOCK).at_most(n)):
            best = _largest(w, a.T[k], k, n)
            signs[0][k] = w.constant(-1.0).where(best > k, 1.0)
            for x, left in (a, k), (b, 0):
                for j in w.chunks(left, x.columns):
                    x[k][j], x[best][j] = x[best][j], x[k][j]
            a[k][k] = pivot = a[k][k].where(abs(a[k][k]) > least, math.nan)
            for i in w.span(k + 1, n):
                a[i][k] /= pivot
            _eliminate_in_panel(w, a, a[k], k)
        for x, left in (a, first + w.lanes), (b, 0):
            for j in w.chunks(left, x.columns):
                _eliminate(w, a, x, j, first, is_unit=True)
    upper(w, a, b)


def cholesky(w: Writer, a: Array, b: Array, columns: Array) -> None:
    """From the lower triangle. It solves for `b` too. A block's `columns` are copied to rows."""
    n = a.rows
    for first in w.span(0, n, BLOCK):
        for k in w.span(first, (first + BLOCK).at_most(n)):
            column, reciprocal = columns[k - first], w.constant(1.0) / a[k][k].sqrt()
            for i in w.span(k, n):
                a[i][k] = column[i] = a[i][k] * reciprocal
            _eliminate_in_panel(w, a, column, k)
            for j in w.chunks(k + 1, n):
                a[k][j] = a[k][j].where(~j.from_column(k + 1), 0.0)
        for j in w.chunks(first + w.lanes, n):
            rows = [columns[k][j] for k in range(BLOCK)]
            for i in w.span(j, n):
                a[i][j] = _remainder(a[i][j], a[i], first, rows)
    lower(w, a, b)
    upper(w, a.T, b)


def lower(w: Writer, a: Array, b: Array) -> None:
    for first in w.span(0, a.rows, BLOCK):
        for j in w.chunks(0, b.columns):
            _eliminate(w, a, b, j, first)


def upper(w: Writer, a: Array, b: Array) -> None:
    lower(w, a.upside_down.T.upside_down.T, b.upside_down)


def substitute(w: Writer, a: Array, b: Array, *, is_lower: bool, is_transposed: bool) -> None:
    """For one right side, which is a row. `a` or its transpose needs no padding, nor alignment.

    A pivot or a side that is near underflow, or an infinite pivot, leaves a NaN in the solution.
    """
    n, x, zero, least = a.rows, b[0], w.constant(0), w.least_normal / w.roundoff
    for chunk in w.chunks(0, n):
        size = abs(x[chunk])
        x[chunk] = x[chunk].where(~((size > 0.0) & (size < least)), math.nan)
    for k in w.span(0, n) if is_lower else w.backwards(n):
        first, end = (zero, k) if is_lower != is_transposed else (k + 1, n)
        terms, rest = w.zeros(), Variable(x[k])
        for j in () if is_transposed else w.exactly(first, end):
            total = terms if isinstance(j, Chunk) else rest
            total.set(total - a[k][j] * x[j])
        pivot = a[k][k].where((abs(a[k][k]) > least) & (abs(a[k][k]) < math.inf), math.nan)
        x[k] = solved = (rest + terms.sum()) / pivot
        for j in w.exactly(first, end) if is_transposed else ():
            x[j] -= a[k][j] * solved


def qr(w: Writer, at: Array, qt: Array, reflectors: Array) -> None:
    """On transposes, so that a tall matrix fills its vectors. `at` becomes that of R."""
    for k in w.span(0, qt.rows):
        at[k][k] = _reflector(w, reflectors[k], at[k], k, at.columns)
        for j in w.chunks(k + 1, qt.rows):
            at[k][j] = at[k][j].where(~j.from_column(k + 1), 0.0)
        _reflect_rows(w, at, reflectors[k], k + 1, k)
    _accumulate(w, qt, reflectors)


def eigh(w: Writer, a: Array, bands: Array, vt: Array, reflectors: Array) -> None:
    """From the lower triangle. The first band gets the eigenvalues, in no order."""
    n, d, e = a.rows, bands[0], bands[1]
    for i in w.span(0, n):
        for j in w.span(0, i):
            a[j][i] = a[i][j]
    for k in w.span(0, n):
        d[k] = a[k][k]
        with w.when(k + 1 < n):
            e[k + 1] = _reflector(w, reflectors[k], a[k], k + 1, n)
            _reflect_columns(w, a, reflectors[k], k + 1, k + 1)
            _reflect_rows(w, a, reflectors[k], k + 1, k + 1)
    _accumulate(w, vt, reflectors)
    _diagonalise(w, d, e, n, partial(_tridiagonal_sweep, w, d, e, vt))


def svd(
    w: Writer, at: Array, bands: Array, ut: Array, vt: Array, left: Array, right: Array
) -> None:
    """On a tall matrix's transpose. The first band gets the singular values, signed, unsorted."""
    n, d, e = at.rows, bands[0], bands[1]
    for k in w.span(0, n):
        d[k] = _reflector(w, left[k], at[k], k, at.columns)
        _reflect_rows(w, at, left[k], k + 1, k)
        with w.when(k + 1 < n):
            e[k + 1] = _reflector(w, right[k], at.T[k], k + 1, n)
            _reflect_columns(w, at, right[k], k + 1, k + 1)
    _accumulate(w, ut, left)
    _accumulate(w, vt, right)
    _diagonalise(w, d, e, n, partial(_bidiagonal_sweep, w, d, e, ut, vt))


def _largest(w: Writer, x: Array, first: Number, end: Number) -> Number:
    """The place of the first of the largest magnitudes."""
    best, largest = Variable(first), Variable(abs(x[first]))
    for i in w.span(first + 1, end):
        best.set(i.where(abs(x[i]) > largest, best))
        largest.set(abs(x[i]).at_least(largest))
    return best


def _eliminate_in_panel(w: Writer, a: Array, row: Array, k: Number) -> None:
    """Takes multiples of the pivot's `row` from the later rows, only in the chunk with column k."""
    j = w.chunk_with(k)
    later = row[j].where(j.from_column(k + 1), 0.0)
    for i in w.span(k + 1, a.rows):
        a[i][j] -= a[i][k] * later


def _eliminate(
    w: Writer, a: Array, x: Array, j: Chunk, first: Number, *, is_unit: bool = False
) -> None:
    """A block's step of forward substitution, for one chunk of the columns of `x`."""
    solved: list[Number] = []
    with ExitStack() as in_range:
        for i in (first + k for k in range(BLOCK)):
            in_range.enter_context(w.when(i < a.rows))
            y = _remainder(x[i][j], a[i], first, solved)
            x[i][j] = y = y if is_unit else y / a[i][i]
            solved.append(y)
        for i in w.span(first + BLOCK, a.rows):
            x[i][j] = _remainder(x[i][j], a[i], first, solved)


def _remainder(x: Number, factors: Array, first: Number, rows: list[Number]) -> Number:
    for k, row in enumerate(rows):
        x -= factors[first + k] * row
    return x


def _reflector(w: Writer, v: Array, x: Array, first: Number, end: Number) -> Number:
    """Writes the `v` for which `I - v v.T` leaves of `x[first:end]` only the head that it returns.

    As in LAPACK, the head changes its sign, unless the rest is zero already.
    """
    head, magnitudes, squares = Variable(x[first]), w.zeros(), w.zeros()
    for i in w.span(first + 1, end):
        v[i] = x[i]
    for j in w.chunks(first, end):
        magnitudes.set(magnitudes + abs(v[j]))
    with w.when(~((rest := magnitudes.sum()) <= 0.0)):  # A NaN must get to the head.
        # The scale keeps the squares in range.
        v[first], scale = head, rest + abs(head)
        for j in w.chunks(first, end):
            v[j] /= scale
            squares.set(squares + v[j] * v[j])
        norm = squares.sum().sqrt().with_sign_of(head)
        v[first] += norm
        length = (norm * v[first]).sqrt()
        for j in w.chunks(first, end):
            v[j] /= length
        head.set(norm * scale * -1.0)
    return head


def _reflect_columns(w: Writer, a: Array, v: Array, top: Number, left: Number) -> None:
    for j in w.chunks(left, a.columns):
        dots = w.zeros()
        for i in w.span(top, a.rows):
            dots.set(dots + v[i] * a[i][j])
        for i in w.span(top, a.rows):
            a[i][j] -= v[i] * dots


def _reflect_rows(w: Writer, a: Array, v: Array, top: Number, left: Number) -> None:
    for i in w.span(top, a.rows):
        terms = w.zeros()
        for j in w.chunks(left, a.columns):
            terms.set(terms + v[j] * a[i][j])
        dot = terms.sum()
        for j in w.chunks(left, a.columns):
            a[i][j] -= dot * v[j]


def _accumulate(w: Writer, qt: Array, reflectors: Array) -> None:
    """The first columns of the reflections' product, as rows."""
    for k in w.backwards(qt.rows):
        qt[k][k] = w.constant(1.0)
        _reflect_rows(w, qt, reflectors[k], k, k)


def _diagonalise(
    w: Writer, d: Array, e: Array, n: Number, sweep: Callable[[Number, Number], None]
) -> None:
    """`e[k]` lies between `d[k - 1]` and `d[k]`. If either has a NaN, `d` is left with one."""
    norm, sweeps = Variable(w.constant(0.0)), Variable(n * _MOST_SWEEPS)
    first, last = Variable(n - 1), Variable(n - 1)
    for k in w.span(0, n):
        norm.set(norm.at_least(abs(d[k]) + abs(e[k])))
    for k in w.span(0, n):
        d[k], e[k] = d[k] / norm, e[k] / norm
    for _ in w.repeat(lambda: (last > 0) & (sweeps > 0) & (abs(d[last]) < math.inf)):
        first.set(last)
        for _ in w.repeat(lambda: (first > 0) & ~(abs(e[first]) < w.roundoff)):
            first.set(first - 1)
        with w.when(first < last):
            sweep(first, last)
            sweeps.set(sweeps - 1)
        e[first] = w.constant(0.0)
        last.set(last.where(first < last, last - 1))
    for k in w.span(0, n):
        d[k] = (d[k] * norm).where(last < 1, math.nan)


def _tridiagonal_sweep(
    w: Writer, d: Array, e: Array, vt: Array, first: Number, last: Number
) -> None:
    """A step of the implicit symmetric QR algorithm."""
    f, g = Variable(d[first] - _shift(d[last - 1], e[last], d[last])), Variable(e[first + 1])
    for k in w.span(first, last):
        c, s, e[k] = _rotation(w, f, g, vt, k)
        t = (d[k + 1] - d[k]) * s + e[k + 1] * c * 2.0
        f.set(c * t - e[k + 1])
        d[k], d[k + 1] = d[k] + s * t, d[k + 1] - s * t
        g.set(s * e[k + 2])
        e[k + 2] *= c
    e[last] = f


def _bidiagonal_sweep(
    w: Writer, d: Array, e: Array, ut: Array, vt: Array, first: Number, last: Number
) -> None:
    """A step of Golub and Kahan's."""
    e[first] = w.constant(0.0)
    # A zero on the diagonal would stop the bulge, and a rounding error in its place does not.
    for k in w.span(first, last + 1):
        d[k] = d[k].where(~(abs(d[k]) < w.roundoff), w.roundoff)
    above, below = (d[k] * d[k] + e[k] * e[k] for k in (last - 1, last))
    shift = _shift(above, d[last - 1] * e[last], below)
    f, g = Variable(d[first] - shift / d[first]), Variable(e[first + 1])
    for k in w.span(first, last):
        c, s, e[k] = _rotation(w, f, g, vt, k)
        between, following = c * e[k + 1] - s * d[k], c * d[k + 1]
        c, s, d[k] = _rotation(w, c * d[k] + s * e[k + 1], s * d[k + 1], ut, k)
        f.set(c * between + s * following)
        d[k + 1] = c * following - s * between
        g.set(s * e[k + 2])
        e[k + 2] *= c
    e[last] = f


def _shift(a: Number, b: Number, c: Number) -> Number:
    """Wilkinson's: the eigenvalue of [[a, b], [b, c]] that is nearer to c."""
    half = (a - c) * 0.5
    shift: Number = c - b * b / (half + (half * half + b * b).sqrt().with_sign_of(half))
    return shift


def _rotation(w: Writer, f: Number, g: Number, x: Array, k: Number) -> tuple[Number, ...]:
    """The cosine and sine that turn (f, g) into (r, 0), and r. It turns rows k and k + 1 of `x`."""
    square = f * f + g * g
    r = square.sqrt().where(square > w.least_normal, math.nan)
    c, s = f / r, g / r
    for j in w.chunks(0, x.columns):
        x[k][j], x[k + 1][j] = c * x[k][j] + s * x[k + 1][j], c * x[k + 1][j] - s * x[k][j]
    return c, s, r
