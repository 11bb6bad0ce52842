import numpy as np
import pytest
from hypothesis import given, settings

import glasshost as gh
from glass_amd.architectures import Hip
from glass_amd.testing import mock_device
from glasshost import verify
from glasshost.dispatch import forget_decisions
from glasshost.testing.helpers import assert_conforms, check_op, planted_fault
from glasshost.testing.strategies import products
from glasshost.verify.paging import paged

CASES = verify.cases(huge=False)


def test_the_whole_suite_on_gfx942(mi300):
    assert_conforms(verify.check(mi300, only=CASES, variants=False))


def test_every_variant_with_64_lanes(mi300):
    assert_conforms(verify.check(mi300, candidate="amd", only=CASES[::18]))


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_a_sample_that_reaches_the_other_atoms(arch):
    sixteen_bit = [x for x in CASES if x.name.endswith("float16") and "gemv" not in x.name]
    with mock_device(arch) as device:
        assert_conforms(verify.check(device, only=sixteen_bit[::3], variants=False))


@pytest.mark.parametrize(("arch", "first"), [("gfx90a", 0), ("gfx1100", 6)])
def test_a_sample_on_other_architectures(arch, first):
    with mock_device(arch) as device:
        assert_conforms(verify.check(device, only=CASES[first::26], variants=False))


@settings(max_examples=10)
@given(products())
def test_any_shape_strides_and_types(mi300, op):
    check_op(op, mi300)


def test_a_launch_too_long_for_one_row_of_the_grid(mi300, monkeypatch):
    monkeypatch.setattr(Hip, "blocks_per_row", 3)
    forget_decisions()
    a = np.random.default_rng(0).standard_normal((1000, 4, 4)).astype("float32")
    check_op(gh.Gemm(a, a), mi300, "amd.simt")


def test_small_float16_weights_stay_normal_where_subnormals_are_flushed():
    keys = np.where(np.arange(2000) == 0, 0, -11).reshape(-1, 1, 1) * (np.arange(64) == 0)
    op = paged([(1, 2000)], lambda _: 1, lambda _: keys, lambda _: 1, scale=1)
    sound = "T(sums[k / kN * kSums + e])"
    flushing = f"sums[k / kN * kSums + e] < 0x1p-14f ? T(0.0f) : {sound}"
    with mock_device("gfx90a") as device, planted_fault("atoms.h", sound, flushing):
        device.trusted = True
        result = gh.run(op, device=device, candidate="amd:path=2d")
    np.testing.assert_allclose(result, 1, atol=1e-3)
