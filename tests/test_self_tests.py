"""The attention ops' self-tests, with the CPU's code standing in for kernels."""

from dataclasses import replace

import numpy as np
import pytest

import glasshost as gh
from glasshost.arrays import Layout
from glasshost.arrays.layout import alignment_of, layout_of
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device
from glasshost.dispatch.operands import Operands
from glasshost.ops.attention import cpu as attention
from glasshost.plugin import Plugin
from glasshost.verify.layouts import LAYOUTS, resembling
from glasshost.verify.self_test import self_test_fault

CPU = find_device("cpu")
SCALE, PER_HEAD = gh.spec(()), gh.spec((24,))
EVERYTHING = {"window": 4096, "softcap": 50.0, "sinks": PER_HEAD, "alibi_slopes": PER_HEAD}


def paged(requests=64, q_len=1, cache="float16", **options):
    half = gh.spec((999, 16, 8, 40), cache, (10240, 80, 1280, 1))
    return gh.PagedAttention(
        replace(gh.spec((requests * q_len, 24, 40), "float16"), alignment=2),
        half,
        half,
        cu_seqlens_q=gh.spec((requests + 1,), "int64"),
        kv_lens=gh.spec((requests,), "int32"),
        block_table=gh.spec((requests, 256), "int32"),
        max_q_len=q_len,
        **options,
    )


def unpaged(batch=4, q_len=1000, **options):
    q, k = gh.spec((batch, 24, q_len, 16), "bfloat16"), gh.spec((batch, 8, 4099, 16), "bfloat16")
    return gh.Attention(q, k, k, layout="bhld", **options)


def write(cache, **options):
    new, stored = gh.spec((500, 8, 40), "float16", (960, 40, 1)), gh.spec((99, 16, 8, 40), cache)
    return gh.WriteCache(new, new, stored, stored, gh.spec((500,), "int64"), **options)


OPS = {
    "decode": paged(),
    "split decode": paged(2),
    "prefill": paged(q_len=900, cache="float8_e4m3fnuz", k_scale=SCALE, **EVERYTHING),
    "unpaged": unpaged(q_len=100, causal=True, **EVERYTHING),
    "unpaged and split": unpaged(1, 1),
    "a padding mask": unpaged(mask=gh.spec((4, 1, 1, 4099), "bool")),
    "an added mask": unpaged(mask=gh.spec((4099, 1000)).mT, out=gh.spec((4, 24, 1000, 16))),
    "write": write("float16"),
    "write FP8": write("float8_e5m2", k_scale=2.0, v_scale=SCALE),
}


def variant(p):
    """What a kernel might be compiled for."""
    layouts = {
        name: (x.dtype, x.alignment, [alignment_of(n * x.itemsize) for n in x.strides[1:]])
        for name, x in p.given
    }
    sizes = p.result.shape[-1], p.op != "write_cache" and p.heads // p.kv_heads
    return p.kind, layouts, sizes


class Gated(Numpy):
    """As fussy as any GPU's candidate: it takes only problems on the user's path."""

    name = "gated.attention"

    def __init__(self, user):
        self.user, self.ran = user, []

    def path(self, p):
        if p.op == "write_cache":
            return None
        is_whole = p.window or p.max_kv_len <= 512 or p.requests * p.max_q_len > 60
        return bool(is_whole), p.max_q_len == 1, p.max_q_len > 768

    def priority(self, problem, target):
        return 99 if self.path(problem) == self.path(self.user) else "another path"

    def recipe(self, problem, target, settings):
        knobs = {"tile": settings.get("tile", "small"), "segments": problem.result.size}
        recipe = super().recipe(problem, target, settings)
        self.ran[:] = problem, knobs["tile"]
        return replace(recipe, details={"identity": ("2d", 16)}, knobs=knobs)


@pytest.fixture
def first_use(install):
    def test(name):
        candidate = Gated(Operands(OPS[name], allow_specs=True).problem)
        install(Plugin([candidate], interface_version=1))
        recipe = candidate.recipe(candidate.user, CPU.target, {"tile": "large"})
        return self_test_fault(recipe, CPU), candidate

    return test


@pytest.mark.parametrize("name", OPS)
def test_a_sound_candidate_passes_on_the_users_variant(first_use, name):
    fault, candidate = first_use(name)
    self_test, tile = candidate.ran
    assert (fault, tile) == ("", "large")
    assert self_test.result.size < max(candidate.user.result.size, 1000)
    assert variant(self_test) == variant(candidate.user)


@pytest.mark.parametrize("name", [x for x in OPS if "write" not in x])
def test_a_lost_last_tile_of_keys_is_found(first_use, monkeypatch, name):
    visible = attention.visible_keys
    monkeypatch.setattr(attention, "visible_keys", lambda p, at, n: visible(p, at, min(n, 128)))
    assert "elements are wrong" in first_use(name)[0]


@pytest.mark.parametrize("name", ["prefill", "write FP8"])
def test_ignored_scales_are_found(first_use, monkeypatch, name):
    monkeypatch.setattr(attention, "cache_scale", lambda *_: np.float32(1))
    assert "elements are wrong" in first_use(name)[0]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_mimicked_at_another_size(name):
    def traits(x: Layout):
        signs = [(np.sign(n), abs(n) == 1, n % 8) for n in x.strides]
        return x.alignment, x.is_contiguous, signs, list(np.argsort(np.abs(x.strides)))

    model, values = LAYOUTS[name](np.ones((9, 11, 24), "float16")), np.arange(144).reshape(2, 3, 24)
    like = resembling(layout := layout_of(model, model.ctypes.data, ""), values)
    np.testing.assert_array_equal(like, values)
    assert traits(layout_of(like, like.ctypes.data, "")) == traits(layout)
