"""The validation of quantised operands that are not MX, and the host's handling of them."""

import tracemalloc

import numpy as np
import pytest
import torch

import glasshost as gh
from glasshost import verify
from glasshost.dispatch import running
from glasshost.dispatch.operands import Operands
from glasshost.integrations import torch as ght
from glasshost.tuning.recorded import recorded

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 320), "float32")
CODES = RANDOM.integers(-(2**31), 2**31, (3, 24, 40), "int32").swapaxes(1, 2)
SCALES = RANDOM.standard_normal((3, 3, 24)).astype("float16")
ZEROS = RANDOM.integers(0, 16, SCALES.shape, "uint8")
OFFSETS = np.array([0, 2, 2, 5])


def weights(**changes):
    """Three experts of 320 x 24."""
    given = {"elements": CODES, "scales": SCALES, "format": "uint4", "block": (128, 1), "axis": -2}
    return gh.Dequantize(**given | changes)


def problem(op):
    return Operands(op, allow_specs=True).problem


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (weights(scales=SCALES[:, :2]), r"scales: has shape \(3, 2, 24\); expected \(3, 3, 24\)"),
        (weights(scales=SCALES[0]), r"scales: .* expected \(3, 3, 24\)"),
        (weights(block=(1, 128)), r"scales: .* expected \(3, 320, 1\), since elements"),
        (weights(axis=-1), r"expected \(3, 1, 192\), since .* holds \(3, 40, 192\) values"),
        (weights(scales=SCALES.mT), "would fit if scales were transposed"),
        (weights(elements=CODES.mT), "would fit if elements were transposed"),
        (weights(elements=CODES.mT, scales=SCALES.mT), "would fit if both were transposed"),
        (weights(block=(1, 128)), r"would fit if block were \(128, 1\)"),
        (weights(zeros=True), "zeros: expected a number or an array; got True"),
        (weights(scales=SCALES.astype(float)), "scales: has type float64"),
        (weights(block=None, axis=None), "scales: has type float16; .* or else block="),
        (weights(block=None, scales=ZEROS), "axis: needs block"),
        (weights(block=(0, 1)), "block: expected .rows, columns."),
        (weights(block=(128.0, 1)), "block: expected"),
        (weights(block=128), "block: expected"),
        (weights(block=(2**31, 1)), "block: expected"),
        (weights(axis=0), "axis: expected -1 or -2"),
        (weights(axis=None, block=(64, 1)), r"axis: .* shape \(3, 1, 192\) or \(3, 5, 24\)"),
        (weights(axis=None, block=(999, 999), scales=SCALES[:, :1, :1]), "axis: expected -1 or -2"),
        (weights(format="int4"), "format: expected one of .*'uint4', 'uint8', 'int8'; got 'int4'"),
        (weights(format=None), "format: expected one of"),
        (weights(elements=CODES.astype("int64")), "elements: has type int64"),
        (weights(elements=CODES[0, 0], scales=SCALES[0, 0]), "elements: .* 2 or more dimensions"),
        (weights(zeros=ZEROS[..., :3]), r"zeros: .* expected \(3, 3, 24\)"),
        (weights(zeros=ZEROS.astype("int64")), "zeros: has type int64"),
        (weights(zeros="8"), "zeros: expected a real number"),
        (weights(zeros=np.nan), "zeros: expected a number that is finite"),
        (weights(biases=ZEROS), "biases: has type uint8"),
        (weights(biases=1.0), "biases: expected a NumPy"),
        (weights(factor=np.ones(2, "float32")), r"factor: .* expected a number, or float32 \(3,\)"),
        (weights(factor=np.ones(3)), "factor: is float64"),
        (weights(factor=1e-50), "factor: .* normal range"),
        (weights(factor=1e50), "factor: .* finite in float32"),
        (weights(out=X), r"out: .* expected \(3, 320, 24\)"),
        (gh.Gemm(X[:, :312], weights()), r"b: has shape \(3, 320, 24\); expected \(..., 312, N\)"),
        (gh.Gemm(X, weights(zeros=ZEROS[0])), r"b_zeros: .* expected \(3, 3, 24\)"),
        (gh.GroupedGemm(X, weights(biases=SCALES[0]), OFFSETS), "w_biases: has shape"),
        (gh.Gemv(weights(), X[0]), r"x: has shape \(320,\); expected \(..., 24\)"),
        (gh.Quantize(X, "e2m1", block=(1, 128)), "format: with block, expected 'e4m3' or 'e5m2'"),
        (gh.Quantize(X, "e4m3", block=(1, 128), axis=0), "axis: is 0, but block"),
        (gh.Quantize(X, "e4m3", block=(1, 128), rounding="rceil"), "rounding: is 'rceil', but"),
        (gh.Quantize(X[0], "e4m3", block=(1, 128)), "x: .* 2 or more dimensions"),
        (
            gh.Quantize(X, "e4m3", block=(1, 128), out=(None, np.ones((5, 2), "float32"))),
            r"scales: .* expected \(5, 3\)",
        ),
    ],
)
def test_what_makes_no_sense(op, message):
    with pytest.raises(gh.OpError, match=message):
        gh.run(op)


def test_the_packed_axis_may_be_left_out_where_the_scales_show_it():
    np.testing.assert_array_equal(gh.run(weights(axis=None)), gh.run(weights()))


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1), (), (1,)])
def test_a_factor_has_a_value_for_each_matrix_or_one_for_all(shape):
    factor = np.resize(np.float32([2, -4, 8]), shape)
    expected = gh.run(gh.GroupedGemm(X, weights(), OFFSETS))
    expected *= np.resize(factor, 3).repeat(np.diff(OFFSETS))[:, None]
    result = gh.run(gh.GroupedGemm(X, weights(factor=factor), OFFSETS))
    np.testing.assert_array_equal(result, expected)


def test_mx_is_mx_however_it_is_spelt_and_takes_a_factor():
    codes, scales = (x.T for x in gh.run(gh.Quantize(X, "e2m1")))
    plain = gh.Dequantize(codes, scales, "e2m1")
    spelt = plain.replacing({"block": (32, 1), "axis": -2})
    assert problem(spelt) == problem(plain)
    assert problem(gh.Gemm(X, spelt)) == problem(gh.Gemm(X, plain))
    scaled = plain.replacing({"factor": 3})
    assert problem(scaled).features & {"mx", "quantized"} == {"quantized"}
    np.testing.assert_array_equal(gh.run(scaled), 3 * gh.run(plain))


OPS = {
    "dequantize": lambda w: w,
    "gemm": lambda w: gh.Gemm(X, w),
    "gemv": lambda w: gh.Gemv(w, X[0, :24]),
    "grouped": lambda w: gh.GroupedGemm(X, w, OFFSETS),
    "gather": lambda w: gh.GatherGemm(X, w, b_index=np.array([2, 0])),
}
each_op = pytest.mark.parametrize("make", OPS.values(), ids=OPS)


@each_op
def test_new_numbers_count_without_a_new_dispatch(make, monkeypatch):
    gh.run(make(weights(zeros=5, factor=1)))
    monkeypatch.setattr(running, "_run_uncached", None)
    op = make(weights(zeros=3, factor=-0.37))
    verify.reference(op)(gh.run(op))
    np.testing.assert_array_equal(gh.plan(op)(), gh.run(op))


@each_op
def test_a_number_an_array_and_none_are_different_calls(make):
    for zeros in (None, 8, ZEROS, 7.5):
        for factor in (None, 2, np.float32([1, 2, 3])):
            op = make(weights(zeros=zeros, factor=factor))
            verify.reference(op)(gh.run(op))


@each_op
def test_the_cpus_other_candidates_refuse(make):
    for candidate in {x.name for x in gh.candidates() if x.platform == "cpu"} - {"cpu.numpy"}:
        with pytest.raises(gh.UnsupportedError):
            gh.run(make(weights(zeros=8)), candidate=candidate)


@each_op
def test_a_recording_gives_the_same_problem(make, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_RECORD", str(path := tmp_path / "problems.jsonl"))
    op = make(weights(zeros=np.float32(5), biases=SCALES, factor=np.float32([1, 2, 3])))
    gh.run(op)
    assert [x.problem for x in recorded(path)] == [problem(op)]


def test_out_may_not_overlap_a_new_operand():
    out = np.ones((3, 5, 24), "float32")
    with pytest.raises(gh.OpError, match="out: shares memory with b_factor"):
        gh.run(gh.Gemm(X, weights(factor=out[:, 0, 0]), out=out))


def test_every_number_of_rows_is_right_once_dispatch_is_replayed():
    w, x = weights(zeros=ZEROS, factor=3), RANDOM.standard_normal((40, 320), "float32")
    for m in range(1, 40):
        a = gh.Dequantize(
            *gh.run(gh.Quantize(x[:m], "e4m3", block=(4, 128))), "e4m3", block=(4, 128)
        )
        np.testing.assert_allclose(gh.run(gh.Gemm(a, w)), gh.run(a) @ gh.run(w), atol=0.01)


@pytest.mark.parametrize(
    ("block", "factor", "batch"), [(1, 2, ()), (4, None, (7,)), (1, gh.spec((7,)), (7,))]
)
def test_a_batch_is_stacked_only_if_its_rows_stand_alone(block, factor, batch):
    arrays = gh.spec((7, 1, 320), "uint8"), gh.spec((7, 1, 3))
    a = gh.Dequantize(*arrays, "e4m3", block=(block, 128), factor=factor)
    assert problem(gh.Gemm(a, gh.spec((320, 8)))).stacked().batch == batch


def test_the_cpu_never_expands_all_the_weights():
    arrays = np.zeros((4096, 512), "int32").T, np.ones((4096, 32), "float16").T
    w = gh.Dequantize(*arrays, "uint4", block=(128, 1), axis=-2, zeros=8)
    gh.run(op := gh.Gemm(np.ones((1, 4096), "float32"), w))
    tracemalloc.start()
    assert (gh.run(op) == -8 * 4096).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 / 2


def test_the_operators_compile_with_dynamic_shapes():
    w, s = gh.run(gh.Quantize(torch.from_numpy(X), "e4m3", block=(128, 128)))
    weight = {"b_scales": s.T, "b_format": "e4m3", "b_block": (128, 128), "b_factor_value": 0.5}

    def layer(x):
        codes, scales = ght.quantize(x, "e4m3", block=(1, 128))
        y = ght.gemm(codes, w.T, a_scales=scales, a_format="e4m3", a_block=(1, 128), **weight)
        return y + ght.dequantize(codes, scales, "e4m3", block=(1, 128), zeros_value=1.0)[:, :5]

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 9):
        x = torch.randn(rows, 320)
        assert torch.equal(compiled(x), layer(x))


def test_the_operators_keep_their_positional_arguments():
    codes, scales = ght.quantize(x := torch.from_numpy(X), "e2m1", -1, "rceil")
    assert ght.dequantize(codes, scales, "e2m1", torch.float16).dtype == torch.float16
    product = ght.gemm(x, codes.T, None, 1.0, 1.0, *[None] * 6, scales.T, "e2m1")
    assert torch.equal(product, gh.run(gh.Gemm(x, gh.Dequantize(codes.T, scales.T, "e2m1"))))


def test_an_operator_takes_a_number_or_a_tensor_but_not_both():
    codes, scales = torch.zeros(2, 4, dtype=torch.int8), torch.ones(2, 1)
    with pytest.raises(gh.OpError, match="zeros_value: is given beside zeros"):
        ght.dequantize(codes, scales, block=(1, 4), zeros=scales, zeros_value=1.0)
