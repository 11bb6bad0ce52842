"""Block FP8 on both sides, on the FP8 matrix units."""

import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glass_amd.testing import mock_device
from glasshost.testing.helpers import check_op, planted_fault, thinned

OCP, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
SMALL_TILE = "amd.tiled:tile=32x32x128fp8"


@pytest.fixture(autouse=True)
def fast():
    with gh.options(precision="fast"):
        yield


def product(m, n, k, depth=128, **rest):
    random = np.random.default_rng(0)

    def factor(rows, height):
        x = random.standard_normal((rows, k)) * 10 ** random.uniform(-1, 1, (rows, 1))
        return gh.run(gh.Quantize(x.astype("float32"), "e4m3", block=(height, depth)))

    a = gh.Dequantize(*factor(m, 1), "e4m3", block=(1, depth))
    b = gh.Dequantize(*(x.T for x in factor(n, 128)), "e4m3", block=(depth, 128), **rest)
    return gh.Gemm(a, b)


def uses_fp8_units(op, arch):
    return gh.explain(op, arch=arch).knobs["tile"].endswith("fp8")


def test_it_is_chosen_only_where_it_is_allowed():
    op = product(256, 256, 256)
    assert all(uses_fp8_units(op, arch) for arch in ("gfx942", "gfx950", "gfx1250"))
    assert not uses_fp8_units(op, "gfx90a")
    assert not uses_fp8_units(product(256, 256, 256, depth=64), "gfx942")
    assert not uses_fp8_units(product(256, 256, 256, zeros=1), "gfx942")
    for option in ({"precision": "exact"}, {"batch_invariant": True}):
        with gh.options(**option):
            assert not uses_fp8_units(op, "gfx942")


def test_ragged_sides_and_unequal_scales():
    kinds = [("gfx942", "128x64", 272), ("gfx950", "32x32", 300), ("gfx1250", "128x64", 384)]
    for arch, tile, k in thinned(kinds, 3):
        with mock_device(arch) as device:
            device.trusted = True
            check_op(product(131, 140, k, factor=0.3), device, f"amd.tiled:tile={tile}x128fp8")


def every_code(b_type):
    """Each of a's codes times each of b's, and the exact result."""
    codes = np.zeros((256, 16), "uint8")
    codes[:, 5] = np.arange(256)
    scales = np.ones((1, 1), "float32")
    a, b = (codes.view(dtype) for dtype in (OCP, b_type))
    factors = (gh.Dequantize(x, scales, block=(256, 256)) for x in (a, b.T))
    return gh.Gemm(*factors), np.outer(a[:, 5].astype("float32"), b[:, 5].astype("float32"))


@pytest.mark.parametrize("b_type", [OCP, FNUZ])
def test_every_code_keeps_its_value_on_fnuz_units(mi300, b_type):
    op, expected = every_code(b_type)
    np.testing.assert_array_equal(gh.run(op, device=mi300, candidate=SMALL_TILE), expected)


def test_the_mock_shows_an_ocp_minus_zero_that_reaches_them(mi300):
    op, expected = every_code(OCP)
    with planted_fault("fp8_atoms.h", "word & (sizes + 0x7f7f7f7f) &", "word &"):
        result = gh.run(op, device=mi300, candidate=SMALL_TILE)
    assert np.isnan(result[0x80]).all()
    assert not np.isnan(expected[0x80]).all()
