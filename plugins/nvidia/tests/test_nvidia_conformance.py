import pytest
from hypothesis import given, settings

from glass_nvidia.testing import mock_device
from glasshost import verify
from glasshost.testing.helpers import assert_conforms, check_op
from glasshost.testing.strategies import products

CASES = verify.cases(huge=False)
# A sample needs it, since `nvidia.cublaslt_mx` takes no other small case.
TALL_MX = [x for x in CASES if x.name.startswith("mx 131x")]


def test_the_whole_suite_on_hopper(hopper):
    assert_conforms(verify.check(hopper, only=CASES, variants=False))


def test_every_variant_on_a_sample(hopper):
    assert_conforms(verify.check(hopper, candidate="nvidia", only=[*CASES[::18], *TALL_MX]))


# Turing has no asynchronous copies and little shared memory; Ampere has its own float64 atom.
@pytest.mark.parametrize(("arch", "first"), [("sm_75", 0), ("sm_80", 4), ("sm_120", 8)])
def test_a_sample_on_other_architectures(arch, first):
    sample = [
        x for i, x in enumerate(CASES) if i % 26 == first or "64x64x64 batch 3 float64" in x.name
    ]
    with mock_device(arch) as device:
        assert_conforms(verify.check(device, only=[*sample, *TALL_MX], variants=False))


@settings(max_examples=15)
@given(products())
def test_any_shape_strides_and_types(hopper, op):
    check_op(op, hopper)
