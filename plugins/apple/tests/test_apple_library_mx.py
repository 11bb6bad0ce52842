"""`apple.mlx` on quantised operands."""

from unittest import mock

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import glasshost as gh

M3, M5 = "applegpu_g15s", "applegpu_g17g"


@pytest.fixture(autouse=True)
def fast():
    with gh.options(precision="fast"):
        yield


def spec(*batch, n=40, k=64, format="e2m1"):
    words = k // (8 if format == "e2m1" else 4)
    elements, scales = gh.spec((*batch, words, n), "uint32"), gh.spec((*batch, k // 32, n), "uint8")
    return gh.Dequantize(elements, scales, format)


def rows(*shape, k=64):
    return gh.spec((*shape, k), "bfloat16")


def grouped(k):
    return gh.GroupedGemm(rows(70, k=k), spec(3, k=k), gh.spec((4,), "int32"))


def integers(*shape, dtype="float32"):
    """Their products are exact, so every right candidate gives the same bits."""
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def weights(*shape, format="e2m1", storage="uint32"):
    """Stored [N, K], with unequal scales."""
    elements, scales = gh.run(gh.Quantize(integers(*shape), format))
    scales += np.arange(scales.size, dtype="uint8").reshape(scales.shape) % 3
    return gh.Dequantize(*(x.swapaxes(-1, -2) for x in (elements.view(storage), scales)), format)


@pytest.mark.parametrize(
    ("op", "arch", "algorithm"),
    [
        (gh.Gemm(rows(1), spec()), M3, "quantized_matmul"),
        (gh.Gemm(rows(5, 300), spec(format="e4m3")), M5, "quantized_matmul"),
        (gh.Gemm(rows(3), spec(2)), M3, "gather_qmm"),
        (gh.GatherGemm(rows(4, 1), spec(3), b_index=gh.spec((4,), "int32")), M3, "gather_qmm"),
        (grouped(96), M3, "gather_qmm_sorted"),
        (grouped(64), M5, "gather_qmm_sorted"),
        (grouped(96), M5, "gather_qmm"),
        (spec(), M3, "dequantize"),
    ],
)
def test_mlx_leads_under_fast_and_only_there(op, arch, algorithm):
    choice = gh.explain(op, arch=arch)
    assert (choice.candidate, choice.details["algorithm"]) == ("apple.mlx", algorithm)
    with gh.options(precision="exact"):
        choice = gh.explain(op, arch=arch)
    assert choice.candidate
    assert "scale byte 0" in choice.refused["apple.mlx"]


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (gh.Quantize(rows(3), "e4m3", rounding="rceil"), "other bytes"),
        (gh.Gemm(rows(3), spec(format="e5m2")), "float8_e5m2"),
        (
            gh.Gemm(
                gh.Dequantize(gh.spec((3, 64), "uint8"), gh.spec((3, 2), "uint8"), "e4m3"), spec()
            ),
            "only as b",
        ),
        (gh.Gemm(rows(2**16), spec(n=2**15)), "32-bit offsets"),
    ],
)
def test_what_mlx_lacks_is_refused(op, reason):
    assert reason in gh.explain(op, arch=M3).refused["apple.mlx"]


def test_misaligned_rows_are_refused(m3):
    x = gh.to_device(integers(1, 68), m3)[:, 1:65]
    b = weights(8, 64)
    op = gh.Gemm(x, b.replacing({name: gh.to_device(y, m3) for name, y in b.arrays().items()}))
    assert "misaligned" in gh.explain(op).refused["apple.mlx"]


def scaled(x, exponent):
    return x.replacing({"scales": (x.scales.astype(int) + exponent).astype("uint8")})


def affine(*shape, bits=4, **rest):
    """With MLX's own codes, but terms that keep every product exact."""
    words = np.array(mx.quantize(mx.array(integers(*shape)), 64, bits)[0])
    scales, biases = (integers(*shape[:-1], shape[-1] // 64, dtype="float16").mT for _ in "sb")
    kind = {"block": (64, 1), "axis": -2, "biases": 3 - biases, **rest}
    return gh.Dequantize(words.mT, scales, f"uint{bits}", **kind)


_INDEX, _OFFSETS = np.array([2, -1, 0, 2]), np.array([1, 1, 4, 6])
_HALF = {"dtype": "float16"}

OPS = {
    "plain": lambda: gh.Gemm(integers(3, 96, **_HALF), weights(5, 96)),
    "epilogue": lambda: gh.Gemm(
        integers(2, 3, 64, **_HALF),
        weights(1, 1, 5, 64, format="e4m3", storage="uint8"),
        c=integers(3, 5),
        bias=integers(5),
        alpha=0.5,
        activation="relu",
    ),
    "batch": lambda: gh.Gemm(integers(2, 1, 3, 32), weights(4, 5, 32, storage="uint8")),
    "batch of b": lambda: gh.Gemm(integers(3, 32), weights(4, 5, 32)),
    "no depth": lambda: gh.Gemm(integers(3, 0), weights(5, 0), bias=integers(5)),
    "gather": lambda: gh.GatherGemm(
        integers(4, 2, 64, **_HALF), weights(3, 5, 64), b_index=_INDEX, bias=integers(3, 5)
    ),
    "gather of a": lambda: gh.GatherGemm(integers(3, 2, 64), weights(5, 64), a_index=_INDEX),
    "grouped": lambda: gh.GroupedGemm(integers(7, 64), weights(3, 5, 64, format="e4m3"), _OFFSETS),
    "outside float16": lambda: gh.Gemm(
        integers(3, 64, **_HALF) * 2**12, scaled(weights(5, 64), -26)
    ),
    "affine": lambda: gh.Gemm(integers(2, 3, 128, **_HALF), affine(5, 128)),
    "affine grouped": lambda: gh.GroupedGemm(
        integers(7, 128), affine(3, 5, 128, bits=8, factor=np.float32([1, 2, 4])), _OFFSETS
    ),
    "dequantize": lambda: weights(2, 5, 64),
    "dequantize a vector": lambda: gh.Dequantize(
        *gh.run(gh.Quantize(integers(64), "e4m3")), "e4m3"
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_the_results_are_the_cpus(m3, name):
    op = OPS[name]()
    expected, arrays = gh.run(op), op.arrays()
    np.testing.assert_array_equal(gh.run(op, device=m3, candidate="apple.mlx"), expected)

    @mx.compile  # It raises if anything is evaluated.
    def lazily(*inputs):
        return gh.run(op.replacing(dict(zip(arrays, inputs, strict=True))), candidate="apple.mlx")

    np.testing.assert_array_equal(lazily(*map(mx.array, arrays.values())), expected, strict=True)


@pytest.mark.parametrize("factor", [None, 0.375, np.float32([1, 2, 3])], ids=np.shape)
def test_nvfp4_needs_no_fast_and_mlx_packs_it_as_we_read_it(m5, factor):
    words, scales = mx.quantize(mx.array(integers(3, 8, 64)), mode="nvfp4")
    values = np.array(mx.dequantize(words, scales, mode="nvfp4", dtype=mx.float32)).mT
    stored = np.array(words).mT, np.array(scales).view(ml_dtypes.float8_e4m3fn).mT
    b = gh.Dequantize(*stored, "e2m1", block=(16, 1), axis=-2, factor=factor)
    x, factors = (
        integers(3, 2, 64, **_HALF),
        np.reshape(1 if factor is None else factor, (-1, 1, 1)),
    )
    with gh.options(precision="exact"):
        result = gh.run(gh.Gemm(x, b), device=m5, candidate="apple.mlx")
        assert "TF32" in gh.explain(gh.Gemm(x.astype("f4"), b), device=m5).refused["apple.mlx"]
    np.testing.assert_array_equal(result, (x @ values * factors).astype("float16"))


def test_affine_weights_need_fast_and_other_layouts_are_refused():
    def refusal(b):
        return gh.explain(gh.Gemm(integers(3, 128), b), arch=M3).refused.get("apple.mlx")

    assert refusal(affine(5, 128)) is None
    assert "reads only" in refusal(affine(5, 128, zeros=8))
    with gh.options(precision="exact"):
        assert "Inf into NaN" in refusal(affine(5, 128))


@pytest.mark.parametrize("function", ["quantized_matmul", "gather_qmm"])
def test_mlxs_own_weights_reach_it_uncopied(m3, function):
    is_dense = function == "quantized_matmul"
    stored = mx.quantize(mx.array(integers(*[3] * (not is_dense), 8, 64)), mode="mxfp4")
    x, b = mx.array(integers(7, 64)), gh.Dequantize(*(y.swapaxes(-1, -2) for y in stored), "e2m1")
    op = gh.Gemm(x, b) if is_dense else gh.GroupedGemm(x, b, mx.array(_OFFSETS))
    with mock.patch.object(mx, function, wraps=getattr(mx, function)) as call:
        mx.eval(gh.run(op))
    for given, own in zip(call.call_args.args[1:], stored, strict=True):
        assert np.asarray(given).flags.c_contiguous
        assert np.shares_memory(np.asarray(given), np.asarray(own))
    assert not m3.metal.history


def test_our_kernels_read_lazy_transposed_weights_where_they_lie(m3):
    mx.random.seed(0)
    x, (w, s) = mx.random.normal((5, 96)), mx.quantize(mx.random.normal((3, 40, 96)), mode="mxfp4")
    wide = mx.dequantize(w, s, mode="mxfp4", dtype=mx.float32).swapaxes(1, 2)
    w, s, offsets = w.swapaxes(1, 2), s.swapaxes(1, 2), mx.array([0, 0, 0, 5])
    for op in (
        gh.Gemm(x, gh.Dequantize(w[2], s[2], "e2m1")),
        gh.GroupedGemm(x, gh.Dequantize(w, s, "e2m1"), offsets),
    ):
        with gh.options(precision="exact"):
            assert mx.allclose(gh.run(op), x @ wide[2], atol=1e-4)
            (copies,) = gh.explain(op).copies
        assert set(copies.partition(":")[0].split(", ")) <= {"a", "x", "offsets"}
