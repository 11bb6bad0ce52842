"""The conformance cases. Each holds a kernel to the graph, and to the undecorated function."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from glasshost.ops.fuse.cases import functions
from glasshost.ops.fuse.function import FusedFunction, fuse
from glasshost.ops.fuse.reference import compare_result, expected_results
from glasshost.ops.fuse.take import Take
from glasshost.ops.linalg.cases import checks
from glasshost.ops.linalg.cases.matrices import batch_size, dominant, with_spectrum
from glasshost.verify.layouts import LAYOUTS
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial

F32, F64 = "float32", "float64"
Sides = tuple[int, ...]
# A case whose reference leaves more of a result than this unspecified proves too little.
_MOST_UNSPECIFIED = 0.1


def check_function(trial: Trial, function: FusedFunction, *arguments: Any, out: Any = None) -> Any:
    op: Any = function.op(*arguments, out=out)
    returned, batch = trial.check(op), op.batch_of(op.arrays())
    taken = (np.take(x.array, x.index, axis=0) if isinstance(x, Take) else x for x in arguments)
    wide = [
        np.broadcast_to(np.asarray(x, np.float64), (*batch, *y.shape))
        for x, y in zip(taken, op.trace.graph.arguments, strict=True)
    ]
    results, expected = op.split(returned), expected_results(op)
    plain = [np.full(x.shape, 0 if x.dtype == bool else np.nan, F64) for x in results.values()]
    for place in np.ndindex(batch):
        try:
            with np.errstate(all="ignore"):
                own = op.split(function.__wrapped__(*(x[place] for x in wide)))
        except np.linalg.LinAlgError:
            continue
        for whole, x in zip(plain, own.values(), strict=True):
            whole[place] = x
    for (name, result), each, values in zip(results.items(), expected, plain, strict=True):
        if np.sum(each.unspecified) > _MOST_UNSPECIFIED * result.size:
            raise Mismatch(f"the reference leaves too much of {name} unspecified")
        compare_result(result, each._replace(values=values))
    return returned


def _covariances(trial: Trial, count: int, side: int, dtype: str) -> Values:
    a = dominant(trial, (count, side, side), dtype)
    return np.asarray((a + a.swapaxes(1, 2)) / 6)


def _filters(trial: Trial, dtype: str, count: int = batch_size(6)) -> list[Values]:
    p, q, r = (_covariances(trial, count, n, dtype) for n in (6, 6, 3))
    f, h = (dominant(trial, (count, n, 6), dtype) / 3 for n in (6, 3))
    return [trial.normal((count, 6), dtype), p, f, q, h, r, trial.normal((count, 3), dtype)]


def _kalman(trial: Trial, dtype: str) -> None:
    check_function(trial, functions.kalman, *_filters(trial, dtype))


def _kalman_in_place(trial: Trial, dtype: str) -> None:
    x, p, f, q, h, r, z = _filters(trial, dtype)
    check_function(trial, functions.kalman, x, p, f, q, h[0].copy(), r, z, out=(x, p))


def _kalman_laid_out(trial: Trial, dtype: str) -> None:
    checks.check_laid_out(trial, functions.kalman.op(*_filters(trial, dtype, 37)), *LAYOUTS)


def _riccati(trial: Trial, dtype: str) -> None:
    count = batch_size(14)
    p, q, r = (_covariances(trial, count, n, dtype) for n in (14, 14, 7))
    a, b = (trial.normal((count, 14, n), dtype) / 4 for n in (14, 7))
    check_function(trial, functions.riccati, p, a, b, q, r)


def _rodrigues(trial: Trial, dtype: str, count: int = 263) -> None:
    w = trial.normal((batch_size(3), 3), dtype)
    w[1] = 0
    checks.check_values(check_function(trial, functions.rodrigues, w)[1], np.eye(3))
    checks.check_same_bits(trial, functions.rodrigues.op, w, count)
    trial.check(functions.rodrigues.op(w[:0]))


def _elementwise(trial: Trial, dtype: str) -> None:
    x, y = (trial.normal((batch_size(3), 3), dtype) for _ in "xy")
    x[0], x[1], y[2] = y[0], 0, (-2, 1, 3)
    check_function(trial, functions.elementwise, x, y)


def _numbers(trial: Trial, dtype: str) -> None:
    x, v = trial.normal((5, 1, 3), dtype), trial.normal((7, 3), dtype)
    mass = trial.positive((5, 7), dtype)
    for dt, drag in ((0.1, 0.25), (2, 0)):
        check_function(trial, functions.leapfrog, x, v, mass, dt, drag)


def _failed_solve(trial: Trial, dtype: str) -> None:
    healthy = _covariances(trial, batch_size(3), 3, dtype)
    s, residual = healthy.copy(), trial.normal((len(healthy), 3), dtype)
    s[1], s[64, :, 1], s[-1, 2] = 0, 0, 0
    check_function(trial, functions.gate, s, residual)
    sound, failing = (functions.gate.op(x, residual) for x in (healthy, s))
    checks.check_raises_if_checked(trial, sound, failing, "gate")


def _whiten(trial: Trial, dtype: str) -> None:
    s = _covariances(trial, batch_size(12), 12, dtype)
    s[2], s[5, -1, -1] = -s[2], -1
    check_function(trial, functions.whiten, s, dominant(trial, s.shape, dtype)[:, ::-1].copy())


def _decompositions(trial: Trial, dtype: str, shape: tuple[int, int] = (5, 3)) -> None:
    spectrum = np.linspace(3, 1, shape[1])
    a = np.array([with_spectrum(trial, *shape, spectrum) for _ in range(37)], dtype)
    check_function(trial, functions.decompositions, a)


def _blocks(trial: Trial, dtype: str) -> None:
    check_function(trial, functions.blocks, *(trial.normal((7, n, n), dtype) for n in (20, 32)))


def _long_loop(trial: Trial, dtype: str) -> None:
    a, x = trial.positive((37, 4, 4), dtype), trial.positive((37, 4), dtype)
    check_function(trial, functions.power_iteration, a, x)


def _skinning(trial: Trial, dtype: str) -> list[Any]:
    bones, count = trial.normal((11, 3, 4), dtype), batch_size(4)
    joints = trial.choice(np.arange(11, dtype=np.int32), (count, 4))
    vertices, weights = trial.normal((count, 3), dtype), trial.positive((count, 4), dtype)
    return [vertices, weights, *(Take(bones, x) for x in joints.T)]


def _skinned_mesh(trial: Trial, dtype: str) -> None:
    arguments = _skinning(trial, dtype)
    check_function(trial, functions.skin, *arguments, out=arguments[0])


def _bad_indices(trial: Trial, dtype: str) -> None:
    valid: Any = functions.skin.op(*_skinning(trial, dtype))
    places = [1, 64, -1]
    # In its low 32 bits, the last is a valid index.
    for kind, values in (("int32", (11, -1, -(2**31))), ("int64", (-1, 2**31, 2**32 + 1))):
        index = valid.c_index.astype(kind)
        index[places] = values
        op = valid.replacing({"c_index": index, **checks.blank_results(valid)})
        trial.check_bad_index(op, "c_index", valid, places)


def _edges(trial: Trial, dtype: str, side: int, starts: Sides, ends: Sides) -> list[Any]:
    """Some edges start at a pose that is singular. Their weights are gathered too."""
    poses, weights = dominant(trial, (9, side, side), dtype), trial.positive((5,), dtype) / side**2
    poses[4] = 0
    i, j, k = (trial.choice(np.arange(n), x) for n, x in ((9, starts), (9, ends), (5, starts)))
    measured = trial.normal((*np.broadcast_shapes(starts, ends), side, side), dtype)
    return [Take(poses, i), Take(poses, j), measured, Take(weights, k)]


def _pose_graph(trial: Trial, dtype: str) -> None:
    check_function(trial, functions.edge_error, *_edges(trial, dtype, 4, (13, 1), (11,)))


def _pose_graph_laid_out(trial: Trial, dtype: str) -> None:
    op = functions.edge_error.op(*_edges(trial, dtype, 4, (37,), (37,)))
    for first in range(0, len(LAYOUTS), 2):
        checks.check_laid_out(trial, op, *np.roll([*LAYOUTS], -first))


def _large_poses(trial: Trial, dtype: str) -> None:
    check_function(trial, functions.edge_error, *_edges(trial, dtype, 14, (37,), ()))


def _constants(trial: Trial, dtype: str) -> None:
    x = trial.normal((37, 2), dtype)
    for factor in (2.5, 3.5):
        check_function(trial, fuse(_times(factor), ndim=1), x)


def _times(factor: float) -> Callable[[Any], Any]:
    return lambda x: factor * x


def cases() -> Iterator[Case]:
    """Each runs in both types, but an emulator gets only the one that its row names."""
    rows: list[tuple[str, Callable[..., None], str | None]] = [
        ("a Kalman step", _kalman, None),
        ("a Kalman step in place, with one H for all", _kalman_in_place, F32),
        ("a Kalman step on every layout", _kalman_laid_out, None),
        ("a Riccati step, 14 states and 7 controls", _riccati, F32),
        ("Rodrigues' formula at 0, in any batch", _rodrigues, F32),
        ("every elementwise primitive", _elementwise, F32),
        ("numbers, and batches that broadcast", _numbers, F64),
        ("boolean results, and solves that fail", _failed_solve, F32),
        ("cholesky, inv and determinants", _whiten, None),
        ("eigh, svd and qr", _decompositions, F32),
        ("slices and blocks up to 32x32", _blocks, F32),
        ("a long loop", _long_loop, None),
        ("two functions that differ in a constant", _constants, F32),
        ("gathered bones of a skinned mesh", _skinned_mesh, F32),
        ("gathered by bad indices", _bad_indices, F32),
        ("gathered poses, by indices that broadcast", _pose_graph, None),
        ("gathered poses on every layout", _pose_graph_laid_out, None),
        ("gathered matrices of 14x14", _large_poses, None),
    ]
    for title, check, emulated in rows:
        for dtype in (F32, F64):
            yield Case(f"fused: {title}, {dtype}", partial(check, dtype=dtype), dtype != emulated)
    long_batch = partial(_rodrigues, dtype=F32, count=checks.LONG_BATCH)
    yield Case(f"fused: bits in a batch of {checks.LONG_BATCH}, {F32}", long_batch, huge=True)
    larger = partial(_decompositions, dtype=F64, shape=(20, 12))
    yield Case(f"fused: eigh, svd and qr of 20x12, {F64}", larger, huge=True)
