import mlx.core as mx
import numpy as np
import pytest
from hypothesis import assume, given, settings

import glasshost as gh
from glass_apple.architectures import Metal
from glass_apple.testing import mock_device
from glasshost import verify
from glasshost.dispatch import forget_decisions
from glasshost.testing.helpers import (
    assert_conforms,
    assert_sample_conforms,
    check_op,
    sample,
    sample_for_atoms,
    thinned,
)
from glasshost.testing.strategies import products, sparse_products

CASES = verify.cases(huge=False)


def test_a_large_sample_on_both_atoms(m5):
    report = assert_sample_conforms(m5, sample_for_atoms(2), variants=False)
    assert set(report.skipped.values()) <= {"metal has no float64"}


def test_float64_cases_are_skipped_with_the_reason(m5):
    cases = [x for x in CASES if x.name.startswith("sums") and x.name.endswith("float64")]
    report = verify.check(m5, only=cases, variants=False)
    assert report.skipped == {x.name: "metal has no float64" for x in cases}


@pytest.mark.parametrize(
    ("arch", "first"), thinned([("applegpu_g13g", 0), ("applegpu_g15s", 6)], 2)
)
def test_a_sample_on_chips_without_nax(arch, first):
    with mock_device(arch) as device:
        assert_sample_conforms(device, sample(110, first), ["apple.tiled_nax"], variants=False)


def test_the_whole_suite_on_mlxs_own_operations_without_nax(m3):
    assert_conforms(verify.check(m3, candidate="apple.mlx", only=CASES, variants=False))


def test_every_variant_on_a_sample(m5):
    assert_sample_conforms(m5, sample(120, 2), candidate="apple")


@pytest.mark.parametrize(
    ("candidate", "dtype", "tiles"),
    [
        ("apple.tiled", "float32", "64x64x16 64x32x16 32x32x16 16x32x32"),
        ("apple.tiled", "bfloat16", "64x64x32 64x32x32 32x32x32 16x32x64"),
        ("apple.tiled_nax", "float16", "64x128x32 64x64x32 32x64x32 16x64x32"),
    ],
)
def test_every_tile(m5, candidate, dtype, tiles):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((n, 88)).astype(dtype) for n in (72, 136))
    for tile in tiles.split():
        check_op(gh.Gemm(a, b.T), m5, f"{candidate}:tile={tile}")


def test_nax_takes_float32_as_tf32_when_asked(m5):
    a = np.random.default_rng(0).integers(-4, 5, (70, 70)).astype("float32")
    with gh.options(precision="fast"):
        result = gh.run(
            gh.Gemm(a * np.float32(1 + 2**-14), a), device=m5, candidate="apple.tiled_nax"
        )
    np.testing.assert_array_equal(result, a @ a)


@settings(max_examples=12)
@given(products())
def test_any_shape_strides_and_types(m5, op):
    assume("float64" not in (op.a.dtype.name, op.out_dtype))
    check_op(op, m5)
    check_op(op, m5, "apple.mlx")


@settings(max_examples=6)
@given(sparse_products())
def test_any_sparse_product_on_our_kernels(m5, op):
    assume("float64" not in (op.a.dtype.name, op.out_dtype))
    check_op(op, m5, f"apple.{type(op).__name__.removesuffix('Gemm').lower()}")


def test_a_launch_too_long_for_one_row_of_the_grid(m3, monkeypatch):
    monkeypatch.setattr(Metal, "blocks_per_row", 3)
    forget_decisions()
    a = np.random.default_rng(0).standard_normal((1000, 4, 4)).astype("float32")
    check_op(gh.Gemm(a, a), m3, "apple.simt")
    assert m3.metal.history[-1].grid[1] > 1


def test_our_erfc_over_the_whole_range_of_gelu(m3):
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, 1e30, np.inf, np.nan]])
    op = gh.Gemv(x.astype("float32")[:, None], np.ones(1, "float32"), activation="gelu")
    for candidate in ("apple.simt", "apple.mlx"):
        check_op(op, m3, candidate)


def test_a_sample_on_mlx_arrays():
    with mock_device("applegpu_g17s", macos="27.0") as device:
        assert_sample_conforms(device, sample(40, 5), arrays="mlx", variants=False)
        with pytest.raises(gh.OpError, match="arrays: expected one of glasshost, numpy, mlx"):
            verify.check(device, arrays="torch")


def test_our_arrays_and_mlxs_get_the_same_kernel(m3):
    a = np.ones((128, 128), "float16")
    for x in (gh.to_device(a, m3), mx.array(a)):
        gh.to_device(gh.run(gh.Gemm(x, x), candidate="apple.tiled"), "cpu")
    assert len({launch.source for launch in m3.metal.history}) == 1
