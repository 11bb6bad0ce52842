"""The conformance cases. Each size, type and layout costs a compile, so each batch mixes kinds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from glasshost.ops.linalg.cases import checks, matrices, ranges
from glasshost.ops.linalg.cases.checks import LONG_BATCH, check_values, with_info
from glasshost.ops.linalg.op import Cholesky, Eigh, Inv, Qr, Slogdet, Solve, Svd
from glasshost.ops.linalg.problem import LARGEST_JACOBI_SIDE, LARGEST_SIDE
from glasshost.verify.layouts import LAYOUTS
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Case, Trial

F32, F64 = "float32", "float64"
_SMALL_SIDE = 3
# Between them they reach each team, the loops of a long sweep, and both algorithms of the CPU.
_RANGE_SIDES = (_SMALL_SIDE, F32), (12, F64), (33, F32)


def _hard(trial: Trial, op: Any, shape: tuple[int, int], dtype: str, **settings: Any) -> Any:
    """The op on every kind of matrix that concerns it. A solve's shape is that of b."""
    side, assumption = shape[0], settings.get("assume_a", "pos" if op is Cholesky else "gen")
    if op is Eigh:
        a = matrices.symmetric(trial, side, dtype)
    elif assumption == "gen":
        a = matrices.general(trial, side, side if op is Solve else shape[1], dtype)
    else:
        a = (matrices.definite if assumption == "pos" else matrices.triangular)(trial, side, dtype)
    if settings.get("upper") or assumption == "upper":
        a = a.swapaxes(1, 2).copy()
    if op is Solve:
        return Solve(a, matrices.right_sides(trial, (len(a), *shape), dtype), **settings)
    return op(a, **settings)


def _kinds(
    op: Any, shape: tuple[int, int], dtype: str, *layouts: str, info: bool = False, **settings: Any
) -> Case:
    """An emulator takes seconds to build each kernel, so it gets only those marked `_emulated`."""

    def check(trial: Trial) -> None:
        made = _hard(trial, op, shape, dtype, **settings)
        made = with_info(made) if info else made
        if layouts:
            checks.check_laid_out(trial, made, *layouts)
        else:
            trial.check(made)

    words = [x if y is True else y for x, y in settings.items()] + ["info"] * info
    title = ", ".join([f"{shape[0]}x{shape[1]}", *words, *layouts])
    return _case(op, title, check, dtype, huge=True)


def _emulated(case: Case) -> Case:
    return case._replace(huge=False)


def _case(
    op: Any, title: str, check: Callable[[Trial], object], dtype: str = F32, huge: bool = False
) -> Case:
    return Case(f"{op.name}: {title}, {dtype}", check, huge)


def _range(op: Any, check: Callable[..., None], size: Any, dtype: str, *words: str) -> Case:
    """An emulator gets only the smallest, whose kernels other cases mostly have built."""
    sides = "x".join(map(str, np.resize(size, 2)))
    title = ", ".join(["the ends of the range", sides, *words])
    return _case(op, title, partial(check, size, dtype), dtype, np.max(size) > _SMALL_SIDE)


def _on(op: Any, a: Values) -> Any:
    return op(a, a[..., :1] + 1) if op is Solve else op(a)


def _same_bits(op: Any, side: int, count: int, trial: Trial) -> None:
    a = _hard(trial, op, (side, side), F32).a
    checks.check_same_bits(trial, partial(_on, op), a, count)


def _edges(op: Any, trial: Trial) -> None:
    a = matrices.dominant(trial, (5, _SMALL_SIDE, _SMALL_SIDE), F32)
    failing = a.copy()
    failing[3, 0, 0] = np.nan
    checks.check_raises_if_checked(trial, _on(op, a), _on(op, failing))
    shapes = [(0, 3, 3), (2, 0, 0)] + [(2, 3, 0), (2, 0, 3)] * (not op.is_square)
    for empty in (_on(op, np.zeros(shape, F32)) for shape in shapes):
        trial.check(with_info(empty) if "info" in op.kinds else empty)
    side = 1 + (LARGEST_JACOBI_SIDE if op in (Eigh, Svd) else LARGEST_SIDE)
    checks.check_past_limit(trial, _on(op, matrices.dominant(trial, (2, side, side), F32)))


def _common_cases(op: Any) -> Iterator[Case]:
    """The first two share their kernel."""
    yield _case(op, "bits in any batch, at any place", partial(_same_bits, op, _SMALL_SIDE, 263))
    yield _case(op, "checked, empty and too large", partial(_edges, op))
    for side in (_SMALL_SIDE, 12):
        check = partial(_same_bits, op, side, LONG_BATCH)
        yield _case(op, f"bits in a batch of {LONG_BATCH}, side {side}", check, huge=True)
    for layout in LAYOUTS:
        yield _kinds(op, (6, 6), F32, layout)


def _identities(trial: Trial) -> None:
    a = matrices.lower_only(np.multiply.outer([1, -1, 1], np.eye(3))).astype(F32)
    factors = trial.check(with_info(Cholesky(a)))
    check_values(factors, np.multiply.outer([1, np.nan, 1], np.eye(3)))


def _largest_pivot(trial: Trial) -> None:
    roots = np.array([1.8e19, 1, 1e-18])
    factors = trial.check(with_info(Cholesky(np.array([np.diag(roots**2)] * 3, F32))))
    check_values(factors / roots, np.eye(3), 1e-6)


def cholesky_cases() -> Iterator[Case]:
    yield _case(Cholesky, "a pivot of 3e38", _largest_pivot)
    for side, dtype in _RANGE_SIDES:
        yield _range(Cholesky, ranges.check_cholesky, side, dtype)
    yield _case(Cholesky, "I, -I, I", _identities)
    yield _kinds(Cholesky, (1, 1), F64, info=True)
    yield _emulated(
        _kinds(Cholesky, (7, 7), F32, "transposed", "misaligned", info=True, upper=True)
    )
    yield _kinds(Cholesky, (12, 12), F64, "batch innermost", info=True)
    yield _kinds(Cholesky, (17, 17), F32, "every other", "padded", upper=True)
    yield _kinds(Cholesky, (32, 32), F32, info=True)
    yield _emulated(_kinds(Cholesky, (33, 33), F32, info=True))
    yield _kinds(Cholesky, (64, 64), F32, info=True)
    yield _kinds(Cholesky, (64, 64), F64, upper=True)
    yield from _common_cases(Cholesky)


def _pivoting(trial: Trial) -> None:
    a, b = np.array([[[0, 1], [1, 0]], [[1e-10, 1], [1, 1]]], F32), np.array([[2, 3], [1, 2]], F32)
    check_values(trial.check(Solve(a, b[..., None]))[..., 0], [[3, 2], [1, 1]], 1e-6)


def _unequal_columns(trial: Trial) -> None:
    a = np.array([[[1e-20, 1e20], [0, 1]], [[1e25, 1e-25], [0, 1e-25]]], F32)
    x = trial.check(Solve(a, np.array([[2, 1e-20], [0, 1]], F32)[..., None]))
    check_values(x[..., 0] / [[1e20, 1e-20], [-1e-25, 1e25]], 1, 1e-6)


def _vector(trial: Trial) -> None:
    trial.check(with_info(Solve(matrices.general(trial, 7, 7, F64), trial.normal((7,), F64))))


def _broadcast(trial: Trial) -> None:
    a = matrices.general(trial, 4, 4, F32)[:13, None]
    trial.check(with_info(Solve(a, trial.normal((3, 1, 5, 4, 2), F32))))


def _shared_in_place(trial: Trial) -> None:
    b = matrices.right_sides(trial, (37, 12, 3), F32)
    trial.check(Solve(matrices.dominant(trial, (12, 12), F32), b, assume_a="pos", out=b))


def _wide_in_place(trial: Trial) -> None:
    op = with_info(_hard(trial, Solve, (3, 35), F32))
    trial.check(op.replacing({"out": op.b}))


def _no_right_sides(trial: Trial) -> None:
    a = matrices.general(trial, _SMALL_SIDE, _SMALL_SIDE, F32)
    trial.check(with_info(Solve(a, a[..., :0].copy())))


def solve_cases() -> Iterator[Case]:
    yield _case(Solve, "a zero and a tiny first pivot", _pivoting)
    yield _case(Solve, "columns of very unequal sizes", _unequal_columns)
    for assumption in ("gen", "pos", "lower", "upper"):
        check = partial(ranges.check_solve, assumption)
        for (side, dtype), count in zip(_RANGE_SIDES, (1, 7, 1), strict=True):
            yield _range(Solve, check, (side, count), dtype, assumption)
    yield _case(Solve, "one vector for the whole batch", _vector, F64, huge=True)
    yield _case(Solve, "batches that broadcast", _broadcast)
    yield _case(Solve, "one matrix for the whole batch, pos, in place", _shared_in_place)
    yield _case(Solve, "35 right sides, in place", _wide_in_place)
    yield _case(Solve, "no right sides", _no_right_sides)
    yield _emulated(
        _kinds(Solve, (7, 2), F32, "reversed axes", "oddly padded", info=True, assume_a="lower")
    )
    yield _emulated(_kinds(Solve, (12, 5), F64, "transposed", info=True, assume_a="upper"))
    yield _kinds(Solve, (17, 1), F32, info=True, assume_a="pos")
    yield _kinds(Solve, (32, 3), F32, info=True)
    yield _kinds(Solve, (33, 2), F32, info=True)
    yield _kinds(Solve, (64, 64), F32, info=True)
    for assumption in ("gen", "pos", "lower", "upper"):
        yield _kinds(Solve, (64, 2), F64, info=True, assume_a=assumption)
    yield from _common_cases(Solve)


def inv_cases() -> Iterator[Case]:
    for side, dtype in _RANGE_SIDES:
        yield _range(Inv, ranges.check_inv, side, dtype)
    yield _kinds(Inv, (1, 1), F32, info=True)
    yield _emulated(_kinds(Inv, (2, 2), F64, "misaligned"))
    yield _kinds(Inv, (7, 7), F32, "batch innermost", info=True)
    yield _emulated(_kinds(Inv, (12, 12), F32, "padded", "transposed"))
    yield _kinds(Inv, (17, 17), F64, info=True)
    yield _kinds(Inv, (33, 33), F32, info=True)
    yield _kinds(Inv, (64, 64), F32, info=True)
    yield from _common_cases(Inv)


def _tiny_determinant(trial: Trial) -> None:
    a = 1e-3 * np.eye(32, dtype=F32)
    sign, logarithm = trial.check(Slogdet(np.stack([a, a[[1, 0, *range(2, 32)]]])))
    check_values(sign, [1, -1])
    check_values(logarithm, -221.048, 1e-3)
    trial.check(_hard(trial, Slogdet, (32, 32), F32))


def _subnormal_pivots(trial: Trial) -> None:
    """Those after the first are rounding errors, so only NaN would be wrong."""
    x, y = (trial.normal((100, *shape), F32) for shape in ((3, 1), (1, 3)))
    _, logarithm = trial.check(Slogdet(x * y * np.float32(1e-30)))
    check_values(np.maximum(logarithm, -200), -200)


def slogdet_cases() -> Iterator[Case]:
    for side, dtype in _RANGE_SIDES:
        yield _range(Slogdet, ranges.check_slogdet, side, dtype)
    yield _case(Slogdet, "subnormal pivots", _subnormal_pivots)
    yield _case(Slogdet, "a determinant that underflows, and others of side 32", _tiny_determinant)
    yield _kinds(Slogdet, (1, 1), F32)
    yield _kinds(Slogdet, (2, 2), F64, "reversed axes")
    yield _kinds(Slogdet, (7, 7), F32, "oddly padded", "every other")
    yield _kinds(Slogdet, (17, 17), F64, "transposed")
    yield _kinds(Slogdet, (33, 33), F32)
    yield _kinds(Slogdet, (64, 64), F64)
    yield from _common_cases(Slogdet)


def _repeated_values(op: Any, trial: Trial) -> None:
    """Rotations within a cluster are large to the end, so they can disturb pairs that were done."""
    half = trial.normal((500, 8, 4), F64)
    q = np.linalg.qr(half)[0]
    trial.check(op(np.concatenate([x @ x.swapaxes(1, 2) for x in (q, half)])))
    trial.check(op(np.array([[[1, 1e-4, 1e-7], [1e-4, 2, 4e-7], [1e-7, 4e-7, 1]]] * 2, F32)))


def _largest_eigenvalues(trial: Trial) -> None:
    w, _ = trial.check(Eigh(np.array([[[0, 3e38, 0], [3e38, 0, 0], [0, 0, 0]]] * 2, F32)))
    check_values(w / 3e38, [-1, 0, 1], 1e-6)


def eigh_cases() -> Iterator[Case]:
    yield _case(Eigh, "repeated eigenvalues", partial(_repeated_values, Eigh), F64)
    yield _case(Eigh, "eigenvalues of 3e38", _largest_eigenvalues)
    yield _kinds(Eigh, (1, 1), F32)
    yield _emulated(_kinds(Eigh, (2, 2), F32, "batch innermost"))
    yield _kinds(Eigh, (7, 7), F64, "transposed", "every other")
    yield _kinds(Eigh, (12, 12), F32, "misaligned", "reversed axes")
    yield _emulated(_kinds(Eigh, (17, 17), F64))
    yield _kinds(Eigh, (32, 32), F32)
    yield _kinds(Eigh, (32, 32), F64)
    yield from _common_cases(Eigh)


def _small_singular_values(trial: Trial) -> None:
    values = np.array([1, 1e-3, 1e-6])
    a = np.array([matrices.with_spectrum(trial, 3, 3, values) for _ in range(37)], F32)
    check_values(trial.check(Svd(a))[1], values, 1e-6)


def svd_cases() -> Iterator[Case]:
    yield _case(Svd, "repeated singular values", partial(_repeated_values, Svd), F64, huge=True)
    yield _case(Svd, "singular values of 1, 1e-3 and 1e-6", _small_singular_values)
    yield _kinds(Svd, (1, 1), F64)
    yield _emulated(_kinds(Svd, (2, 7), F32, "padded", "batch innermost"))
    yield _kinds(Svd, (7, 3), F64, "transposed", "oddly padded")
    yield _kinds(Svd, (12, 17), F32)
    yield _emulated(_kinds(Svd, (17, 12), F64, "every other"))
    yield _kinds(Svd, (32, 32), F32)
    yield _kinds(Svd, (32, 32), F64)
    yield from _common_cases(Svd)


def qr_cases() -> Iterator[Case]:
    yield _kinds(Qr, (1, 2), F32)
    yield _emulated(_kinds(Qr, (7, 2), F64, "reversed axes", "transposed"))
    yield _kinds(Qr, (3, 7), F32, "batch innermost", "misaligned")
    yield _kinds(Qr, (12, 17), F64, "oddly padded")
    yield _kinds(Qr, (32, 32), F32)
    yield _emulated(_kinds(Qr, (33, 7), F32))
    yield _kinds(Qr, (64, 64), F32)
    yield _kinds(Qr, (40, 64), F64)
    yield from _common_cases(Qr)
