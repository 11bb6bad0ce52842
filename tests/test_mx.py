"""MX against outside implementations; its validation; and the host's handling of its operands."""

import tracemalloc

import gfloat
import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from gfloat import formats

import glasshost as gh
from glasshost.dispatch import running
from glasshost.dispatch.operands import Operands
from glasshost.ops.quantize.cases.operands import Storage, edge_blocks, every_code
from glasshost.ops.quantize.reference import dequantized, packed, quantized

GFLOAT = {
    "e4m3": formats.format_info_mxfp8_e4m3,
    "e5m2": formats.format_info_mxfp8_e5m2,
    "e2m1": formats.format_info_mxfp4_e2m1,
}
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 96)).astype("float32")
W = RANDOM.standard_normal((3, 40, 96)).astype("float32")
OFFSETS = np.array([0, 2, 2, 5])


def weights(w=W, **options):
    elements, scales = gh.run(gh.Quantize(w, "e2m1"))
    return gh.Dequantize(elements.swapaxes(-1, -2), scales.swapaxes(-1, -2), "e2m1", **options)


@pytest.mark.parametrize("format", GFLOAT)
def test_every_code_and_scale_byte_against_gfloat(format):
    def decoded(info):
        return np.array([gfloat.decode_float(info, code).fval for code in range(2**info.k)])

    elements, scales = decoded(GFLOAT[format].etype), decoded(GFLOAT[format].stype)
    if format == "e2m1":
        elements = elements[np.stack(np.divmod(np.arange(256), 16)[::-1], -1).ravel()]
    expected, op = np.outer(scales, elements), every_code(Storage(format))
    np.testing.assert_array_equal(dequantized(op), expected)
    for op.out_dtype in ("float64", "float32", "float16", "bfloat16"):
        result = gh.run(op)
        with np.errstate(over="ignore"):
            rounded = expected.astype(result.dtype)
        np.testing.assert_array_equal(result.astype(float), rounded.astype(float))


def gfloat_scale(info, block, rounding):
    if rounding == "floor":
        return gfloat.compute_scale_amax(info.etype.emax, block)
    least = max(abs(block).max() / info.etype.max, 2.0**-127)
    return gfloat.round_float(info.stype, least, gfloat.RoundMode.TowardPositive)


@pytest.mark.parametrize("rounding", ["floor", "rceil"])
@pytest.mark.parametrize("format", GFLOAT)
def test_quantising_against_gfloat(format, rounding):
    info, x = GFLOAT[format], edge_blocks(format, "float32")
    x = np.concatenate([x[np.isfinite(x).all(axis=1)], X.reshape(-1, 32)])
    rows = []
    for block in x.astype(float):
        scale = gfloat_scale(info, block, rounding)
        rows.append(list(gfloat.encode_block(info, scale, block / scale)))
    rows, op = np.array(rows), gh.Quantize(x, format, rounding=rounding)
    for elements, scales in (gh.run(op), quantized(op)):
        np.testing.assert_array_equal(scales, rows[:, :1])
        np.testing.assert_array_equal(elements, packed(rows[:, 1:], format))


def test_blocks_of_zero_nan_and_inf():
    x = np.ones((4, 32), "float32")
    x[0], x[1:, 7] = 0, (np.nan, np.inf, -np.inf)
    elements, scales = gh.run(gh.Quantize(x, "e5m2"))
    assert scales.ravel().tolist() == [0, 255, 255, 255]
    assert not elements.any()


@pytest.mark.parametrize(("format", "mode"), [("e2m1", "mxfp4"), ("e4m3", "mxfp8")])
def test_mlx_reads_our_bytes_and_we_read_its_words(format, mode):
    words, scales = mx.quantize(mx.array(W[0]), mode=mode)
    ours = gh.run(gh.Quantize(W[0], format, rounding="rceil"))
    np.testing.assert_array_equal(ours[1], scales)
    expected = mx.dequantize(words, scales, mode=mode, dtype=mx.float32)
    as_words = mx.array(ours[0].view("uint32"))
    np.testing.assert_array_equal(
        mx.dequantize(as_words, scales, mode=mode, dtype=mx.float32), expected
    )
    np.testing.assert_array_equal(gh.run(gh.Dequantize(words, scales, format)), expected)

    result = gh.run(gh.Gemm(mx.array(X), gh.Dequantize(words.T, scales.T, format)))
    assert isinstance(result, mx.array)
    expected = mx.quantized_matmul(mx.array(X), words, scales, mode=mode)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_torchs_own_types():
    out = (
        torch.empty(5, 48, dtype=torch.float4_e2m1fn_x2),
        torch.empty(5, 3, dtype=torch.float8_e8m0fnu),
    )
    elements, scales = gh.run(gh.Quantize(torch.from_numpy(X), "e2m1", out=out))
    assert (elements is out[0], scales is out[1], scales._version) == (True, True, 1)
    expected = gh.run(gh.Dequantize(*gh.run(gh.Quantize(X, "e2m1")), "e2m1"))
    np.testing.assert_array_equal(gh.run(gh.Dequantize(elements, scales)), expected)


def test_result_types():
    w, half = weights(), X.astype("float16")
    a = gh.Dequantize(*gh.run(gh.Quantize(X, "e4m3")), "e4m3")
    ops = a, gh.Gemm(a, w), gh.Gemm(half, w), gh.Gemm(a, half.T), gh.GroupedGemm(half, w, OFFSETS)
    assert [gh.run(op).dtype.name for op in ops] == ["float32"] * 2 + ["float16"] * 3


def u8(*shape):
    return np.zeros(shape, "uint8")


FP8 = u8(4, 64).view(ml_dtypes.float8_e5m2)
B = gh.Dequantize(u8(96, 8), u8(3, 8), "e4m3")


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (gh.Quantize(X, "fp4"), "format: expected one of 'e4m3', 'e5m2', 'e2m1'"),
        (gh.Quantize(X, "e4m3", rounding="ceil"), "rounding: expected one of 'floor', 'rceil'"),
        (gh.Quantize(X, "e4m3", axis=2), "axis: expected an integer from -2 to 1"),
        (gh.Quantize(X, "e4m3", axis=0), "x: .* expected a multiple of 32 along axis 0"),
        (gh.Quantize(u8(2, 32), "e4m3"), "x: has type uint8"),
        (gh.Quantize(None, "e4m3"), "x: expected an array"),
        (gh.Quantize(X, "e4m3", out=u8(5, 96)), "out: expected a pair"),
        (gh.Quantize(X, "e2m1", out=(u8(5, 96), u8(5, 3))), r"elements: .* expected \(5, 48\)"),
        (gh.Quantize(X[:4, :64], "e4m3", out=(FP8, u8(4, 2))), "elements: has type float8_e5m2"),
        (gh.Quantize(X[:4, :64], "e5m2", out=(FP8, FP8.view("u1")[:, :2])), "shares memory"),
        (gh.Dequantize(u8(4, 64), u8(4, 2)), "format: expected one of"),
        (gh.Dequantize(FP8, u8(4, 2), "e4m3"), "format: is 'e4m3'; expected 'e5m2'"),
        (gh.Dequantize(FP8, None), "scales: expected an array"),
        (gh.Dequantize(FP8, u8(4, 4)), r"scales: has shape \(4, 4\); expected \(4, 2\)"),
        (gh.Dequantize(FP8, u8(8)), r"scales: has shape \(8,\); expected \(4, 2\)"),
        (gh.Dequantize(FP8, X[:4, :2]), "scales: has type float32"),
        (gh.Dequantize(u8(4, 64), u8(4, 2), "e2m1"), r"scales: .* expected \(4, 4\)"),
        (gh.Dequantize(u8(4, 40), u8(4, 1), "e4m3"), "elements: .* expected whole blocks"),
        (gh.Dequantize(X, u8(5, 3), "e4m3"), "elements: has type float32"),
        (gh.Dequantize(FP8, u8(4, 2), out_dtype="int32"), "out_dtype: has type int32"),
        (gh.Dequantize(FP8, u8(4, 2), out=X), r"out: .* expected \(4, 64\)"),
        (gh.Gemm(X, gh.Dequantize(u8(96, 32), u8(96, 1), "e4m3")), "b_scales: .* along K"),
        (gh.Gemm(B, X), "a_scales: .* expected them along K, which is axis 1"),
        (gh.Gemm(X[:, :64], B), r"b: has shape \(96, 8\); expected \(..., 64, N\)"),
        (gh.Gemm(X.astype(float), B), "a: has type float64"),
        (gh.Gemm(X, B.replacing({"out": X})), r"b_out: .* expected \(96, 8\)"),
        (gh.GroupedGemm(X, B, OFFSETS), r"w: has shape \(96, 8\); expected \(E, 96, N\)"),
        (gh.GatherGemm(B, X), "a: expected a NumPy.* got Dequantize"),
        (gh.Gemv(X, B), "x: expected a NumPy.* got Dequantize"),
    ],
)
def test_what_makes_no_sense(op, message):
    with pytest.raises(gh.OpError, match=message):
        gh.run(op)


def test_a_materialised_factor_is_guarded_on_cached_calls_too():
    x, c, other = np.zeros((3, 96, 96), "float32")
    w = weights(x)
    gh.run(gh.Gemm(x, w.replacing({"out": other}), c=c))
    with pytest.raises(
        gh.OpError, match=r"b_out: shares memory with c; it must be disjoint from it$"
    ):
        gh.run(gh.Gemm(x, w.replacing({"out": c}), c=c))


OPS = {
    "quantize": lambda: gh.Quantize(X, "e4m3"),
    "dequantize": weights,
    "gemm": lambda: gh.Gemm(X, weights()),
    "materialised": lambda: gh.Gemm(X, weights(out=np.empty((3, 96, 40), "float16"))),
    "grouped": lambda: gh.GroupedGemm(X, weights(), OFFSETS),
    "gather": lambda: gh.GatherGemm(X, weights(), b_index=np.array([2, 0])),
}


@pytest.mark.parametrize("name", OPS)
def test_calls_are_cached_and_plans_agree(name, monkeypatch):
    first, second = OPS[name](), OPS[name]()
    second = second.replacing(first.arrays())
    expected = gh.run(first)
    monkeypatch.setattr(running, "_run_uncached", None)
    np.testing.assert_equal(gh.run(second), expected)
    np.testing.assert_equal(gh.plan(second)(), expected)


def test_a_plan_quantises_and_then_multiplies():
    x, out, w = X.copy(), (u8(5, 96), u8(5, 3)), weights()
    product = gh.Gemm(gh.Dequantize(*out, "e4m3"), w)
    step = gh.plan(gh.Quantize(x, "e4m3", out=out), product)
    assert not out[0].any()
    once = step().copy()
    x *= 2
    np.testing.assert_array_equal(step(), 2 * once)


def test_a_candidate_must_declare_mx():
    refused = gh.explain(OPS["gemm"](), arch="sm_90").refused
    assert refused["nvidia.simt"] == "does not handle float4_e2m1fn, mx"


def test_a_batch_with_one_b_stacks_its_codes_and_scales():
    a = gh.Dequantize(gh.spec((7, 5, 12), "uint32"), gh.spec((7, 5, 3), "uint8"), "e2m1")
    p = Operands(gh.Gemm(a, B), allow_specs=True).problem.stacked()
    assert (p.batch, p.m, p.k) == ((), 35, 96)
    assert [(x.rows, x.columns, x.row_stride) for x in p.a_encoded.parts] == [
        (35, 12, 12),
        (35, 3, 3),
    ]
    shared_codes = gh.spec((7, 96, 8), "uint8", (0, 8, 1))
    b = gh.Dequantize(shared_codes, gh.spec((7, 3, 8), "uint8"), "e4m3")
    assert Operands(gh.Gemm(a, b), allow_specs=True).problem.stacked().batch == (7,)


def test_the_cpu_never_expands_all_the_weights():
    op = gh.Gemm(
        np.ones((1, 4096), "float32"), gh.Dequantize(u8(4096, 2048).T, u8(4096, 128).T, "e2m1")
    )
    gh.run(op)
    tracemalloc.start()
    gh.run(op)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 / 2
