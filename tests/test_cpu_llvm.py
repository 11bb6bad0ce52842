"""`cpu.llvm`, beyond what the conformance suite holds it to."""

import os
import subprocess
import sys
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest

import glasshost as gh
from glasshost.arrays.dtypes import numpy_dtype
from glasshost.cpu import llvm, threads
from glasshost.dispatch import forget_decisions
from glasshost.ops.linalg.vectorised import compute, launching, looped
from glasshost.testing.helpers import check_op, thinned
from glasshost.testing.programs import random_program
from glasshost.verify.layouts import LAYOUTS

LLVM = "cpu.llvm"


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(numpy_dtype(dtype))


def python(program, **variables):
    environment = {**os.environ, **variables}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    return subprocess.check_output(command, text=True, env=environment, timeout=120)


@pytest.fixture(params=[32, 64])
def vector_bytes(request, monkeypatch):
    """LLVM splits vectors that are wider than the processor's."""
    monkeypatch.setattr(llvm, "vector_bytes", lambda: request.param)
    forget_decisions()
    yield
    forget_decisions()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_layout_and_length_of_line(vector_bytes, dtype):
    moved = gh.fuse(lambda a, x, s: (a.T * s, x[::-1], x > 0), ndim=(2, 1, 0))
    a, x, s = (normal(37, *shape, dtype=dtype) for shape in ((5, 7), (3,), ()))
    expected = a.swapaxes(1, 2) * s[:, None, None], x[:, ::-1], x > 0
    for name, laid_out in {"plain": np.copy, **LAYOUTS}.items():
        out = tuple(laid_out(np.zeros_like(y)) for y in expected)
        gh.run(moved.op(*map(laid_out, (a, x, s)), out=out), candidate=LLVM)
        for result, y in zip(out, expected, strict=True):
            np.testing.assert_array_equal(result, y, name)


@pytest.mark.parametrize("seed", thinned(range(60), 15))
def test_random_programs(vector_bytes, seed):
    program = random_program(seed, largest_side=5)
    arguments = program.arguments((3, 1, 11), ["float32", "float64"][seed % 2])
    op = gh.fuse(program.function, ndim=program.ndim).op(*arguments)
    program.check(arguments, [*op.split(gh.run(op, candidate=LLVM)).values()])


@pytest.mark.parametrize("activation", [None, "relu", gh.Clamp(-1, 2)])
def test_a_products_epilogue(activation):
    a, c = normal(50, 3, 4), normal(50, 3, 2)
    a[7, 0, 0] = np.nan
    epilogue = {"alpha": 0.5, "beta": 2, "bias": normal(2), "activation": activation}
    check_op(gh.Gemm(a, normal(2, 4).T, c=c, out=c, **epilogue), "cpu", LLVM)


@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 1), ("bfloat16", 4), ("float16", 3)])
def test_a_few_rows_times_weights(vector_bytes, dtype, rows):
    x, w = normal(rows, 1, 144, dtype=dtype), normal(131, 150, dtype=dtype)[::-1, 3:147]
    x[0], w[5], w[6, 0] = x[0] * 1000, 2.0 ** (-20 if dtype == "float16" else -130), np.nan
    c = normal(rows, 1, 131)
    check_op(gh.Gemm(x, w.T, bias=w[:, 1], activation="silu"), "cpu", LLVM)
    check_op(gh.Gemm(x, w.T, c=c, out=c, alpha=2, out_dtype="float32"), "cpu", LLVM)
    check_op(gh.Gemv(w, x[0, 0], bias=w[:, 1]), "cpu", LLVM)


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 2), ("float64", 4), ("float16", 9)])
def test_a_few_rows_times_large_weights(vector_bytes, dtype, rows):
    x, w = normal(rows, 1024, dtype=dtype), normal(257, 1025, dtype=dtype)[:, 1:]
    op = gh.Gemm(x, w.T, bias=w[:, 0], activation="relu")
    assert gh.explain(op).details["algorithm"] == "few_rows"
    check_op(op, "cpu", LLVM)


@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 1), ("float32", 3), ("float64", 8)])
def test_a_few_rows_times_weights_that_are_dense_along_n(vector_bytes, dtype, rows):
    x, w = normal(67, rows, dtype=dtype).T, normal(67, 4120, dtype=dtype)[::-1, 1:]
    x[0], w[:, 5], w[66, 4118] = x[0] * 1000, 2.0**-130, np.nan
    c = normal(rows, 4119, dtype=dtype)
    for op in (gh.Gemm(x, w, bias=w[1], activation="relu"), gh.Gemm(w.T, x.T, c=c.T, out=c.T)):
        assert gh.explain(op).details["algorithm"] == "streamed"
        check_op(op, "cpu", LLVM)


@pytest.mark.parametrize(("dtype", "k"), [("bfloat16", 6), ("float32", 12), ("float64", 7)])
def test_a_tall_gemv(dtype, k):
    a, x = normal(40_001, k + 1, dtype=dtype)[::-1, 1:], normal(2 * k, dtype=dtype)[::2]
    a[5], a[-1, -1], c = 2.0**-130, np.nan, normal(40_001, dtype=dtype)
    for op in (gh.Gemv(a, x), gh.Gemv(a, x, c=c, out=c, alpha=2)):
        assert gh.explain(op).details["algorithm"] == "short_dots"
        check_op(op, "cpu", LLVM)


needs_pairs = pytest.mark.skipif(not llvm.has_pair_products(), reason="needs AVX512-BF16, not AMX")


@needs_pairs
def test_pairs_of_bfloat16(monkeypatch):
    monkeypatch.setattr("glasshost.ops.gemm.cpu_pairs.numpy_product", None)
    x, w = normal(32, 150, dtype="bfloat16").T, normal(3, 531, 33, dtype="bfloat16")[..., 1:].mT
    x[1], x[2, 0], w[0, 3, 520], c = 0, np.inf, np.nan, normal(150, 531)
    check_op(gh.GroupedGemm(x, w, np.array([0, 5, 38, 139])), "cpu", LLVM)
    check_op(
        gh.GatherGemm(x[:, None], w, b_index=np.arange(150) % 4 - 1, bias=w[:, 0]), "cpu", LLVM
    )
    check_op(gh.Gemm(x[:17], w[0], out_dtype="float32"), "cpu", LLVM)
    check_op(gh.Gemm(x, w[0], c=c, out=c, alpha=3, beta=0.5, activation="silu"), "cpu", LLVM)


@needs_pairs
@pytest.mark.parametrize(("x_power", "w_power"), [(-129, 100), (100, -129), (-64, -66)])
def test_pairs_of_bfloat16_keep_subnormals(x_power, w_power):
    x, w = normal(70, 32, dtype="bfloat16"), normal(531, 32, dtype="bfloat16")
    x[69], w[530] = normal(32) * 2.0**x_power, normal(32) * 2.0**w_power
    check_op(gh.Gemm(x, w.T), "cpu", LLVM)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_16_bit_products_are_rounded_once(dtype):
    a, b = normal(2, 512, 5, 5, dtype=dtype)
    a[0, 0, 0], a[1], tall = np.nan, 2.0**-20, normal(33_000, 3, dtype=dtype) / a.dtype.type(8)
    for epilogue in ({}, {"bias": b[0, 0], "activation": "silu"}):
        check_op(gh.Gemm(a, b.mT, **epilogue), "cpu", LLVM)
    check_op(gh.GatherGemm(a, b, b_index=np.arange(512) % 7 - 1), "cpu", LLVM)
    check_op(gh.SegmentedGemm(tall.T, tall, np.arange(0, 5120, 5).reshape(-1, 2)), "cpu", LLVM)
    check_op(gh.Gemm(tall.T, tall), "cpu", LLVM)


def test_experts_with_a_few_rows_on_average():
    x, w = normal(12, 128, dtype="bfloat16"), normal(4, 130, 128, dtype="bfloat16").swapaxes(1, 2)
    check_op(gh.GroupedGemm(x, w, np.array([1, 2, 2, 9, 11]), bias=w[:, 0]), "cpu", LLVM)
    experts = np.array([3, -1, 0, *[2] * 6, 0, 3, 3])
    check_op(gh.GatherGemm(x[:, None], w, b_index=experts, activation="relu"), "cpu", LLVM)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [("float32", 12, 12, 12), ("float32", 40, 3, 9), ("float64", 2, 31, 7)],
)
def test_small_matrices_by_rows(dtype, m, n, k):
    a, b = (
        normal(513, k, m, dtype=dtype).swapaxes(1, 2),
        normal(513, k, n + 1, dtype=dtype)[..., 1:],
    )
    c = normal(513, m, n + 2, dtype=dtype)[::-1, :, :n]
    a[7, 0, 0] = np.nan
    assert gh.explain(gh.Gemm(a, b)).details["algorithm"] == "small_matrices"
    check_op(gh.Gemm(a[0], b, out=c), "cpu", LLVM)
    check_op(gh.Gemm(a, b, c=c, out=c, beta=2, activation="gelu_tanh"), "cpu", LLVM)


def test_many_small_gathers():
    a, b, index = normal(2, 3, 5, 4), normal(7, 3, 4).mT, np.arange(520, dtype="int32") % 7 - 1
    a[0, 0], out = np.nan, normal(2, 520, 3, 5).mT
    epilogue = {"bias": normal(7, 3), "activation": gh.Clamp(0.5, 2)}
    op = gh.GatherGemm(a, b, a_index=index[::-1], b_index=np.array([[6], [0]]), out=out, **epilogue)
    check_op(op, "cpu", LLVM)
    check_op(gh.GatherGemm(normal(520, 5, 4), b, b_index=index), "cpu", LLVM)
    with pytest.raises(gh.OpError, match="b_index: has 7"):
        gh.run(gh.GatherGemm(normal(520, 5, 4), b, b_index=index + 2), candidate=LLVM)


def test_many_short_segments_and_one_deep_product():
    a, b = normal(33_000, 5).T, normal(33_000, 3)[::-1]
    check_op(gh.Gemm(a, b, bias=normal(3)), "cpu", LLVM)
    segments = np.random.default_rng(0).integers(31, size=(512, 2))
    a[0, 7] = np.nan
    check_op(gh.SegmentedGemm(a[:, :30], b[:30], segments), "cpu", LLVM)


@pytest.mark.parametrize(("dtype", "n"), [("float32", 48), ("float64", 35)])
def test_looped_factorisations(vector_bytes, dtype, n):
    a, b = normal(8, n + 19, n, dtype=dtype), normal(n, 19, dtype=dtype)
    a[1], a[2], a[3], a[4] = 1, np.eye(n + 19, n, 1), np.eye(n + 19, n), 0
    a[3, 9, 2] = np.nan  # Alone among zeros, no sum would spread it.
    a[5] *= np.logspace(0, -30, n)
    a[6] *= np.finfo(dtype).tiny * 1e6
    square, info = a[:, :n], np.zeros(8, "int32")
    definite = np.where(np.tri(n), square + 2 * n * np.eye(n, dtype=dtype), np.nan)
    for op in (
        *(op(x) for op in (gh.Svd, gh.Qr) for x in (a, a.mT)),
        *(op(square) for op in (gh.Eigh, gh.Slogdet)),
        gh.Inv(square[:6], info=info[:6]),
        gh.Cholesky(definite.mT, upper=True, info=info),
        *(gh.Solve(definite, b, assume_a=x, info=info) for x in ("pos", "lower")),
        gh.Solve(definite.mT[::-1], b, assume_a="upper"),
    ):
        assert gh.explain(op).details["algorithm"] == "looped"
        check_op(op, "cpu", LLVM)


@pytest.mark.parametrize("columns", [1, 5])
def test_tall_matrices(columns):
    a = normal(5, 521, columns)
    a[1], a[2, 520, 0], a[3] = 1, np.nan, a[3] * 1e-38
    for op, x in (gh.Qr, a), (gh.Svd, a), (gh.Svd, a.mT):
        assert gh.explain(op(x)).details["algorithm"] == "looped"
        check_op(op(x), "cpu", LLVM)
        for alone, together in zip(gh.run(op(x[4])), gh.run(op(x)), strict=True):
            np.testing.assert_array_equal(alone, together[4])


@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_a_triangle_with_one_right_side(triangle):
    a = np.where(np.tri(70), normal(4, 70, 70) + 20 * np.eye(70, dtype="float32"), np.nan)
    a[1, 9, 9], a[2, 69, 69], a[3, 50, 3] = 0, np.inf, np.inf
    a, info = a if triangle == "lower" else a.mT, np.zeros(4, "int32")
    for x in (a.copy(), a.mT.copy().mT, a.repeat(2, -1)[..., ::2]):
        check_op(gh.Solve(x, normal(70), assume_a=triangle, info=info), "cpu", LLVM)


@pytest.mark.parametrize("op", [gh.Inv, gh.Slogdet, gh.Eigh, gh.Svd, gh.Qr])
def test_a_looped_problem_has_the_same_bits_beside_one_that_fails(op):
    a = normal(2, 3, 33, 33)
    a[1, 0] = np.nan
    alone, together = (op(x).split(gh.run(op(x))).values() for x in (a[1, 1], a))
    for x, y in zip(alone, together, strict=True):
        np.testing.assert_array_equal(x, y[1, 1])
        assert np.isnan(y[1, 0]).all()


def test_lapack_is_needed_only_for_doubtful_problems(monkeypatch):
    monkeypatch.setattr(looped, "apply_primitive", None)
    low_rank = normal(40, 3) @ normal(3, 40)
    a = np.stack(
        [normal(40, 40), low_rank, np.ones((40, 40), "float32"), np.eye(40, k=-1, dtype="float32")]
    )
    for op in (gh.Eigh(a), gh.Svd(a), gh.Qr(a), gh.Inv(a[0])):
        check_op(op, "cpu", LLVM)


def test_a_large_fused_function_has_looped_factorisations():
    step = gh.fuse(lambda a, b: a @ np.linalg.solve(a.T @ a + np.eye(30), b), ndim=(2, 2))
    op = step.op(normal(5, 32, 30), normal(30, 30))
    assert gh.explain(op).details["algorithm"] == "looped"
    check_op(op, "cpu", LLVM)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 43), ("bfloat16", 40), ("float16", 16)])
def test_attention_across_tiles_and_blocks(vector_bytes, dtype, size):
    q, (k, v) = normal(2, 50, 6, size, dtype=dtype), normal(2, 2, 270, 2, size, dtype=dtype)
    attention = partial(gh.Attention, layout="blhd")
    check_op(attention(q, k[:, :20], v[:, :20], causal=True), "cpu", LLVM)
    k[:, :80] = v[:, :80] = np.nan
    check_op(attention(q, k, v, window=141, sinks=normal(6)), "cpu", LLVM)
    mask = normal(2, 1, 50, 270) > 0
    mask[..., :80] = mask[0, 0, 7] = False
    if dtype != "float32":
        mask = np.where(mask, normal(270), -np.inf).astype(q.dtype)
    k[0, 100, 0, 0], v[1, 100, 0, 0], q[0, 3, 5, 0] = -np.inf, np.inf, np.nan
    check_op(attention(q, k, v, mask=mask), "cpu", LLVM)


def test_attention_needs_numpy_only_for_what_is_not_finite(monkeypatch):
    monkeypatch.setattr("glasshost.ops.attention.cpu_llvm.attend", None)
    q, cache = normal(45, 2, 16), normal(9, 24, 1, 16)
    cache[0], cache[5, 8:] = np.nan, np.nan
    table = np.array([[-1, 3, 1, 5], [-1] * 4, [5, 99, 99, 99]])
    lengths = {"cu_seqlens_q": np.array([1, 31, 31, 42]), "kv_lens": np.array([80, 7, 8])}
    op = gh.PagedAttention(q, cache, cache, block_table=table, window=27, v_scale=3.0, **lengths)
    check_op(op, "cpu", LLVM)


def test_a_lanes_sine_does_not_depend_on_its_neighbours(vector_bytes):
    several = gh.fuse(lambda x: np.stack([np.sin(x), np.tan(x), np.exp(x), 1.5**x]), ndim=0)
    x = normal(64) * 20
    plain = gh.run(several.op(x), candidate=LLVM)
    x[::2] = np.resize([1e30, np.nan, np.inf, 1e-40, 2e5], 32)
    np.testing.assert_array_equal(gh.run(several.op(x), candidate=LLVM)[1::2], plain[1::2])


@pytest.mark.parametrize(
    ("op", "candidate"),
    [
        (gh.Inv(gh.spec((7, 7))), LLVM),
        (gh.Inv(gh.spec((10**6, 20, 20))), LLVM),
        (gh.Inv(gh.spec((600, 600))), "cpu.numpy"),
        (gh.Attention(*[gh.spec((1, 1, 2, 64), "bfloat16")] * 3, layout="blhd"), LLVM),
        (gh.Attention(*[gh.spec((1, 1, 2, 64))] * 3, layout="blhd"), "cpu.numpy"),
        (gh.Gemm(*[gh.spec((10**5, 3, 3))] * 2), LLVM),
        (gh.Gemm(*[gh.spec((100, 3, 3))] * 2), "cpu.numpy"),
        (gh.Gemm(*[gh.spec((10**5, 12, 12))] * 2), LLVM),
        (gh.Gemm(*[gh.spec((10**5, 48, 48))] * 2), "cpu.numpy"),
        (gh.Gemv(gh.spec((512, 512), "bfloat16"), gh.spec((512,), "bfloat16")), LLVM),
        (gh.Gemv(gh.spec((512, 512), "bfloat16").mT, gh.spec((512,), "bfloat16")), LLVM),
        (gh.Gemm(gh.spec((1, 512)), gh.spec((512, 512))), "cpu.numpy"),
        (gh.fuse(np.exp, ndim=1).op(gh.spec((10**5, 8))), "cpu.numpy"),
    ],
)
def test_it_is_chosen_where_it_wins(op, candidate):
    assert gh.explain(op, device="cpu").candidate == candidate


def test_a_miscompiled_kernel_is_switched_off_and_the_result_is_right(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_CACHE", str(tmp_path))
    candidate = next(x for x in gh.candidates() if x.name == LLVM)
    monkeypatch.setattr(candidate, "source_hash", lambda: "with a fault")
    monkeypatch.setitem(compute._ON_REALS, "-", "fadd")
    x = normal(9, 2)
    with pytest.warns(RuntimeWarning, match="cpu.llvm is switched off"):
        difference = gh.fuse(lambda x: x[0] - x[1], ndim=1)(x)
    np.testing.assert_array_equal(difference, x[:, 0] - x[:, 1])


def test_a_compiled_graph_comes_from_the_cache():
    a = normal(5, 2, 2)
    first = gh.run(gh.Inv(a), candidate=LLVM)
    forget_decisions()
    launching._compute.cache_clear()
    with mock.patch.object(launching, "compute_module", side_effect=AssertionError):
        np.testing.assert_array_equal(gh.run(gh.Inv(a), candidate=LLVM), first)


def test_a_plan_keeps_its_code_when_the_caches_drop_it():
    program = """
import gc, numpy as np, glasshost as gh
from glasshost.ops.linalg.vectorised import launching
step = gh.plan(gh.Inv(2 * np.eye(2)), candidate="cpu.llvm")
launching._driver.cache_clear(), launching._compute.cache_clear(), gc.collect()
print(step()[0, 0])
"""
    assert python(program) == "0.5\n"


def test_without_llvmlite_numpy_serves_and_explain_says_why():
    program = """
import sys
sys.modules["llvmlite"] = None
import numpy as np, glasshost as gh
op = gh.Inv(2 * np.eye(2))
print(gh.run(op)[0, 0], gh.explain(op))
"""
    said = python(program)
    assert said.startswith("0.5 ")
    assert "the extra [cpu]" in said


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one core")
def test_threads_give_the_same_bits_survive_a_fork_and_serve_at_exit():
    program = """
import atexit, os, threading, numpy as np, glasshost as gh
a = np.random.default_rng(0).standard_normal((100_001, 3, 3))
alone = np.concatenate([gh.run(gh.Inv(x)) for x in np.array_split(a, 100)])
def report():
    print(np.array_equal(gh.run(gh.Inv(a)), alone), flush=True)
print(threading.active_count())
report()
print(threading.active_count(), flush=True)
if not os.fork():
    report()
    os._exit(0)
os.wait()
atexit.register(report)
"""
    assert python(program, OMP_NUM_THREADS="2").split() == ["1", "True", "2", "True", "True"]


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "3,2", "MKL_NUM_THREADS": "5"}, 3),
        ({"OMP_NUM_THREADS": "", "OPENBLAS_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "0"}, 8),
        ({"MKL_NUM_THREADS": "64"}, 8),
    ],
)
def test_the_usual_variables_set_the_thread_count(variables, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(os, "environ", variables)
    assert threads.thread_count.__wrapped__() == count


def test_an_interrupted_call_outlasts_its_threads(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    interrupted, done = threading.Event(), []

    def work(first, last):
        if first:
            interrupted.set()
            raise KeyboardInterrupt
        interrupted.wait()
        done.append((first, last))

    with pytest.raises(KeyboardInterrupt):
        threads.share(work, 50, 8)
    assert done == [(0, 24)]


def test_float64_attention_goes_to_numpy():
    q = normal(1, 5, 2, 16, dtype="float64")
    op = gh.Attention(q, q, q, layout="blhd")
    assert gh.explain(op).candidate == "cpu.numpy"
    check_op(op, "cpu")


def test_scores_that_overflow_when_scaled_are_not_taken_for_hidden():
    ones = np.ones((1, 2, 1, 16), "float32")
    op = gh.Attention(4e18 * ones, -4e18 * ones, ones, layout="blhd", scale=2.0)
    assert np.isnan(gh.run(op, candidate=LLVM)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("side", [4, 12])
def test_batch_invariant_products_have_one_result_on_both_sides_of_each_threshold(dtype, side):
    a, b = normal(2, 4096, side, side, dtype=dtype)
    with gh.options(batch_invariant=True):
        whole = gh.run(gh.Gemm(a, b))
        for count in (4095, 511, 1):
            assert gh.run(gh.Gemm(a[:count], b[:count])).tobytes() == whole[:count].tobytes()


@pytest.mark.parametrize("candidate", [LLVM, "cpu.numpy"])
def test_a_chunk_of_one_strided_problem_has_the_bits_of_the_others(candidate):
    gram = gh.fuse(lambda a: a @ a.T, ndim=2)
    y = gh.run(gram.op(np.tile(normal(32, 32), (1026, 1, 1))[::2]), candidate=candidate)
    assert (y == y[0]).all()


@pytest.mark.parametrize("axes", [(2, 0, 1), (2, 1, 0)])
def test_a_substitution_has_the_same_bits_when_the_batch_is_the_fastest_axis(axes):
    stored, b = normal(64, 64, 3) + 9 * np.eye(64, dtype="float32")[..., None], normal(64)
    three, one = (
        gh.run(gh.Solve(x.transpose(axes), b, assume_a="lower"), candidate=LLVM)
        for x in (stored, stored[..., :1].copy())
    )
    assert (three[0] == one[0]).all()


def test_looped_factorisations_near_underflow_are_lapacks():
    g, graded = normal(40, 40), np.eye(40, dtype="float32")
    definite = g @ g.T / 40 + graded
    graded[:2, :2] = [[1e25, 2e25], [1e-25, 1e-25]]
    tiny = np.float32(1e-42)
    for op in (
        gh.Slogdet(graded),
        gh.Solve(graded, graded.sum(1)),
        gh.Cholesky(definite * tiny),
        *(gh.Solve(definite * 1e-30, g[0] * tiny, assume_a=x) for x in ("gen", "pos", "lower")),
    ):
        np.testing.assert_equal(gh.run(op, candidate=LLVM), gh.run(op, candidate="cpu.numpy"))
