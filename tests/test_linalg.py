"""The seven linear algebra ops as a caller meets them, on the CPU."""

from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import glasshost as gh
from glasshost.cli import main
from glasshost.ops.linalg import cpu
from glasshost.testing.helpers import check_op
from glasshost.verify.layouts import LAYOUTS

OPS = [gh.Cholesky, gh.Solve, gh.Inv, gh.Slogdet, gh.Eigh, gh.Svd, gh.Qr]
WITH_INFO = OPS[:3]
each_op = pytest.mark.parametrize("op", OPS)


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def definite(*batch, side=4, dtype="float64"):
    a = normal(*batch, side, side)
    return (a @ a.swapaxes(-1, -2) + np.eye(side)).astype(dtype)


def on(op, a, **more):
    return op(a, a[..., :2], **more) if op is gh.Solve else op(a, **more)


def results(op, candidate=None):
    return list(op.split(gh.run(op, candidate=candidate)).values())


def with_signs(columns):
    """Each column's largest element is made positive."""
    return columns * np.sign(np.take_along_axis(columns, abs(columns).argmax(-2)[:, None], -2))


def numpys(op, a):
    if op is gh.Eigh:
        w, v = np.linalg.eigh(a)
        return w, with_signs(v)
    if op is gh.Svd:
        _, s, vh = np.linalg.svd(a)
        v = with_signs(vh.mT)
        return a @ v / s[:, None], s, v.mT
    if op is gh.Solve:
        return [np.linalg.solve(a, a[..., :2])]
    made = getattr(np.linalg, op.name)(a)
    return made if isinstance(made, tuple) else [made]


@each_op
@pytest.mark.parametrize(
    ("candidate", "dtype", "tolerance"),
    [
        ("cpu.numpy", "float32", 1e-5),
        ("cpu.numpy", "float64", 1e-12),
        ("cpu.llvm", "float64", 1e-12),
    ],
)
def test_results_are_numpys(op, candidate, dtype, tolerance):
    """In float32 arithmetic, close eigenvalues leave vectors too loose for this test."""
    a = definite(9, dtype=dtype) + np.triu(normal(9, 4, 4, dtype=dtype), 1)
    for ours, theirs in zip(
        results(on(op, a), candidate), numpys(op, a.astype("float64")), strict=True
    ):
        assert (type(ours), ours.dtype, ours.shape) == (np.ndarray, dtype, theirs.shape)
        assert_allclose(ours, theirs, tolerance, tolerance)


@each_op
def test_tensors_give_tensors(op):
    a = definite(3)
    for ours, expected in zip(results(on(op, torch.tensor(a))), results(on(op, a)), strict=True):
        assert torch.equal(ours, torch.tensor(expected))


@pytest.mark.parametrize("assume_a", ["gen", "pos", "lower", "upper"])
@pytest.mark.parametrize(("side", "columns"), [(1, 9), (5, 1), (9, 2), (7, 11), (70, 3)])
def test_a_solve_reads_only_the_part_that_it_assumes(assume_a, side, columns):
    whole, b = definite(3, side=side), normal(3, side, columns)
    is_read = {"gen": True, "upper": np.tri(side).T}.get(assume_a, np.tri(side))
    meant = whole if assume_a == "pos" else whole * is_read
    x = gh.run(gh.Solve(np.where(is_read, whole, np.nan), b, assume_a=assume_a))
    assert_allclose(meant @ x, b, atol=1e-12)


def test_the_upper_factor_is_made_from_the_upper_triangle():
    a = definite(3)
    factor = gh.run(gh.Cholesky(np.where(np.tri(4).T, a, np.nan), upper=True))
    assert_allclose(factor, np.linalg.cholesky(a).mT)


@pytest.mark.parametrize("op", [gh.Svd, gh.Qr])
@pytest.mark.parametrize("shape", [(5, 2), (2, 5)])
def test_factors_are_reduced(op, shape):
    a = normal(3, *shape)
    first, *middle, last = results(op(a))
    assert (first.shape, last.shape) == ((3, shape[0], 2), (3, 2, shape[1]))
    assert_allclose(first * (middle[0][:, None] if middle else 1) @ last, a)


@pytest.mark.parametrize(
    ("op", "shape"),
    [(gh.Qr, (210, 200)), (gh.Qr, (200, 210)), (gh.Eigh, (100, 100)), (gh.Svd, (100, 100))],
)
def test_large_factors_have_the_same_signs(op, shape):
    a = normal(2, *shape)
    for ours, theirs in zip(results(op(a), "cpu.numpy"), numpys(op, a), strict=True):
        assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("side", [3, 30])
@pytest.mark.parametrize("tiny", [np.s_[:], np.s_[1:], np.s_[:, :-1]])
def test_subnormal_pivots_in_float64(side, tiny):
    """NumPy's own results are wrong for these."""
    whole = np.rint(8 * normal(4, side, side)) + 0.5
    exponents = np.zeros((side, side), int)
    exponents[tiny] = -1040
    a, (sign, logarithm) = np.ldexp(whole, exponents), np.linalg.slogdet(whole)
    found = gh.run(gh.Slogdet(a), candidate="cpu.numpy")
    assert_array_equal(found[0], sign)
    assert_allclose(found[1], logarithm + exponents.trace() * np.log(2))
    x = gh.run(gh.Solve(a, a[..., :1]), candidate="cpu.numpy")
    assert_allclose(x[..., :-1, 0], np.tile(np.eye(side)[0, :-1], (4, 1)), atol=1e-9)


@pytest.mark.parametrize("candidate", ["cpu.numpy", "cpu.llvm"])
@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 120), ("float64", 1000)])
def test_the_determinant_of_a_huge_row_and_a_subnormal_one(candidate, dtype, exponent):
    a = np.ldexp([[3.0, 5], [1, 3]], [[exponent], [-exponent - 28]]).astype(dtype)
    det = gh.fuse(lambda x: np.linalg.det(x), ndim=2)
    assert_allclose(gh.run(det.op(a), candidate=candidate), 2.0**-26, 1e-6)


def test_a_singular_matrix_has_a_determinant_and_does_not_fail():
    with gh.options(checked=True):
        assert gh.run(gh.Slogdet(np.ones((2, 2)))) == (0, -np.inf)


@pytest.mark.parametrize(
    ("a", "b", "x"),
    [
        ((), (4,), (4,)),
        ((4,), (4,), (4, 4)),
        ((4,), (4, 4), (4, 4, 4)),
        ((), (5, 4, 2), (5, 4, 2)),
        ((3, 1), (2, 1, 5, 4, 1), (2, 3, 5, 4, 1)),
    ],
)
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_batches_broadcast_and_only_one_axis_is_a_vector(a, b, x, assume_a):
    a, b = definite(*a), normal(*b)
    solution = gh.run(gh.Solve(a, b, assume_a=assume_a))
    assert solution.shape == x
    assert_allclose(solution, np.linalg.solve(a, b))


@each_op
@pytest.mark.parametrize("layout", LAYOUTS.values())
def test_any_strides_give_the_same_bits(op, layout):
    a = definite(3, 2, side=9, dtype="float32")
    expected = results(plain := on(op, a))
    outs = [layout(np.full_like(x, np.nan)) for x in expected]
    returned = results(on(op, layout(a), out=plain.joined(outs)))
    for out, x, y in zip(outs, returned, expected, strict=True):
        assert x is out
        assert_array_equal(x, y)


@pytest.mark.parametrize("assume_a", ["gen", "pos", "lower"])
@pytest.mark.parametrize("shape", [(4,), (3, 4, 2)])
def test_a_solve_may_overwrite_its_right_side(assume_a, shape):
    a, b = definite(*shape[:-2]), normal(*shape)
    expected = gh.run(gh.Solve(a, b, assume_a=assume_a))
    assert gh.run(gh.Solve(a, b, assume_a=assume_a, out=b)) is b
    assert_array_equal(b, expected)


@each_op
@pytest.mark.parametrize("length", [1, 4, 11])
def test_chunks_of_a_long_batch_give_the_same_bits(op, length, monkeypatch):
    a = definite(3, 2, 5)
    a[2, 0, 3] = np.nan
    expected = results(on(op, a))
    monkeypatch.setattr(cpu, "_chunk_length", lambda _: length)
    for x, y in zip(results(on(op, a)), expected, strict=True):
        assert_array_equal(x, y)


@each_op
@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3, 3), (2, 0, 0)])
def test_empty_arrays_give_numpys_results(op, shape):
    a = np.zeros(shape)
    theirs = np.linalg.solve(a, a[..., :2]) if op is gh.Solve else getattr(np.linalg, op.name)(a)
    for x, y in zip(results(on(op, a)), on(op, a).split(theirs).values(), strict=True):
        assert_array_equal(x, y, strict=True)


@each_op
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_failed_problem_is_all_nan_and_its_neighbours_keep_their_bits(op, bad):
    a = definite(3)
    expected = results(on(op, a))
    a[1, 3, 2] = bad
    for x, y in zip(results(on(op, a)), expected, strict=True):
        y[1] = np.nan
        assert_array_equal(x, y)


@pytest.mark.parametrize("op", WITH_INFO)
def test_info_is_the_first_bad_pivot(op):
    a = np.array([np.diag(x) for x in ([1, 1, 1], [0, 1, 0], [1, 0, 0], [1, 1, 0])], "float32")
    info = np.full(8, -1, "int32")
    result = gh.run(on(op, a, info=info[::2]))
    assert info.tolist() == [0, -1, 1, -1, 2, -1, 3, -1]
    assert np.isnan(result).all((1, 2)).tolist() == [False, True, True, True]


@pytest.mark.parametrize("assume_a", ["gen", "pos", "lower", "upper"])
def test_info_is_the_last_pivot_if_only_the_solution_is_not_finite(assume_a):
    b, info = np.float32([[1, 1, 1], [np.nan, 1, 1], [3e38, 1, 1]])[..., None], np.zeros(3, "int32")
    x = gh.run(gh.Solve(np.eye(3, dtype="float32") / 4, b, assume_a=assume_a, info=info))
    assert info.tolist() == [0, 3, 3]
    assert_array_equal(x[..., 0], [[4] * 3, [np.nan] * 3, [np.nan] * 3])


@each_op
def test_checked_names_the_first_failure_and_counts_them(op):
    a = definite(2, 3)
    with gh.options(checked=True):
        gh.run(on(op, a))
        a[1, 1:, 3, 3] = np.nan
        with pytest.raises(gh.OpError, match=r"^a: problem \[1, 1\] is singular.* 2 of 6 failed"):
            gh.run(on(op, a))


A, B = definite(3), normal(3, 4, 2)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        *((x(B), "a: is 4x2; .* needs square") for x in (gh.Cholesky, gh.Inv, gh.Slogdet, gh.Eigh)),
        (gh.Solve(B, B), "a: is 4x2"),
        (gh.Qr(A[0, 0]), "a: .*shape"),
        (gh.Svd(A.astype("float16")), "a: .*float16"),
        (gh.Inv(A.astype("int32")), "a: .*int32"),
        (gh.Solve(A, B.astype("float32")), "b: .*float32"),
        (gh.Solve(A, B[:, :3]), "b: .*shape"),
        (gh.Solve(A, B[..., 0]), "b: .*shape"),
        (gh.Solve(A, np.array(1.0)), "b: .*shape"),
        (gh.Solve(A, B[:2]), "b: .*broadcast"),
        (gh.Solve(A, B, assume_a="sym"), "assume_a: .*'sym'"),
        (gh.Cholesky(A, upper="yes"), "upper: "),
        (gh.Inv(A, info=np.zeros(3, "int64")), "info: .*int64"),
        (gh.Inv(A, info=np.zeros(2, "int32")), "info: .*shape"),
        (gh.Inv(A, out=A.astype("float32")), "out: .*float32"),
        (gh.Inv(A, out=B), "out: .*shape"),
        (gh.Inv(A, out=A), "out: shares memory with a"),
        (gh.Solve(A, B, out=B[::-1]), "out: shares memory with b"),
        (gh.Qr(A, out=A.copy()), "out: "),
        (gh.Qr(A, out=(A.copy(),) * 2), "q: shares memory with r"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(op, message):
    with pytest.raises(gh.OpError, match=message):
        gh.run(op)
    assert_array_equal(A, definite(3))
    assert_array_equal(B, normal(3, 4, 2))


@each_op
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "applegpu_g17g"])
def test_only_a_gpu_limits_the_sides(op, arch):
    most = 32 if op in (gh.Eigh, gh.Svd) else 64
    check_op(too_large := on(op, definite(2, side=most + 1, dtype="float32")), "cpu")
    explanation = gh.explain(too_large, arch=arch)
    assert explanation.candidate is None
    assert f"a: has a side of {most + 1}; on a GPU" in explanation.report(refused=True)


@pytest.mark.parametrize(
    ("line", "shapes", "settings"),
    [
        ("cholesky 5 --upper --info", {"a": (5, 5), "info": ()}, {"upper": True}),
        (
            "solve 5x2 --batch 7 --assume-a pos",
            {"a": (7, 5, 5), "b": (7, 5, 2)},
            {"assume_a": "pos"},
        ),
        ("inv 5 --batch 7 --info", {"a": (7, 5, 5), "info": (7,)}, {}),
        ("slogdet 5", {"a": (5, 5)}, {}),
        ("eigh 5 --batch 7", {"a": (7, 5, 5)}, {}),
        ("svd 5x2", {"a": (5, 2)}, {}),
        ("qr 2x5", {"a": (2, 5)}, {}),
    ],
)
def test_the_command_line_explains_each_op(monkeypatch, capsys, line, shapes, settings):
    words = f"glasshost explain {line} --dtype float64 --transpose-a --arch sm_90".split()
    monkeypatch.setattr("sys.argv", words)
    with mock.patch.object(gh, "explain", wraps=gh.explain) as explain, pytest.raises(SystemExit):
        main()
    (op,) = explain.call_args.args
    assert (op.name, op.a.dtype, op.a.strides[-2]) == (words[2], "float64", 1)
    assert {name: x.shape for name, x in op.arrays().items()} == shapes
    assert {name: getattr(op, name) for name in settings} == settings
    assert "nvidia.linalg_" in capsys.readouterr().out
