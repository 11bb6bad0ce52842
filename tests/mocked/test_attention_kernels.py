"""The attention kernels, beyond what the conformance suite holds them to."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

import glasshost as gh
from glasshost import verify
from glasshost.kit.arguments import divisor
from glasshost.ops.attention.cases.paging import paged, ramp
from glasshost.ops.attention.reference import attention_reference
from glasshost.testing.helpers import check_op, planted_fault
from glasshost.testing.strategies import paged_attentions


@settings(max_examples=3)
@given(paged_attentions())
def test_any_lengths_heads_and_features(device, op):
    check_op(op, device)


@pytest.mark.parametrize("path", ["2d", "3d"])
def test_a_plan_follows_lengths_that_are_edited_in_place(vendor, device, path):
    op = ramp((1, 600), (1, 600))
    op = op.replacing({name: gh.to_device(x, device) for name, x in op.arrays().items()})
    step = gh.plan(op, candidate=f"{vendor}:path={path}")
    for lengths in ([599, 1], [77, 513]):
        op.kv_lens.copy_from(np.array(lengths, "int32"))
        assert step().numpy()[:, 0, 0].tolist() == [(n - 1) / 2 for n in lengths]


@pytest.mark.parametrize("segments", [1, 3])
def test_segments_that_span_requests_and_a_plan_of_many_query_tiles(vendor, device, segments):
    normal = np.random.default_rng(0).standard_normal
    lengths = [(1, 200), (0, 5), (20, 150), *[(0, 0)] * 600, (1, 0), (1, 333)]
    op = paged(lengths, normal, normal, normal, page_size=128, head_size=64)
    check_op(op, device, f"{vendor}.attention_unified_3d:path=3d,segments={segments}")


@pytest.mark.parametrize("by", [1, 3, 7, 16, 1000, 2**29 + 1])
def test_a_divisors_quotients_are_exact_below_2_to_the_30(by):
    multiplier, shift = (x.value for x in divisor(by).arguments)
    numbers = [x + step for x in (by, 2**30 // by * by, 2**30 - 2) for step in (-1, 0, 1)]
    assert multiplier < 2**31
    assert [x * multiplier >> shift for x in numbers] == [x // by for x in numbers]


def test_tiles_that_a_mask_hides_are_not_read(device):
    """Were they, this fault would leave their NaN in V."""
    q, k, v = (np.ones((1, 1, n, 16), "float16") for n in (3, 640, 640))
    mask = np.arange(640) // 128 % 2 == 0
    v[:, :, ~mask] = np.nan
    with planted_fault("attention_mainloop.h", "if (!is_seen[key]) {", "if (false) {"):
        check_op(gh.Attention(q, k, v, layout="bhld", mask=mask), device)


def test_under_batch_invariance_a_mask_over_padding_changes_no_bit(device):
    normal = np.random.default_rng(0).standard_normal
    q, k, v = (normal((1, 2, n, 16)).astype("float16") for n in (3, 200, 200))
    padded = gh.Attention(q, k, v, layout="bhld", mask=np.arange(200) < 150)
    alone = gh.Attention(q, k[:, :, :150], v[:, :, :150], layout="bhld")
    with gh.options(batch_invariant=True):
        first, second = (
            gh.run(op.replacing({"out": np.empty(q.shape, "float32")}), device=device)
            for op in (padded, alone)
        )
    assert first.tobytes() == second.tobytes()


def test_a_first_use_switches_a_wrong_kernel_off(vendor, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_CACHE", str(tmp_path))
    op, name = ramp((1, 600)), f"{vendor}.attention_unified_3d"
    device.trusted = False
    with mock.patch("glasshost.dispatch.trust.has_receipt", return_value=False):
        verify.compare(gh.run(op, device=device, candidate=name), attention_reference(op))
        with (
            planted_fault("attention_partial.h", "row_sum *= rescale_by;", ""),
            pytest.warns(RuntimeWarning, match="switched off"),
            pytest.raises(gh.UnsupportedError),
        ):
            gh.run(op, device=device, candidate=name)
