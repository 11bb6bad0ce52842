from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings

import glasshost as gh
from glass_amd.architectures import Hip
from glass_amd.testing import mock_device
from glasshost import verify
from glasshost.dispatch import forget_decisions
from glasshost.ops.attention.cases.paging import paged
from glasshost.testing.helpers import (
    assert_sample_conforms,
    check_op,
    one_in,
    sample,
    sample_for_atoms,
    thinned,
)
from glasshost.testing.strategies import products

CASES = verify.cases(huge=False)
DENSE_PIPE, D256_DECODE = "amd.attention_gfx942_dense_pipe", "amd.attention_d256_decode"


@contextmanager
def quick_mock(arch):
    with mock_device(arch) as device:
        device.card.compiles_one_in = one_in(16)
        yield device


def test_a_large_sample_on_gfx942():
    with quick_mock("gfx942") as device:
        assert_sample_conforms(device, sample_for_atoms(0), variants=False)


def test_every_variant_with_64_lanes():
    with quick_mock("gfx942") as device:
        assert_sample_conforms(device, sample(120, 5), candidate="amd")


@pytest.mark.parametrize(
    ("arch", "first", "idle"),
    [("gfx950", 0, [DENSE_PIPE]), ("gfx1250", 1, [DENSE_PIPE, D256_DECODE])],
)
def test_a_sample_that_reaches_the_other_atoms(arch, first, idle):
    sixteen_bit = [x for x in CASES if x.name.endswith("float16") and "gemv" not in x.name]
    with quick_mock(arch) as device:
        assert_sample_conforms(device, sample(17, first, sixteen_bit), idle, variants=False)


@pytest.mark.parametrize(("arch", "first"), thinned([("gfx90a", 2), ("gfx1100", 6)], 2))
def test_a_sample_on_other_architectures(arch, first):
    with quick_mock(arch) as device:
        assert_sample_conforms(
            device, sample(110, first), [DENSE_PIPE, D256_DECODE], variants=False
        )


@settings(max_examples=10)
@given(products())
def test_any_shape_strides_and_types(op):
    with quick_mock("gfx942") as device:
        check_op(op, device)


def test_a_launch_too_long_for_one_row_of_the_grid(mi300, monkeypatch):
    monkeypatch.setattr(Hip, "blocks_per_row", 3)
    forget_decisions()
    a = np.random.default_rng(0).standard_normal((1000, 4, 4)).astype("float32")
    check_op(gh.Gemm(a, a), mi300, "amd.simt")


def test_small_float16_weights_stay_normal_where_subnormals_are_flushed():
    keys = np.where(np.arange(2000) == 0, 0, -11).reshape(-1, 1, 1) * (np.arange(64) == 0)
    op = paged([(1, 2000)], lambda _: 1, lambda _: keys, lambda _: 1, scale=1)
    with mock_device("gfx90a") as device:
        device.trusted = True
        result = gh.run(op, device=device, candidate="amd:path=2d")
    np.testing.assert_allclose(result, 1, atol=1e-3)
