import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glasshost as gh
from glasshost.arrays import Layout
from glasshost.arrays.overlap import overlaps_itself


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


A, B = ones(2, 3), ones(3, 4)
UNALIGNED = np.frombuffer(bytearray(25), np.float32, offset=1).reshape(2, 3)
PACKED_RECORDS = np.zeros((2, 3), [("value", "f4"), ("tag", "u1")])["value"]

BAD_OPS = [
    (gh.Gemm(A, ones(2, 4)), r"b: has shape \(2, 4\); expected \(..., 3, N\)"),
    (gh.Gemm(A, ones(3)), "b: .*at least 2 dimensions; Gemv takes a vector"),
    (gh.Gemm(ones(3), B), "a: .*at least 2 dimensions"),
    (gh.Gemv(A, ones(2)), r"x: has shape \(2,\); expected \(..., 3\)"),
    (gh.Gemm(A, None), "b: expected an array"),
    (gh.Gemm([[1.0]], B), "a: expected a NumPy, torch, CuPy, MLX or DLPack array; got list"),
    (gh.Gemm(gh.spec((2, 3)), B), "a: a spec has no data"),
    (gh.Gemm(np.ma.array(A), B), "a: the mask"),
    (gh.Gemm(ones(2, 2, 3), ones(3, 3, 4)), r"b: its batch dimensions \(3,\) do not broadcast"),
    (gh.Gemm(A, B, c=ones(3, 4)), r"c: has shape \(3, 4\), which does not broadcast to \(2, 4\)"),
    (gh.Gemm(A, B, c=ones(3, 4), beta=0), "c: has shape"),
    (gh.Gemm(A, B, bias=ones(2)), r"bias: has shape \(2,\); expected \(4,\).*c=t\[:, None\]"),
    (gh.Gemm(A, B, bias=ones(3)), r"bias: has shape \(3,\); expected \(4,\)$"),
    (gh.Gemm(gh.Take(A[None], np.array([0])), B), r"a: a Take .*gh\.fuse.*GatherGemm"),
    (gh.Gemv(A, ones(3), bias=ones(3)), r"bias: has shape \(3,\); expected \(2,\)"),
    (gh.Gemm(A, B, out=ones(1, 2, 4)), r"out: has shape \(1, 2, 4\); expected \(2, 4\)"),
    (gh.Gemm(A, ones(3, 4, dtype="float64")), "b: has type float64; expected a's type, float32"),
    (gh.Gemm(ones(2, 3, dtype="int32"), B), "a: has type int32"),
    (gh.Gemm(ones(2, 3, dtype="complex64"), B), "a: unsupported type complex64"),
    (gh.Gemm(ones(2, 3, dtype=">f4"), B), "a: has the other byte order"),
    (gh.Gemm(UNALIGNED, B), "a: its address is not a multiple of 4"),
    (gh.Gemm(PACKED_RECORDS, B), "a: strides .* not multiples of 4"),
    (gh.Gemm(A, B, c=ones(2, 4, dtype="float16")), "c: has type float16; expected float32"),
    (gh.Gemm(A, B, out=ones(2, 4), out_dtype="float16"), "out: has type float32, but out_dtype"),
    (gh.Gemm(A, B, out_dtype="int8"), "out_dtype: has type int8"),
    (gh.Gemm(A, B, out_dtype=["float32"]), "out_dtype: unsupported type"),
    (gh.Gemm(A, B, activation="tanh"), "activation: expected 'relu'"),
    (gh.Gemm(A, B, activation="clamp"), "activation: expected"),
    (gh.Gemm(A, B, activation=gh.Clamp), "activation: expected"),
    (gh.Gemm(A, B, alpha="2"), "alpha: expected a real number; got str"),
    (gh.Gemm(A, B, beta=1j), "beta: expected a real number; got complex"),
    (gh.Gemm(A, B, out=np.broadcast_to(ones(1), (2, 4))), "out: strides"),
    (gh.Gemm(A, B, out=np.broadcast_to(ones(2, 4), (2, 4))), "out: is read-only"),
    ("gemm", "op: expected an op"),
]


@pytest.mark.parametrize(("op", "message"), BAD_OPS, ids=[message for _, message in BAD_OPS])
def test_bad_input_is_named_even_after_good_calls_like_it(op, message):
    for rest in ({}, {"out": ones(2, 4)}, {"c": ones(2, 4)}, {"activation": gh.Clamp(0, 1)}):
        gh.run(gh.Gemm(A, B, **rest))
    for call in (gh.run, gh.plan):
        with pytest.raises(gh.OpError, match=message):
            call(op)


def test_the_errors_have_one_base():
    assert all(issubclass(x, gh.Error) for x in (gh.OpError, gh.UnsupportedError, gh.DeviceError))
    assert issubclass(gh.OpError, ValueError)


@pytest.mark.parametrize("bounds", [(2, 1), (float("nan"), 1), ("0", 1)])
def test_bad_clamps(bounds):
    with pytest.raises(gh.OpError, match="Clamp"):
        gh.Clamp(*bounds)


@pytest.mark.parametrize("arguments", [((-1, 2),), (3,), ((2, 2), "float32", (1,)), ((2,), "text")])
def test_bad_specs(arguments):
    with pytest.raises(gh.OpError):
        gh.spec(*arguments)


@pytest.mark.parametrize("device", ["gpu0", "cuda:-1", "", 0])
def test_bad_device_names(device):
    with pytest.raises(gh.OpError, match="device: expected"):
        gh.run(gh.Gemm(A, B), device=device)


def test_a_missing_device_is_a_device_error_with_the_reason():
    with pytest.raises(gh.DeviceError, match="no installed plugin serves tpu devices"):
        gh.run(gh.Gemm(A, B), device="tpu:0")


def test_overlap_is_found_on_a_cached_call_before_anything_is_written():
    memory = np.arange(64, dtype=np.float32)
    a, b = memory[:16].reshape(4, 4), np.eye(4, dtype=np.float32)
    gh.run(gh.Gemm(a, b, out=memory[16:32].reshape(4, 4)))
    before = memory.copy()
    with pytest.raises(gh.OpError, match="out: shares memory with a"):
        gh.run(gh.Gemm(a, b, out=memory[12:28].reshape(4, 4)))
    np.testing.assert_array_equal(memory, before)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), min_size=1, max_size=4))
def test_self_overlap_is_exact(axes):
    shape, strides = zip(*axes, strict=True)
    offsets = [np.dot(index, strides) for index in np.ndindex(shape)]
    assert overlaps_itself(Layout(shape, strides, "float32")) == (len(set(offsets)) < len(offsets))


@pytest.mark.parametrize(
    ("scalars", "message"),
    [
        ({"beta": 0.5}, "beta: is 0.5, but there is no c"),
        ({"alpha": 1e40}, "alpha: .* float32"),
        ({"alpha": -1e-40}, "alpha: .* float32"),
        ({"beta": 1e40, "c": np.ones(1, "float32")}, "beta: .* float32"),
    ],
)
def test_a_scalar_that_would_be_ignored_or_lost_is_refused_on_cached_calls_too(scalars, message):
    a = np.ones((2, 2), "float32")
    gh.run(gh.Gemm(a, a, c=scalars.get("c"), alpha=3.0 if "alpha" in scalars else 1.0))
    gh.run(gh.Gemm(a, a, c=scalars.get("c"), beta=2.0 if "c" in scalars else 0.0))
    with pytest.raises(gh.OpError, match=message):
        gh.run(gh.Gemm(a, a, **scalars))
