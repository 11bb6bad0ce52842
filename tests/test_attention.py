"""The attention ops and their dispatch, beyond what the conformance suite holds them to."""

import tracemalloc
from itertools import groupby, product

import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import glasshost as gh
from glasshost import verify
from glasshost.arrays.dtypes import FP8
from glasshost.dispatch.plugins import CALLS
from glasshost.ops.attention import cpu as attention
from glasshost.ops.attention.cases.paging import ramp
from glasshost.ops.attention.reference import attention_reference
from glasshost.testing.helpers import launches_for, paged_spec


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


Q, K, V = normal(2, 6, 150, 16), normal(2, 2, 1100, 16), normal(2, 2, 1100, 16)[::-1].copy()
MASKS = {"none": None, "boolean": normal(2, 1, 150, 1100) > 0, "additive": normal(150, 1100)}


@pytest.mark.parametrize("mask", MASKS)
def test_it_agrees_with_torch(mask):
    q, k, v, mask = (x if x is None else torch.tensor(x) for x in (Q, K, V, MASKS[mask]))
    expected = scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    result = gh.run(gh.Attention(q, k, v, layout="bhld", mask=mask, scale=0.3))
    torch.testing.assert_close(result, expected)


def test_causal_attention_with_sinks_agrees_with_mlx():
    q, k, v, sinks = map(mx.array, (Q, K, V, normal(6) + 6))
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask="causal", sinks=sinks)
    result = gh.run(gh.Attention(q, k, v, layout="bhld", causal=True, sinks=sinks))
    assert mx.allclose(result, expected, atol=1e-5)


def test_float64_and_the_log_sum_exp_agree_with_torch():
    q, k, v = (torch.tensor(x).double() for x in (Q, K, V[..., :5]))
    out, lse = gh.run(gh.Attention(q, k, v, layout="bhld", return_lse=True))
    expected = scaled_dot_product_attention(q, k, v, enable_gqa=True)
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-14)
    scores = q @ k.repeat_interleave(3, 1).mT / 4
    torch.testing.assert_close(lse, scores.logsumexp(-1).float())


def test_packed_requests_agree_with_torch_on_each():
    q, k, v = map(torch.tensor, (Q[0], K[0], V[0]))
    expected = [
        scaled_dot_product_attention(q[:, rows], k[:, keys], v[:, keys], enable_gqa=True)
        for rows, keys in (np.s_[:50, :900], np.s_[50:, 900:])
    ]
    np.testing.assert_allclose(gh.run(PACKED), torch.cat(expected, 1).swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize("library", [np.asarray, torch.tensor, mx.array, jnp.array])
def test_merged_parts_are_the_whole(library):
    def over(keys):
        q, k, v = map(library, (Q, K[:, :, keys], V[:, :, keys]))
        return gh.run(gh.Attention(q, k, v, layout="bhld", return_lse=True))

    for cut in (0, 700):
        merged = gh.run(gh.MergeAttention(*over(np.s_[:cut]), *over(np.s_[cut:])))
        for result, expected in zip(merged, over(np.s_[:]), strict=True):
            assert type(result) is type(expected)
            np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_plan_merges_parts_in_place():
    def part(keys):
        out = np.empty_like(Q), np.empty(Q.shape[:-1], "float32")
        k, v = K[:, :, keys], V[:, :, keys]
        return gh.Attention(Q, k, v, layout="bhld", return_lse=True, out=out)

    a, b = part(np.s_[:700]), part(np.s_[700:])
    out, _ = gh.plan(a, b, gh.MergeAttention(*a.out, *b.out, out=a.out))()
    assert out is a.out[0]
    np.testing.assert_allclose(out, gh.run(UNPAGED), atol=1e-5)


def test_out_is_a_pair_only_with_the_log_sum_exp():
    out, lse = np.empty_like(Q), np.empty(Q.shape[:-1], "float32")
    for given, return_lse in ((out, True), ((out, lse), False)):
        with pytest.raises(gh.OpError, match=r"^out: "):
            gh.run(gh.Attention(Q, K, V, layout="bhld", return_lse=return_lse, out=given))


def test_only_a_query_that_sees_no_key_gives_zeros():
    q, k = np.ones((1, 2, 1, 1), "float32"), np.full((1, 1, 1, 1), -np.inf, "float32")
    op = gh.Attention(q, k, q[:, :1], layout="blhd", causal=True)
    for op.sinks in (None, np.array([np.nan], "float32")):
        np.testing.assert_array_equal(gh.run(op).ravel(), [0, np.nan])
        np.testing.assert_array_equal(attention_reference(op).values.ravel(), [0, np.nan])


def test_a_long_prefill_needs_no_square_array():
    x = normal(1, 8192, 1, 8)
    tracemalloc.start()
    try:
        gh.run(gh.Attention(x, x, x, layout="blhd", causal=True))
        assert tracemalloc.get_traced_memory()[1] < 8192**2 / 4
    finally:
        tracemalloc.stop()


def decode_step(library):
    """Two ops that append one token to a request, and attend to it."""
    cache = library.asarray(np.full((2, 4, 2, 1, 8), np.nan, "float32"))
    k, v, q = (library.asarray(np.zeros((1, 1, 8), "float32")) for _ in range(3))
    slots, kv_lens, starts, table = map(library.asarray, ([4], [1], [0, 1], [[1, 0]]))
    write = gh.WriteCache(k, v, cache[:, :, 0], cache[:, :, 1], slots)
    return write, gh.PagedAttention(
        q, write.k_cache, write.v_cache, cu_seqlens_q=starts, kv_lens=kv_lens, block_table=table
    )


@pytest.mark.parametrize("library", [np, torch])
def test_a_plan_follows_lengths_that_are_edited_in_place(library):
    write, attend = decode_step(library)
    step = gh.plan(write, attend)
    assert np.isnan(np.asarray(write.k_cache)).all()
    for position, slot in enumerate([4, 5, 6, 7, 0, 1]):
        write.v[...], write.slots[0], attend.kv_lens[0] = position, slot, position + 1
        assert (step() == position / 2).all()


def test_writing_gives_the_callers_caches_and_tells_autograd():
    write, _ = decode_step(torch)
    with_jax_slots = write.replacing({"slots": jnp.array([2])})
    for call in (lambda: gh.run(write), gh.plan(write), lambda: gh.run(with_jax_slots)):
        version = write.k_cache._version
        k_cache, v_cache = call()
        assert k_cache is write.k_cache
        assert v_cache is write.v_cache
        assert k_cache._version > version


def test_overlap_is_refused_on_cached_writes_too():
    write, _ = decode_step(np)
    gh.run(write)
    with pytest.raises(gh.OpError, match="k_cache: shares memory with v_cache"):
        gh.run(write.replacing({"v_cache": write.k_cache}))


def test_scalars_and_growing_lengths_reuse_the_dispatched_call():
    op, known = ramp((1, 40), max_kv_len=33, softcap=9.0, v_scale=2.0), None
    for op.max_kv_len, op.v_scale in ((33, 2.0), (64, 3.0)):
        assert (gh.run(op) == 19.5 * op.v_scale).all()
        known = known or len(CALLS)
    assert len(CALLS) == known


PAGED, WRITE = ramp((1, 4)), decode_step(np)[0]
UNPAGED = gh.Attention(Q, K, V, layout="bhld")
PACKED = gh.Attention(
    *(x[0].swapaxes(0, 1) for x in (Q, K, V)),
    layout="thd",
    cu_seqlens_q=np.array([0, 50, 150]),
    cu_seqlens_k=np.array([0, 900, 1100]),
)
MERGE = gh.MergeAttention(Q, normal(2, 6, 150), -Q, -normal(2, 6, 150))
FROZEN = np.broadcast_to(WRITE.k_cache, WRITE.k_cache.shape)


@pytest.mark.parametrize(
    ("op", "name", "value", "message"),
    [
        (PAGED, "q", PAGED.q[0], r"has shape \(2, 64\); expected \(tokens, Hq, D\)"),
        (PAGED, "q", PAGED.q.astype("int32"), "has type int32"),
        (PAGED, "k_cache", PAGED.k_cache.astype("float32"), "expected float16 or float8_e4m3fn"),
        (PAGED, "v_cache", PAGED.v_cache[:1], "has shape"),
        (PAGED, "kv_lens", [4], "expected a NumPy"),
        (PAGED, "kv_lens", np.ones(1), "expected int32 or int64"),
        (PAGED, "cu_seqlens_q", PAGED.kv_lens, r"expected \(2,\)"),
        (PAGED, "block_table", None, "got None"),
        (PAGED, "window", 0, "at least 1"),
        (PAGED, "window", True, "at least 1"),
        (PAGED, "max_kv_len", 4.0, "integer"),
        (PAGED, "causal", 1, "True or False"),
        (PAGED, "softcap", 0, "positive"),
        (PAGED, "scale", np.nan, "finite"),
        (PAGED, "sinks", np.zeros(3, "float32"), r"expected \(2,\)"),
        (PAGED, "k_scale", None, "real number"),
        (PAGED, "v_scale", np.ones(2, "float32"), "one float32"),
        (PAGED, "softcap", 3.4028236e38, "finite in float32"),
        (WRITE, "v_scale", np.zeros(1, "float32"), "positive"),
        (PAGED, "out", PAGED.q, "shares memory with q"),
        (UNPAGED, "layout", "bshd", "'blhd', 'bhld' or 'thd'"),
        (UNPAGED, "return_lse", 1, "True or False"),
        (UNPAGED, "v", V[:, :, 1:], r"expected \(2, 2, 1100, Dv\)"),
        (UNPAGED, "cu_seqlens_q", PACKED.cu_seqlens_q, "only to the layout 'thd'"),
        (UNPAGED, "max_kv_len", 1100, "only to the layout 'thd'"),
        (PACKED, "q", Q, r"expected \(Lq, Hq, D\)"),
        (PACKED, "cu_seqlens_q", None, "got None"),
        (PACKED, "cu_seqlens_q", np.zeros(0, "int32"), "is empty"),
        (PACKED, "cu_seqlens_k", np.array([0, 9]), r"expected \(3,\)"),
        (PACKED, "mask", np.ones((2, 1, 1, 1), bool), "does not broadcast"),
        (MERGE, "b", Q[:1], r"expected \(2, 6, 150, 16\)"),
        (MERGE, "a_lse", MERGE.a_lse.astype("float16"), "expected float32"),
        (MERGE, "b_lse", Q, r"expected \(2, 6, 150\)"),
        (MERGE, "a", Q[None], "of 1 to 4 axes"),
        (WRITE, "v_cache", None, "None"),
        (UNPAGED, "k", K[:1], r"expected \(2, Hkv, Lk, 16\)"),
        (UNPAGED, "mask", np.ones((3, 1100), bool), "does not broadcast"),
        (UNPAGED, "mask", np.ones(1100, "int64"), "expected bool or float32"),
        (WRITE, "slots", np.array([0, 1]), r"expected \(1,\)"),
        (WRITE, "k_scale", 0.0, "positive"),
        (WRITE, "k_cache", FROZEN, "read-only"),
    ],
)
def test_a_bad_argument_is_named_even_after_a_good_call(op, name, value, message):
    gh.run(op)
    with pytest.raises(gh.OpError, match=f"^{name}: .*{message}"):
        gh.run(op.replacing({name: value}))


@pytest.mark.parametrize(
    "arch", ["sm_75", "sm_89", "sm_90", "gfx942", "gfx1250", "gfx1100", "gfx908", "applegpu_g13g"]
)
def test_every_architecture_serves_every_head_size_and_type(arch):
    types = [("float16", None), ("float32", None), ("bfloat16", FP8[0]), ("float32", FP8[1])]
    for size, (dtype, cache), invariant in product(range(32, 257, 32), types, (False, True)):
        op = paged_spec(1, 1, 8192, head_size=size, dtype=dtype, cache_dtype=cache, softcap=5)
        with gh.options(batch_invariant=invariant):
            explanation = gh.explain(op, arch=arch)
        assert explanation.details.get("path") == "3d", str(explanation)
    refused = gh.explain(paged_spec(1, 1, 16, head_size=577), arch=arch).refused
    assert any("up to 576" in reason for reason in refused.values())


@pytest.mark.parametrize("arch", ["sm_90", "sm_86", "gfx942", "gfx950", "applegpu_g15s"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_batch_invariance_pins_where_tiles_of_keys_end(arch, size):
    with gh.options(batch_invariant=True):
        ops = [paged_spec(*x, 1024, head_size=size) for x in ((1, 1), (4096, 1), (4, 1024))]
        tiles = [gh.explain(op, arch=arch).knobs["tile"] for op in ops]
    assert len({tile.partition("x")[2].partition("/")[0] for tile in tiles}) == 1


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "applegpu_g15s"])
def test_growing_lengths_meet_one_set_of_kernels_for_each_division_of_the_keys(arch):
    plugin = gh.explain(paged_spec(1, 1, 1), arch=arch).candidate.partition(".")[0]
    kernels = (
        tuple(x.kernel for x in launches_for(paged_spec(8, 1, 3**n), arch, plugin))
        for n in range(12)
    )
    launches = [len(x) for x, _ in groupby(kernels)]
    # Whole, then evenly split (in a cluster or with a combining kernel), then by a schedule.
    expected = {"sm_90": [1, 1, 2, 3], "gfx942": [1, 2, 2, 3], "applegpu_g15s": [1, 2, 3]}
    assert launches == expected[arch]


@pytest.mark.parametrize(
    ("lengths", "path"),
    [
        ((1, 1, 32768), "3d"),
        ((32, 1, 32768), "3d"),
        ((4, 1, 512), "3d"),
        ((4, 1, 128), "2d"),
        ((256, 1, 1024), "2d"),
        ((4, 4096, 4096), "2d"),
        ((1, 64, 32768), "3d"),
    ],
)
def test_nvidia_splits_the_keys_where_that_fills_the_card(lengths, path):
    # Hopper's own kernels would take some of these.
    explanation = gh.explain(paged_spec(*lengths), arch="sm_89")
    assert explanation.candidate == f"nvidia.attention_unified_{path}"
    assert explanation.details["identity"] == (path, 128, 16)


def ignoring(name):
    sound = attention._shape_scores
    return "_shape_scores", lambda p, x, *rest: sound(p, {**x, name: 0 * x[name]}, *rest)


def one_key_late():
    sound = attention._tile
    return "_tile", lambda p, at, keys: sound(p, range(at.start + 1, at.stop + 1), keys)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        (ignoring("softcap"), "mixed: softcap"),
        (ignoring("alibi_slopes"), "decode: ALiBi"),
        (one_key_late(), "mixed: plain"),
        (one_key_late(), "decode: window"),
        (("cache_scale", lambda x, name: np.float32(1)), "decode: float8_e5m2,"),
        (("_shift", np.zeros_like), "large scores, float16"),
        (("FP8", ()), "to a cache of float8_e4m3fnuz"),
        (("visible_keys", lambda p, positions, kv_len: range(kv_len)), "pages before the window"),
    ],
)
def test_the_suite_catches_a_wrong_implementation(monkeypatch, fault, case):
    only = [x for x in verify.cases() if case in x.name]
    assert verify.check("cpu", only=only).ok
    monkeypatch.setattr(attention, *fault)
    assert verify.check("cpu", only=only).tallies["cpu.numpy"].failed
