import importlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings

import glasshost as gh
from glasshost import verify
from glasshost.arrays.dtypes import numpy_dtype
from glasshost.dispatch import find_device
from glasshost.testing.helpers import assert_conforms, assert_sample_conforms, check_op, sample
from glasshost.testing.strategies import products


def test_conformance():
    assert_conforms(verify.check("cpu", candidate="cpu.numpy", only=verify.cases(huge=False)))


def test_a_sample_of_the_huge_cases():
    only = sample(30, among=[case for case in verify.cases() if case.huge])
    assert_conforms(verify.check("cpu", candidate="cpu.numpy", only=only))


@pytest.mark.parametrize(("arrays", "first"), [("numpy", 0), ("torch", 1)])
def test_conformance_with_other_arrays(arrays, first):
    importlib.import_module("torch")  # Only then does `cpu.torch` take any case.
    assert_sample_conforms(find_device("cpu"), sample(7, first), candidate="cpu", arrays=arrays)


@settings(max_examples=400)
@given(products())
def test_any_shape_strides_and_types(op):
    check_op(op, "cpu")


def test_c_may_add_batch_dimensions_as_in_numpy():
    a, c = np.eye(2), np.arange(12.0).reshape(3, 2, 2)
    np.testing.assert_array_equal(gh.run(gh.Gemm(a, a, c=c)), a + c)


def test_a_broadcast_operand_is_not_expanded_when_it_is_widened():
    a = np.broadcast_to(np.ones((200, 200), np.float16), (500, 200, 200))
    x = np.ones((500, 200), np.float16)
    tracemalloc.start()
    result = gh.run(gh.Gemv(a, x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 200).all()
    assert peak < a.size  # Expanded, it would be four times that.


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(numpy_dtype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("density", [0.2, 0.9])
@pytest.mark.parametrize("name", ["mask_a", "mask_b", "mask_out"])
def test_a_masked_block_meets_no_nan_however_dense_the_mask(name, density, dtype):
    a, b = normal(150, 150, dtype=dtype), normal(150, 151, dtype=dtype)[:, 1:].T
    mask = np.random.default_rng(1).random((5, 5)) < density
    mask[0, 0] = False
    op = gh.MaskedGemm(a, b, block_size=32, **{name: mask})
    (b if name == "mask_b" else a)[0, 0] = np.nan
    check_op(op, "cpu", "cpu.numpy")
    (a if name == "mask_b" else b)[0, 0] = -np.inf
    check_op(op, "cpu", "cpu.numpy")


@pytest.mark.parametrize("has_padding", [False, True])
def test_many_small_gathers_and_segments(has_padding):
    rng = np.random.default_rng(0)
    a, b, picks = normal(2, 100, 3, 4), normal(50, 4, 5), rng.integers(-has_padding, 50, (2, 100))
    check_op(gh.GatherGemm(a, b, b_index=picks, bias=b[:, 0], activation="relu"), "cpu")
    check_op(gh.SegmentedGemm(normal(3, 30), normal(30, 4), rng.integers(0, 31, (99, 2))), "cpu")


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_blocks_of_heads_and_of_requests(causal, monkeypatch):
    q, k, v = normal(3, 20, 6, 8), normal(3, 30, 3, 8), normal(3, 30, 3, 9)[..., 1:]
    extras = {"sinks": normal(6), "alibi_slopes": normal(6) / 8, "causal": causal}
    for heads in (2, 6):
        monkeypatch.setattr("glasshost.ops.attention.cpu._SCORE_ELEMENTS", heads * 2 * 20 * 30)
        for mask in (None, normal(3, 6, 1, 30) > 0, normal(20, 30), normal(20, 1) > 0):
            check_op(gh.Attention(q, k, v, layout="blhd", mask=mask, **extras), "cpu")


@pytest.mark.parametrize("candidate", ["cpu.numpy", "cpu.llvm"])
@pytest.mark.parametrize("window", [None, 50])
def test_batch_invariant_attention_does_not_depend_on_a_prefills_chunks(window, candidate):
    q, (k, v) = normal(2, 150, 6, 32), normal(2, 2, 150, 2, 32)

    def chunk(first, end, requests=1):
        own = q[:requests, first:end], k[:requests, :end], v[:requests, :end]
        op = gh.Attention(*own, layout="blhd", causal=True, window=window)
        return gh.run(op, candidate=candidate)[0]

    q[1, 0, 0, 0] = np.nan
    with gh.options(batch_invariant=True):
        chunks = [chunk(0, 3), chunk(3, 131), chunk(131, 149), chunk(149, 150)]
        np.testing.assert_array_equal(np.concatenate(chunks), chunk(0, 150, requests=2))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_linear_algebra_that_goes_a_matrix_at_a_time(dtype):
    tall, b = normal(2, 2, 60, 50, dtype=dtype), normal(50, 3, dtype=dtype)
    a = tall.swapaxes(2, 3) @ tall + 60 * np.eye(50, dtype=dtype)
    a[0, 0] *= 1e30
    tall[0, 0] *= 1e-30
    a[0, 1, 7, 7], a[1, 0, 9, 2], tall[1, 0, 9, 2] = 0, np.nan, np.inf
    info = np.zeros((2, 2), "int32")
    solves = (gh.Solve(a, b, assume_a=x, info=info) for x in ("pos", "lower", "upper"))
    factors = (op(x) for op in (gh.Svd, gh.Qr) for x in (tall, tall.swapaxes(2, 3)))
    for op in (
        *solves,
        *factors,
        gh.Eigh(a),
        gh.Cholesky(a, info=info),
        gh.Cholesky(a, upper=True),
    ):
        check_op(op, "cpu", "cpu.numpy")
