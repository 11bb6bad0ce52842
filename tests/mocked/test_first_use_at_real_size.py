"""First uses that no small self-test can vouch for."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import glasshost as gh
from glasshost.core.error_flags import first_code
from glasshost.dispatch import forget_decisions, registry
from glasshost.dispatch.operands import Operands
from glasshost.plugin import Candidate, Plugin
from glasshost.testing.helpers import paged_spec
from glasshost.verify import real_size

LIBRARIES = {"nvidia": "cublaslt", "amd": "hipblaslt"}
DEEP = gh.Gemm(np.ones((2, 4096), "float32"), np.ones((4096, 2), "float32"))


class OnlyAtItsSize(Candidate):
    """One of the vendor's candidates under another name, which refuses all but large results."""

    def __init__(self, inner, least, change=lambda problem: problem):
        self.inner, self.least, self.change = inner, least, change
        self.name, self.platform = "fussy.kernel", inner.platform
        self.ops, self.features = inner.ops, inner.features

    def priority(self, problem, target):
        return 1 if self.least(problem) else "takes large problems only"

    def recipe(self, problem, target, settings):
        recipe = self.inner.recipe(self.change(problem), target, settings)
        return replace(recipe, candidate=self.name, problem=problem)


@pytest.fixture
def tested(monkeypatch):
    """The problems that are tested at their real size."""
    problems, sound = [], real_size.real_size_fault

    def spy(op, recipe, *rest):
        problems.append(recipe.problem)
        return sound(op, recipe, *rest)

    monkeypatch.setattr(real_size, "real_size_fault", spy)
    return problems


@pytest.fixture
def fussy(vendor, install):
    def add(name="tiled", least=lambda problem: problem.k >= 4096, **rest):
        candidate = OnlyAtItsSize(registry().candidates[f"{vendor}.{name}"], least, **rest)
        install(Plugin([candidate], interface_version=1))

    return add


@pytest.fixture
def library(vendor):
    return f"{vendor}.{LIBRARIES[vendor]}"


def losing_terms(p):
    """A deep product is cut short, to a depth that needs another kernel than any self-test."""
    return replace(p, a=replace(p.a, columns=2001), b=replace(p.b, rows=2001)) if p.k > 2001 else p


def product(m, k=64):
    return gh.Gemm(np.ones((m, k), "float16"), np.ones((k, 64), "float16"))


def test_a_sound_kernel_that_refuses_its_self_test_is_tested_once(untried, fussy, tested):
    fussy()
    for device in (untried(), untried()):
        assert (gh.run(DEEP, device=device, candidate="fussy") == 4096).all()
    assert [x.k for x in tested] == [4096]


@pytest.mark.parametrize("takes_self_tests", [False, True])
def test_a_wrong_kernel_that_no_self_test_reaches_is_switched_off(untried, fussy, takes_self_tests):
    fussy(least=lambda problem: takes_self_tests or problem.k >= 4096, change=losing_terms)
    for device in (untried(), untried()):
        with pytest.warns(RuntimeWarning, match=r"fussy.kernel is switched off.*gemm 2x2x4096"):
            assert (gh.run(DEEP, device=device) == 4096).all()


def test_an_alpha_of_zero_vouches_for_no_other(untried, fussy):
    fussy(change=losing_terms)
    device = untried()
    gh.run(DEEP.replacing({"alpha": 0}), device=device)
    with pytest.warns(RuntimeWarning, match="switched off"):
        assert (gh.run(DEEP.replacing({"alpha": 2}), device=device) == 8192).all()


def test_a_library_may_use_tf32_where_that_is_allowed(untried, library, tested):
    a = np.ones((256, 256), "float32")
    with gh.options(precision="fast"):
        assert (gh.run(gh.Gemm(a, a), device=untried(), candidate=library) == 256).all()
    assert tested


def test_a_users_bad_index_outlasts_a_test_that_it_arrives_in(untried, fussy, monkeypatch):
    fussy()
    device, sound = untried(), real_size.real_size_fault
    flag = ctypes.c_int.from_address(device.error_flag() + 4 * (code := first_code("op", ("x",))))

    def flagged_meanwhile(*arguments):
        flag.value = code
        return sound(*arguments)

    monkeypatch.setattr(real_size, "real_size_fault", flagged_meanwhile)
    with pytest.raises(gh.OpError, match=r"^x: had an invalid value"):
        gh.run(DEEP, device=device, candidate="fussy")
    assert (gh.run(DEEP, device=device, candidate="fussy") == 4096).all()


def test_a_library_is_tested_once_for_each_algorithm(untried, library, tested):
    device = untried()
    for m in (*range(70, 140, 7), 600, 777, 2000):
        assert (gh.run(product(m), device=device, candidate=library) == 64).all()
    assert [x.m for x in tested] == [70, 600]


def test_a_library_that_does_not_tell_its_algorithm_is_tested_by_size(
    untried, library, tested, monkeypatch
):
    device, candidate = untried(), registry().candidates[library]
    (step,) = candidate.recipe(Operands(product(70)).problem, device.target, {}).steps
    monkeypatch.setattr(step.call, "algorithm_name", lambda self: "")
    for m in (2, 3, 257, 258, 300, 320, 385, 511):
        gh.run(product(m), device=device, candidate=library)
    assert [x.m for x in tested] == [2, 3, 257, 320, 385]


def test_a_library_that_is_wrong_only_at_large_sizes_is_switched_off(
    vendor, untried, library, monkeypatch
):
    def lose_a_term(self, sums, p, bias_kind):
        lost = p.a[:, :, -1:] @ p.b[:, -1:] if max(p.d.shape) >= 512 else 0
        return finish(self, sums - lost, p, bias_kind)

    device = untried()
    fake = type(getattr(device, LIBRARIES[vendor]))
    finish = fake.finish
    monkeypatch.setattr(fake, "finish", lose_a_term)
    assert (gh.run(product(70), device=device, candidate=library) == 64).all()
    with (
        pytest.warns(RuntimeWarning, match=f"{library} is switched off"),
        pytest.raises(gh.UnsupportedError, match="600x64x64"),
    ):
        gh.run(product(600), device=device, candidate=library)


def test_a_capture_needs_a_warm_up_only_for_a_new_algorithm(untried, device, cupy, library):
    def run(m):
        op = product(m)
        return gh.run(gh.Gemm(cupy.array(op.a), cupy.array(op.b)), candidate=library)

    device.trusted = False
    run(70)
    device.card.capturing = {7}
    with cupy.on_stream(7):
        assert (run(90).inner.numpy() == 64).all()
        device.card.history.clear()
        with pytest.raises(gh.DeviceError, match="warm up first"):
            run(600)
    assert {x.what for x in device.card.history} <= {"synchronize"}


def test_with_no_room_for_the_test_it_is_not_used_until_there_is(untried, fussy, tested):
    fussy()
    device = untried()
    a = gh.to_device(np.ones((64, 4096), "float32"), device)
    op, ample = gh.Gemm(a, a.mT), device.card.capacity
    device.card.capacity = device.card.memory.used_bytes + (1 << 20)
    device.card.history.clear()
    with (
        pytest.warns(RuntimeWarning, match="fussy.kernel is passed over.*no room"),
        pytest.raises(gh.UnsupportedError, match=r"no room to test it.*out of memory"),
    ):
        gh.run(op, candidate="fussy")
    assert {x.what for x in device.card.history} <= {"synchronize"}

    device.card.capacity = ample
    assert (gh.run(op, candidate="fussy").numpy() == 4096).all()
    assert len(tested) == 2


def test_with_no_room_for_the_test_the_next_candidate_runs(untried, fussy):
    device = untried()
    a = gh.to_device(np.ones((4, 4096), "float32"), device)
    gh.run(op := gh.Gemm(a, a.mT))
    fussy(change=losing_terms)
    forget_decisions()
    device.card.capacity = device.card.memory.used_bytes + 60_000
    with pytest.warns(RuntimeWarning, match="no room"):
        assert (gh.run(op).numpy() == 4096).all()
    assert "no room" in gh.explain(op).refused["fussy.kernel"]


def test_a_cache_that_fills_the_device_is_not_copied(untried, fussy, tested):
    fussy("attention_unified_2d", lambda problem: problem.requests >= 3)
    device = untried()
    op = paged_spec(3, 1, 16, heads=(2, 1), head_size=16, dtype="float16")
    cache = gh.to_device(np.ones((20_000, 16, 1, 16), "float16"), device)
    indices = {"cu_seqlens_q": [0, 1, 2, 3], "kv_lens": [9] * 3, "block_table": [[19_999]] * 3}
    arrays = {name: np.array(x, "int32") for name, x in indices.items()}
    arrays["q"] = np.ones(op.q.shape, "float16")
    op = op.replacing({name: gh.to_device(x, device) for name, x in arrays.items()})
    device.card.capacity = device.card.memory.used_bytes + (1 << 20)
    result = gh.run(op.replacing({"k_cache": cache, "v_cache": cache}), candidate="fussy")
    assert (result.numpy() == 1).all()
    assert len(tested) == 1


def test_a_replayed_size_is_tested_if_the_library_picks_other_code(
    untried, library, tested, replays
):
    device = untried()
    for m in (*range(400, 420), 600):
        assert (gh.run(product(m), device=device, candidate=library) == 64).all()
    assert replays[-1].problem.m == 600
    assert [x.m for x in tested] == [400, 600]
