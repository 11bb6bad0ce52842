"""Each row of the manual's table of checkpoints, against the library that writes that layout."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import glasshost as gh

N, K = 200, 384
W = torch.randn(N, K, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 0, K)
RANDOM = np.random.default_rng(0)


def compressed(preset, format, block, dtype):
    """The tensors that compressed-tensors stores for `W`, and its own dequantisation of them."""
    scheme, w = preset_name_to_scheme(preset, ["Linear"]), W.to(dtype)
    padded = torch.nn.functional.pad(w, (0, 0, 0, -N % block[0]))
    blocks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    state = {"weight": w}
    if "NVFP4" in preset:
        state["weight_global_scale"] = generate_gparam(w.min().float(), w.max().float())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, scheme.weights, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def assert_same(op, expected, **tolerance):
    """As weights `[K, N]`, alone and in a product."""
    values = gh.run(op.replacing({"out_dtype": expected.dtype}))
    torch.testing.assert_close(values.mT, expected, **({"rtol": 0, "atol": 0} | tolerance))
    torch.testing.assert_close(gh.run(gh.Gemm(torch.eye(values.shape[-2]), op)), gh.run(op))


each_type = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)


@each_type
@pytest.mark.parametrize(
    ("preset", "block"), [("FP8_BLOCK", (128, 128)), ("FP8_DYNAMIC", (1, K)), ("FP8", (N, K))]
)
def test_fp8(preset, block, dtype):
    x, expected = compressed(preset, "float-quantized", block, dtype)
    w, s = x["weight"], x["weight_scale"]
    assert_same(gh.Dequantize(w.T, s.T, "e4m3", block=block[::-1]), expected)


@each_type
def test_int8(dtype):
    x, expected = compressed("W8A8", "int-quantized", (1, K), dtype)
    assert_same(gh.Dequantize(x["weight"].T, x["weight_scale"].T, block=(K, 1)), expected)


@each_type
@pytest.mark.parametrize(("preset", "bits"), [("W4A16", 4), ("W8A16", 8), ("W4A16_ASYM", 4)])
def test_packed_integers(preset, bits, dtype):
    group = preset_name_to_scheme(preset, ["Linear"]).weights.group_size
    x, expected = compressed(preset, "pack-quantized", (1, group or K), dtype)
    w, s, z = x["weight_packed"], x["weight_scale"], x.get("weight_zero_point")
    assert (z is not None) == ("ASYM" in preset)
    op = gh.from_compressed_tensors(w, s, z, group_size=group, bits=bits)
    assert_same(op, expected)
    assert op.elements.data_ptr() == w.data_ptr()
    if z is None:
        given = {"block": (group or K, 1), "axis": -2, "zeros": 2 ** (bits - 1)}
        assert_same(gh.Dequantize(w.T, s.T, f"uint{bits}", **given), expected)


def test_nvfp4():
    """It divides each scale by the factor's inverse and rounds that, so the last bit may differ."""
    x, expected = compressed("NVFP4A16", "nvfp4-pack-quantized", (1, 16), torch.bfloat16)
    w, s, g = x["weight_packed"], x["weight_scale"], x["weight_global_scale"]
    for factor in (1 / g, 1 / g.item()):
        op = gh.Dequantize(w.T, s.T, "e2m1", block=(16, 1), axis=-2, factor=factor)
        assert_same(op, expected, rtol=2**-7)
        assert (expected != gh.run(op).bfloat16().T).float().mean() < 0.01


def test_mxfp4():
    x, expected = compressed("MXFP4A16", "mxfp4-pack-quantized", (1, 32), torch.bfloat16)
    assert_same(gh.Dequantize(x["weight_packed"].T, x["weight_scale"].T, "e2m1"), expected)


def words(*shape):
    return RANDOM.integers(-(2**31), 2**31, shape, "int32")


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_awq(convert):
    stored = words(2, K, N // 8), RANDOM.random((2, 3, N)).astype("float16"), words(2, 3, N // 8)
    op = gh.from_awq(*map(convert, stored), group_size=128)
    assert all(np.asarray(x).swapaxes(1, 2).flags.c_contiguous for x in op.arrays().values())
    for expert, values in enumerate(gh.run(op)):
        w, s, z = (torch.from_numpy(x[expert]) for x in stored)
        unpacked = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(w, z, 4), 4)
        codes, zeros = (x & 15 for x in unpacked)
        expected = (codes - zeros.repeat_interleave(128, 0)) * s.float().repeat_interleave(128, 0)
        np.testing.assert_array_equal(values, expected)


def gptq_words(values, bits, axis):
    """Lowest bits first, as a little-endian machine has them."""
    lines = np.moveaxis(values, axis, -1).astype("uint8")
    items = lines[..., ::2] | lines[..., 1::2] << 4 if bits == 4 else lines
    return np.moveaxis(np.ascontiguousarray(items).view("int32"), -1, axis).copy()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(("bits", "v2", "group"), [(4, False, 160), (8, False, -1), (4, True, 32)])
def test_gptq(convert, bits, v2, group):
    g_idx = np.arange(K) // (K if group == -1 else group)
    codes, zeros = (RANDOM.integers(0, 2**bits, (rows, N)) for rows in (K, g_idx[-1] + 1))
    zeros[0, :3], scales = (0, 0, 2**bits - 1), RANDOM.random(zeros.shape).astype("float16")
    # GPTQModel writes the first format so, and lets a zero point of 0 borrow from its neighbour.
    qzeros = gptq_words(zeros, bits, 1) - (0 if v2 else {4: 0x11111111, 8: 0x01010101}[bits])
    stored = gptq_words(codes, bits, 0), scales, qzeros, g_idx
    op = gh.from_gptq(*map(convert, stored), group_size=group, bits=bits, v2=v2)
    np.testing.assert_array_equal(gh.run(op), (codes - zeros[g_idx]) * scales[g_idx])
    assert np.asarray(op.elements).T.flags.c_contiguous


SCALES = np.ones((2, 16), "float16")


def test_symmetric_gptq_needs_no_array_of_zeros():
    qzeros = np.full((2, 2), 0x77777777, "int32")
    assert gh.from_gptq(words(8, 16), SCALES, qzeros, group_size=32).zeros == 8


@pytest.mark.parametrize(
    ("convert", "arrays", "options", "message"),
    [
        (gh.from_awq, (words(64, 2), SCALES.T, words(2, 2)), {}, r"scales: .* expected \(2, 16\)"),
        (gh.from_awq, (words(8, 16), SCALES, words(2, 2)), {}, "holds 8 inputs by 128 outputs"),
        (gh.from_awq, (words(64, 2), SCALES, None), {}, "qzeros: expected a NumPy array or"),
        (gh.from_awq, (words(60, 2), SCALES, words(2, 2)), {}, "qweight: .* multiple of 8"),
        (gh.from_awq, (SCALES, SCALES, words(2, 2)), {}, "qweight: is float16"),
        (gh.from_gptq, (words(8, 16), SCALES, words(2, 16)), {}, r"qzeros: .* expected \(2, 2\)"),
        (gh.from_gptq, (words(8, 16), SCALES, words(2, 2)), {"bits": 3}, "bits: expected one of"),
        (gh.from_gptq, (words(8, 16), SCALES, words(2, 2), np.arange(64) % 2), {}, "desc_act"),
        (gh.from_compressed_tensors, (words(16, 8), SCALES.T), {"group_size": 0}, "group_size:"),
        (gh.from_compressed_tensors, (words(16, 8), SCALES.T, words(16, 2)), {}, r"\(2, 2\)"),
    ],
)
def test_a_conversion_says_what_it_expected(convert, arrays, options, message):
    with pytest.raises(gh.OpError, match=message):
        convert(*arrays, **{"group_size": 32} | options)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize(("bits", "group"), [(4, 64), (4, 32), (8, 128)])
def test_mlx_affine(bits, group, dtype):
    w, s, b = mx.quantize(mx.array(W.numpy()).astype(dtype), group, bits)
    op = gh.Dequantize(w.T, s.T, f"uint{bits}", block=(group, 1), axis=-2, biases=b.T)
    assert (s < 0).any()
    wide = s.astype(mx.float32), b.astype(mx.float32)
    np.testing.assert_array_equal(gh.run(op).T, mx.dequantize(w, *wide, group, bits))
    assert mx.array_equal(gh.run(op.replacing({"out_dtype": dtype})), gh.run(op).astype(dtype))
    # In a 16-bit type, MLX rounds the product before it adds the bias.
    product = gh.run(op.replacing({"biases": None, "out_dtype": dtype})).T
    assert mx.array_equal(product + mx.repeat(b, group, 1), mx.dequantize(w, s, b, group, bits))

    x = mx.array(RANDOM.standard_normal((3, K), "float32"))
    expected = mx.quantized_matmul(x, w, *wide, group_size=group, bits=bits)
    np.testing.assert_allclose(gh.run(gh.Gemm(x, op)), expected, atol=1e-4)


@pytest.mark.parametrize("has_global_scale", [False, True])
def test_mlx_nvfp4(has_global_scale):
    values = mx.array(W.numpy())
    given = {"mode": "nvfp4", "global_scale": abs(values).max() if has_global_scale else None}
    w, s = mx.quantize(values, **given)
    factor = given["global_scale"] / 2688 if has_global_scale else None
    op = gh.Dequantize(w.T, mx.from_fp8(s).T, "e2m1", block=(16, 1), axis=-2, factor=factor)
    expected = mx.dequantize(w, s, dtype=mx.float32, **given)
    np.testing.assert_allclose(gh.run(op).T, expected, rtol=2**-22 * has_global_scale)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_block_fp8_is_what_compressed_tensors_makes(block):
    elements, scales = gh.run(gh.Quantize(W, "e4m3", block=block))
    if block == (128, 128):
        x, _ = compressed("FP8_BLOCK", "float-quantized", block, torch.float32)
        assert torch.equal(scales, x["weight_scale"])
        assert torch.equal(elements, x["weight"].view(torch.uint8))
    steps = scales.repeat_interleave(block[0], 0)[:N].repeat_interleave(128, 1)
    expected = (W / steps).numpy().astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(elements, expected.view("uint8"))
