"""The kernels of fused functions that take a `Take`, beyond the conformance suite."""

import numpy as np
import pytest

import glasshost as gh
from glasshost.ops.fuse.cases.functions import skin
from glasshost.ops.linalg.kernels import tiers
from glasshost.testing.helpers import launches_for
from glasshost.testing.tiers import generated_with

pytestmark = pytest.mark.parametrize("vendor", ["nvidia"])
POOL = np.array([np.eye(2) * i for i in range(4)], "float32")
FLAGGED = r"^a_index: .* earlier Fused"


@gh.fuse(ndim=(2, 1))
def hides_nan(a, x):
    """A NaN in `a` would reach none of its results but the last."""
    return np.where(a[0] > 0, x, 0), x >= 0, np.linalg.solve(a, x)


@pytest.mark.parametrize("most_work", [5000, 12], ids=["one kernel", "several"])
def test_a_bad_index_spoils_all_its_problems_results_and_the_next_call_raises(device, most_work):
    x, values = np.ones((3, 2), "float32"), np.array([1, 4, 2], "int32")
    pool, index, on_device = (gh.to_device(y, device) for y in (POOL, values, x))
    with generated_with(tiers, _MOST_WORK=most_work):
        op = hides_nan.op(gh.Take(pool, index), on_device)
        assert (gh.explain(op).details["kernels"] > 1) == (most_work < 100)
        step = gh.plan(op)
    device.card.history.clear()
    results = step()
    assert "synchronize" not in [x.what for x in device.card.history]
    with pytest.raises(gh.OpError, match=FLAGGED):
        step()
    expected = hides_nan(POOL[[1, 0, 2]], x)  # The singular matrix fails in the same way.
    for result, each in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), each)
    index.copy_from(np.int32(2))
    assert (step()[2].numpy() == 0.5).all()


def test_host_indices_are_checked_at_once_and_a_failed_problem_still_raises_nothing(device):
    x = np.ones((3, 2), "float32")
    with pytest.raises(gh.OpError, match="a_index: has -1; expected 0 to 3"):
        gh.run(hides_nan.op(gh.Take(POOL, np.array([1, -1, 2])), x), device=device)
    *_, solved = gh.run(hides_nan.op(gh.Take(POOL, np.array([1, 0, 2])), x), device=device)
    np.testing.assert_array_equal(solved[:, 0], [1, np.nan, 0.5])


def test_more_gathered_arguments_than_a_kernel_takes(device):
    pool = np.arange(40, dtype="float32").reshape(20, 2)
    indices = (np.arange(5) + np.arange(16)[:, None]).astype("int32")
    op = gh.fuse(lambda *x: sum(x), ndim=1).op(*(gh.Take(pool, x) for x in indices))
    assert gh.explain(op, device=device).details["kernels"] > 1
    np.testing.assert_array_equal(gh.run(op, device=device), pool[indices].sum(0))


def test_skinning_is_one_kernel_for_any_number_of_bones_and_explain_counts_the_indices(vendor):
    def op(bones, dtype):
        take = gh.Take(gh.spec((bones, 3, 4)), gh.spec((1000,), dtype, (4,)))
        return skin.op(gh.spec((1000, 3)), gh.spec((1000, 4)), *[take] * 4)

    ops = op(50, "int32"), op(1 << 33, "int32"), op(50, "int64")
    assert len({x.kernel for each in ops[:2] for x in launches_for(each, "sm_90", vendor)}) == 1
    moved = [gh.explain(x, arch="sm_90").details["bytes_per_problem"] for x in ops]
    assert moved == [4 * (3 + 4 + 3) + 4 * (48 + nbytes) for nbytes in (4, 4, 8)]


def test_indices_are_checked_though_the_first_result_is_empty(device):
    doubled = gh.fuse(lambda x: (x[:0], x * 2), ndim=1)
    pool, index = np.ones((4, 3), "float32"), np.array([9])
    with pytest.raises(gh.OpError, match="x_index: has 9"):
        gh.run(doubled.op(gh.Take(pool, index)), device=device)
    on_device = gh.Take(gh.to_device(pool, device), gh.to_device(index, device))
    with gh.options(checked=True), pytest.raises(gh.OpError, match="x_index: has 9"):
        doubled(on_device)
