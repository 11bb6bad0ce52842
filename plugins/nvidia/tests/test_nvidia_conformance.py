from contextlib import contextmanager

import pytest
from hypothesis import given, settings

import glasshost as gh
from glass_nvidia.testing import mock_device
from glasshost import verify
from glasshost.testing.helpers import assert_sample_conforms, check_op, one_in, sample, thinned
from glasshost.testing.strategies import products

CASES = verify.cases(huge=False)
# The emulator cannot run them.
IDLE = [x.name for x in gh.candidates() if {"cuBLASDx", "wgmma"} & set(x.needs)]


@contextmanager
def quick_mock(arch):
    with mock_device(arch) as device:
        device.card.compiles_one_in = one_in(16)
        yield device


@pytest.mark.parametrize("part", range(2))
def test_an_eighth_of_the_cases_on_sm_90_without_wgmma_or_cublasdx(part):
    with quick_mock("sm_90") as device:
        assert_sample_conforms(device, sample(8)[part::2], IDLE, variants=False)


def test_every_variant_on_a_sample():
    with quick_mock("sm_90") as device:
        assert_sample_conforms(device, sample(100, 3), IDLE, candidate="nvidia")


# Turing has no asynchronous copies and little shared memory; Ampere has its own float64 atom.
@pytest.mark.parametrize(("arch", "first"), thinned([("sm_75", 0), ("sm_80", 4), ("sm_120", 8)], 3))
def test_a_sample_on_other_architectures(arch, first):
    doubles = [x for x in CASES if "64x64x64 batch 3 float64" in x.name]
    with quick_mock(arch) as device:
        idle = [*IDLE, "nvidia.cublaslt_fp8"]  # It is for sm_90 alone.
        assert_sample_conforms(device, sample(110, first) + doubles, idle, variants=False)


@settings(max_examples=15)
@given(products())
def test_any_shape_strides_and_types(op):
    with quick_mock("sm_90") as device:
        check_op(op, device)
