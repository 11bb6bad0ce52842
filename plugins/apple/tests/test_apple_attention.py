"""Attention on lazy MLX arrays."""

import mlx.core as mx
import pytest

import glasshost as gh
from glasshost import verify
from glasshost.testing.helpers import planted_fault


@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (20, 50)])
def test_slices_of_one_cache_agree_with_mlx_under_compile(m3, queries, keys):
    mx.random.seed(0)
    q, sinks = mx.random.normal((1, queries, 4, 64)), mx.random.normal((4,))
    cache = mx.random.normal((1, 2, keys + 9, 128))

    def views(q, cache):
        return q.swapaxes(1, 2), cache[:, :, :keys, :64], cache[:, :, :keys, 64:]

    def ours(q, cache):
        return gh.Attention(*views(q, cache), layout="bhld", causal=True, sinks=sinks)

    expected = mx.fast.scaled_dot_product_attention(
        *views(q, cache), scale=0.125, mask="causal", sinks=sinks
    )
    assert mx.allclose(mx.compile(lambda *x: gh.run(ours(*x)))(q, cache), expected, atol=1e-5)
    (copies,) = gh.explain(ours(q, cache)).copies
    assert copies.startswith("sinks:")


def test_a_wrong_idea_of_which_lanes_share_a_row_is_caught(m3):
    only = [x for x in verify.cases() if x.name == "paged: NaN in the rest of a page"]
    assert verify.check(m3, only=only, variants=False).ok
    with planted_fault("atoms.h", "kRowPeers = 1 | 8", "kRowPeers = 1 | 2"):
        (reason,) = verify.check(m3, only=only, variants=False).tallies["automatic"].failed.values()
    assert reason.startswith("Mismatch")
