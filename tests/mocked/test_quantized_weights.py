"""Quantised weights in the portable kernels, against float64 products of the CPU's values."""

import importlib
import itertools

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import glasshost as gh
from glasshost.testing.helpers import launches_for, one_in, thinned

BFLOAT16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
ARCHITECTURES = {"nvidia": "sm_80", "amd": "gfx942", "apple": "applegpu_g15s"}
BITS = {"e4m3": 8, "e5m2": 8, "e2m1": 4, "uint4": 4, "uint8": 8, "int8": 8}
ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 0}


@pytest.fixture(params=ARCHITECTURES)
def vendor(request):
    return request.param


@pytest.fixture
def device(vendor):
    with mocked(vendor, ARCHITECTURES[vendor]) as device:
        device.trusted = True
        if vendor != "apple":
            device.card.compiles_one_in = one_in(16)
        yield device


def mocked(vendor, arch):
    return importlib.import_module(f"glass_{vendor}.testing").mock_device(arch)


def weights(
    shape,
    format,
    block,
    scales="float32",
    item="uint8",
    axis=-2,
    stored_as_nk=True,
    size=0.01,
    **extras,
):
    """[..., K, N]. An extra that is given as a type is an array."""
    random, (*batch, k, n) = np.random.default_rng(shape), shape
    count = 8 * np.dtype(item).itemsize // BITS[format]
    stored = (*batch, *((k // count, n) if axis == -2 else (k, n // count)))
    blocks = (*batch, -(-k // block[0]), -(-n // block[1]))
    codes = random.integers(0, 256, (*stored[:-1], stored[-1] * np.dtype(item).itemsize), "uint8")
    if format in ("e4m3", "e5m2"):
        codes[codes & 0x7C == 0x7C] = 0x80
    sizes = size * random.uniform(1, 4, blocks)
    if scales == "uint8":
        own = (np.log2(sizes) + 127).astype("uint8")
    else:
        own = (sizes * random.choice([-1, 1], blocks)).astype(scales)
    if isinstance(kind := extras.get("zeros"), str):
        extras["zeros"] = random.uniform(0, 16, blocks).astype(kind)
    if kind := extras.get("biases"):
        extras["biases"] = (-7.3 * own.astype("float32")).astype(kind)
    if extras.get("factor") == "float32":
        extras["factor"] = random.uniform(1, 3, batch).astype("float32")

    def ordered(x):
        return np.ascontiguousarray(x.mT).mT if stored_as_nk and np.ndim(x) == len(shape) else x

    extras = {name: ordered(x) for name, x in extras.items()}
    return gh.Dequantize(
        ordered(codes.view(item)), ordered(own), format, block=block, axis=axis, **extras
    )


def transposed(x):
    parts = {name: getattr(x, name) for name in ("zeros", "biases", "factor")}
    parts = {name: y.mT if np.ndim(y) == x.scales.ndim else y for name, y in parts.items()}
    return gh.Dequantize(
        x.elements.mT, x.scales.mT, x.format, block=x.block[::-1], axis=-3 - x.axis, **parts
    )


def normal(*shape, dtype):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_product(result, a, b, dtype, roundoff=None):
    a, b = (gh.run(x) if isinstance(x, gh.Dequantize) else x for x in (a, b))
    a, b = a.astype("float64"), b.astype("float64")
    roundoff = 1.05 * ROUNDOFF[dtype] if roundoff is None else roundoff
    bound = (roundoff + 2.0**-19) * (abs(a) @ abs(b))
    assert (abs(result - a @ b) <= bound).all(), np.max(abs(result - a @ b) / bound)


# The depth, and the arguments of `weights`.
LAYOUTS = {
    "w4a16": (288, "uint4", (128, 1), {"scales": BFLOAT16, "item": "int32", "zeros": 8}),
    "affine": (128, "uint4", (64, 1), {"scales": "float16", "item": "uint32", "biases": "float16"}),
    "nvfp4": (96, "e2m1", (16, 1), {"scales": E4M3, "size": 1, "factor": 0.003}),
    "block_fp8": (300, "e4m3", (128, 128), {"size": 1e-4}),
    "packed_across": (
        70,
        "uint4",
        (32, 1),
        {"item": "int32", "axis": -1, "stored_as_nk": False, "zeros": "int8"},
    ),
    "odd_blocks": (90, "uint4", (7, 3), {"zeros": "float32", "factor": "float32"}),
    "by_channel": (75, "int8", (75, 1), {"item": "int8", "stored_as_nk": False}),
    "powers": (64, "e5m2", (16, 8), {"scales": "uint8", "size": 1e-6, "factor": "float32"}),
}


def layout(name, *batch, n=40):
    k, format, block, rest = LAYOUTS[name]
    return k, weights((*batch, k, n), format, block, **rest)


def some(vendor, items, stride):
    """The vendors share the items out."""
    return thinned(list(items), stride, list(ARCHITECTURES).index(vendor))


def test_dequantize_gives_the_cpus_bits(vendor, device):
    for name, dtype in some(vendor, zip(LAYOUTS, 3 * list(ROUNDOFF), strict=False), 8):
        _, w = layout(name, 2)
        for op in (w, transposed(w)):
            op.out_dtype = dtype
            result = gh.run(op, device=device, candidate=f"{vendor}.mx")
            np.testing.assert_array_equal(result.view("uint8"), gh.run(op).view("uint8"), name)


def test_gemm(vendor, device):
    for name, dtype in some(vendor, zip(LAYOUTS, 3 * list(ROUNDOFF), strict=False), 8):
        k, w = layout(name, n=136)
        x = normal(5, k, dtype=dtype)
        op = gh.Gemm(x, w, out_dtype="float32")
        assert_product(gh.run(op, device=device, candidate=f"{vendor}.tiled"), x, w, dtype)


def test_the_other_products(vendor, device):
    kinds = ["gemv", "as_a", "both", "grouped", "gather", "sorted"]
    pairs = zip(LAYOUTS, 4 * ["float16", "bfloat16"], strict=True)
    for (name, dtype), kind in some(vendor, itertools.product(pairs, kinds), 47):
        k, w = layout(name, 3)
        x, how = normal(3, 4, k, dtype=dtype), {"out_dtype": "float32"}
        values, picks = gh.run(w), np.array([2, 0, 2], "int32")

        def run(op, candidate):
            return gh.run(op, device=device, candidate=f"{vendor}.{candidate}")

        if kind == "gemv":
            result = run(gh.Gemv(transposed(w), x[:, 0], **how), "tiled")
            assert_product(result[:, None], x[:, :1], values, dtype)
        elif kind == "as_a":
            assert_product(run(gh.Gemm(transposed(w), x.mT, **how), "tiled").mT, x, values, dtype)
        elif kind == "both":
            result = run(gh.Gemm(transposed(w), w, **how), "tiled")
            assert_product(result, values.mT, values, dtype, 2.1 * ROUNDOFF["bfloat16"])
        elif kind == "grouped":
            offsets = np.arange(0, 13, 4, dtype="int32")
            result = run(gh.GroupedGemm(x.reshape(12, k), w, offsets, **how), "grouped")
            assert_product(result.reshape(3, 4, -1), x, values, dtype)
        else:
            x, picks = (x, picks) if kind == "sorted" else (x[:2], picks[:2])
            result = run(gh.GatherGemm(x, w, b_index=picks, **how), "gather")
            assert_product(result, x, values[picks], dtype)


def spread_out(format, block, scales):
    """Columns that are tiny, huge, both at once, and partly zeros under the least scale."""
    w = weights((128, 35), format, block, scales=scales, size=1)
    shifts = np.zeros(w.scales.shape, int)
    shifts[:, 0], shifts[:, 1], shifts[0, [2, 34]], shifts[0, 3] = -40, 30, -60, -120
    w.elements[: len(w.elements) // 4, 3] = 0
    w.scales[...] = w.scales + shifts if scales == "uint8" else np.ldexp(w.scales, shifts)
    return w


def test_weights_outside_float16s_range(vendor, device):
    kinds = [("e4m3", "uint8"), ("uint4", "float32"), ("e2m1", "uint8"), ("e4m3", "float32")]
    for format, scales in some(vendor, kinds, 4):
        w, x = spread_out(format, (32, 1), scales), normal(9, 128, dtype="float16")
        x[0, 32:] = 0  # This row meets only the first block.
        op = gh.Gemm(x, w, out_dtype="float32")
        result = gh.run(op, device=device, candidate=f"{vendor}.tiled")
        assert_product(result, x, w, "float16", 0 if scales == "uint8" else None)


def test_such_weights_as_a_and_among_sorted_rows(vendor, device):
    w, x = spread_out("e4m3", (32, 1), "uint8"), normal(4, 2, 128, dtype="float16")
    x[:, 0, 32:] = 0
    pool = gh.Dequantize(w.elements[None], w.scales[None], "e4m3")
    gather = gh.GatherGemm(x[::-1], pool, b_index=np.zeros(4, "int32"), out_dtype="float32")
    as_a = gh.Gemm(transposed(w), x.mT, out_dtype="float32")
    for op, candidate in some(vendor, [(gather, "gather"), (as_a, "tiled")], 2):
        result = gh.run(op, device=device, candidate=f"{vendor}.{candidate}")
        assert_product(result[::-1] if op is gather else result.mT, x, w, "float16", 0)


def test_matrix_units_that_flush_subnormals_lose_no_weight():
    w, x = spread_out("e4m3", (32, 1), "uint8"), np.eye(128, dtype="float16")[:16]
    w.scales[0, 4] -= 18
    with mocked("amd", "gfx90a") as device:
        device.trusted = True
        result = gh.run(gh.Gemm(x, w, out_dtype="float32"), device=device)
    np.testing.assert_array_equal(result, gh.run(w)[:16])


def test_quantize_gives_the_cpus_bytes(vendor, device):
    kinds = [
        ((1, 128), (5, 296), "bfloat16", "C"),
        ((128, 128), (2, 130, 136), "float32", "C"),
        ((3, 5), (10, 13), "float16", "C"),
        ((1, 128), (9, 200), "float32", "F"),
    ]
    for block, shape, dtype, order in some(vendor, kinds, 4):
        x = normal(*shape, dtype="float32")
        x[..., 0, :], x[..., 1, 0], x[..., 2, :], x[..., -1, -1] = 0, np.inf, 3e-39, -0.0
        op = gh.Quantize(np.asarray(x.astype(dtype), order=order), "e4m3", block=block)
        for ours, theirs in zip(gh.run(op, device=device), gh.run(op), strict=True):
            np.testing.assert_array_equal(ours.view("uint8"), theirs.view("uint8"))


def test_lazy_signed_codes_on_metal():
    k, w = layout("by_channel")
    x = normal(2, k, dtype="float32")
    lazy = w.replacing({name: mx.array(y.T.copy()).T for name, y in w.arrays().items()})
    with mocked("apple", ARCHITECTURES["apple"]) as device:
        device.trusted = True
        assert_product(np.array(gh.run(gh.Gemm(mx.array(x), lazy))), x, w, "float32")


def test_a_new_layer_size_or_block_or_factor_compiles_nothing():
    def kernels(k, n, group, factor):
        codes, scales = gh.spec((n, k // 8), "int32"), gh.spec((n, k // group), "bfloat16")
        w = gh.Dequantize(
            codes.mT, scales.mT, "uint4", block=(group, 1), axis=-2, zeros=8, factor=factor
        )
        op = gh.Gemm(gh.spec((16, k), "bfloat16"), w)
        return [x.kernel for x in launches_for(op, "gfx942", "amd.tiled:tile=16x64x128")]

    assert kernels(4096, 14336, 128, 2.0) == kernels(3584, 18944, 32, 0.3) != []
