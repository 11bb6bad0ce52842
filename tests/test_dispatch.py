import json
from dataclasses import dataclass
from importlib.metadata import EntryPoint

import numpy as np
import pluggy
import pytest

import glasshost as gh
from glasshost.dispatch import plugins, registry
from glasshost.plugin import GEMM_FEATURES, Candidate, Declined, Plugin, Recipe, hookimpl

A = np.ones((2, 2), np.float32)
OP = gh.Gemm(A, A)


@dataclass
class Fill:
    """A step that signs the result with a number, so that a test can see who ran."""

    layout: object
    mark: float
    declines: str | None

    def prepare(self, device, frame):
        if self.declines == "early":
            raise Declined("no algorithm")

        def launch(values, stream):
            if self.declines == "late":
                raise Declined("no algorithm")
            self.layout.view(values[frame.index("out")])[...] = self.mark

        return launch


class Marker(Candidate):
    platform = "cpu"
    ops = frozenset({"gemm"})

    def __init__(self, name, rank, mark, declines=None, features=GEMM_FEATURES):
        self.name, self.features = name, features
        self.rank, self.mark, self.declines = rank, mark, declines
        self.asked = self.dispatched = 0

    def priority(self, problem, target):
        self.asked += 1
        return self.rank

    def recipe(self, problem, target, settings):
        self.dispatched += 1
        step = Fill(problem.result, self.mark, self.declines)
        return Recipe(self.name, problem, (step,), details={"algorithm": f"fill{self.mark}"})


@pytest.fixture
def offer(install):
    def register(*candidates):
        install(Plugin(candidates, interface_version=1))
        return candidates[0]

    return register


def mark(op=OP, **arguments):
    return gh.run(op, **arguments)[0, 0]


def test_the_lowest_number_wins_and_ties_go_by_name(offer):
    assert mark() == 2
    offer(Marker("t.z", 0, 10), Marker("t.late", 11, 30), Marker("t.b", 0, 20))
    assert mark() == 20
    explanation = gh.explain(OP)
    assert (explanation.candidate, explanation.source) == ("t.b", "priority")
    assert explanation.outranked == ["t.z", "cpu.numpy", "cpu.llvm", "t.late"]
    assert explanation.details == {"algorithm": "fill20"}
    assert json.loads(json.dumps(explanation.to_dict()))["candidate"] == "t.b"


def test_a_feature_that_a_candidate_does_not_list_refuses_it(offer):
    offer(Marker("t.plain", 1, 10, features=frozenset({"float32"})))
    assert mark() == 10
    for feature, op, expected in [
        ("bias", gh.Gemm(A, A, bias=A[0]), 3),
        ("alpha", gh.Gemm(A, A, alpha=2), 4),
        ("c", gh.Gemm(A, A, c=A), 3),
        ("relu", gh.Gemm(A, A, activation="relu"), 2),
        ("strided", gh.Gemm(A.T, A), 2),
        ("mixed_types", gh.Gemm(A, A, out_dtype="float16"), 2),
    ]:
        assert mark(op) == expected
        assert gh.explain(op).refused["t.plain"] == f"does not handle {feature}"


def test_forcing_by_name_plugin_and_setting(offer):
    offer(Marker("t.first", 20, 10), Marker("t.second", 21, 20))
    assert mark(candidate="t.second") == 20
    assert mark(candidate="t") == 10
    assert mark(candidate="t: Algorithm = FILL20") == 20
    assert gh.explain(OP, candidate="t").source == "forced"


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("t.no", "t.no: too small for me"),
        ("t.typo", "no candidate is named 't.typo'; there are .*cpu.numpy"),
        ("cpu.numpy:tier=warp", "has no setting 'tier'"),
        ("cpu:algorithm=strassen", "has algorithm=matmul, not strassen"),
        ("nvidia.simt", "runs on cuda devices, not on cpu"),
    ],
)
def test_a_forced_candidate_runs_or_raises(offer, selector, message):
    offer(Marker("t.no", "too small for me", 10))
    with pytest.raises(gh.UnsupportedError, match=message):
        gh.run(OP, candidate=selector)


@pytest.mark.parametrize("selector", ["", "cpu:", "cpu:tier", "cpu:a=1,a=2", ":a=1", 5, ["cpu"]])
def test_a_malformed_selector(selector):
    with pytest.raises(gh.OpError, match="candidate: expected"):
        gh.run(OP, candidate=selector)


@pytest.mark.parametrize("when", ["early", "late"])
def test_a_decline_is_remembered_and_the_next_candidate_runs(offer, when):
    shy = offer(Marker("t.shy", 1, 10, declines=when))
    assert [mark(), mark()] == [2, 2]
    assert gh.explain(OP).refused["t.shy"] == "declined: no algorithm"
    assert shy.dispatched == 1
    with pytest.raises(gh.UnsupportedError, match="no algorithm"):
        mark(candidate="t.shy")


def test_a_repeated_call_asks_no_plugin_whatever_its_scalars(offer):
    marker = offer(Marker("t.only", 1, 10))
    hooks = []
    mark(gh.Gemm(A, A, alpha=2))
    undo = registry().add_hookcall_monitoring(lambda name, *_: hooks.append(name), lambda *_: None)
    marks = [mark(gh.Gemm(A.copy(), A.copy(), alpha=alpha)) for alpha in (3, 0.5)]
    undo()
    assert (marks, hooks, marker.asked, marker.dispatched) == ([10, 10], [], 1, 1)


def test_scalars_are_read_on_every_call():
    results = [
        mark(gh.Gemm(A, A, c=A, alpha=x, beta=x, activation=gh.Clamp(0, x + 7))) for x in (2, 3, 4)
    ]
    assert results == [6, 9, 11]


def test_a_wrapper_sees_every_call(install):
    seen = []

    class Tracer:
        interface_version = 1

        @hookimpl(wrapper=True)
        def execute(self, recipe):
            seen.append(recipe.candidate)
            return (yield)

    mark()
    install(Tracer())
    assert [mark(), mark(), gh.plan(OP)()[0, 0]] == [2, 2, 2]
    assert seen == ["cpu.numpy"] * 3


def test_the_call_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plugins, "MAX_REMEMBERED", 16)
    plugins.forget_decisions()
    for rows in range(1, 60):
        assert mark(gh.Gemm(np.ones((rows, 2), np.float32), A)) == 2
    assert 0 < len(plugins.CALLS) <= 16


@pytest.mark.parametrize("method", ["priority", "recipe"])
def test_a_plugin_that_raises_is_reported_and_passed_over(offer, monkeypatch, method):
    monkeypatch.setattr(offer(Marker("t.buggy", 1, 10)), method, lambda *_: 1 / 0)
    assert mark() == 2
    assert "ZeroDivisionError" in str(gh.explain(OP))


def test_a_plugin_is_registered_whole_or_not_at_all(offer):
    class Misspelt(Plugin):
        @hookimpl
        def suports(self):
            pass

    before = gh.candidates()
    with pytest.raises(pluggy.PluginValidationError, match="suports"):
        registry().register(Misspelt([Marker("t.a", 1, 10)], interface_version=1))
    with pytest.raises(ValueError, match=r"another plugin has a candidate named cpu\.numpy"):
        offer(Marker("t.a", 1, 10), Marker("cpu.numpy", 1, 10))
    assert (gh.candidates(), mark()) == (before, 2)


def test_plugins_that_fail_to_load_break_nothing_else(tmp_path, monkeypatch):
    sources = {
        "crashes": "raise ImportError('no libfoo')",
        "exits": "import sys; sys.exit(3)",
        "future": "interface_version = 99",
    }
    for name, source in sources.items():
        (tmp_path / f"plugin_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    entries = [EntryPoint(name, f"plugin_{name}", "glasshost") for name in sources]
    monkeypatch.setattr(plugins, "entry_points", lambda group: entries)
    monkeypatch.setattr(plugins, "_registry", None)

    assert mark() == 2
    for reasons in (gh.devices().absent, gh.explain(OP).refused):
        assert "no libfoo" in reasons["plugin crashes"]
        assert "SystemExit" in reasons["plugin exits"]
        assert "interface_version is 99" in reasons["plugin future"]


def test_explain_on_an_architecture_that_no_plugin_knows():
    explanation = gh.explain(OP, arch="riscv")
    assert explanation.candidate is None
    assert "no installed plugin knows this architecture" in str(explanation)


def test_explain_lists_the_cpus_copies():
    half = gh.spec((2, 2), "bf16")
    assert gh.explain(gh.Gemm(half, half), arch="cpu").copies[0] == "a: widened to float32"
    assert gh.explain(OP).copies == []
    plain, index = gh.spec((2, 2)), gh.spec((2, 2), "int32")
    assert gh.explain(gh.SegmentedGemm(plain, plain, index), arch="cpu").copies == []
    (copy,) = gh.explain(gh.GatherGemm(plain, plain, a_index=index), arch="cpu").copies
    assert "gathered" in copy
    assert "to float32" in gh.explain(gh.SegmentedGemm(half, half, index), arch="cpu").copies[0]


def test_explain_gives_each_reason_once_and_names_every_candidate():
    explanation = gh.explain(gh.Gemm(gh.spec((512, 512)), gh.spec((512, 512))), arch="sm_90")
    assert not any(name in str(explanation) for name in explanation.refused)
    text = explanation.report(refused=True)
    assert all(name in text for name in explanation.refused)
    assert all(text.count(f": {reason}") == 1 for reason in explanation.refused.values())
    assert len(text.splitlines()) < len(explanation.refused)


def test_explain_never_breaks_a_name_across_lines():
    refused = {f"my-plugin.kernel-{'x' * n}": "is busy" for n in range(1, 99, 7)}
    text = str(gh.Explanation("gemm", "cpu", None, refused=refused))
    assert refused.keys() <= {word.rstrip(",:") for word in text.split()}


def test_plugins_are_loaded_again_after_an_interrupt(monkeypatch):
    from glasshost.dispatch import plugins

    names, register = set(plugins.registry().candidates), plugins.Registry.register
    monkeypatch.setattr(plugins, "_registry", None)

    def interrupted(self, plugin, name):
        if name == "nvidia":
            raise KeyboardInterrupt
        register(self, plugin, name)

    with monkeypatch.context() as patch:
        patch.setattr(plugins.Registry, "register", interrupted)
        with pytest.raises(KeyboardInterrupt):
            gh.candidates()
    assert {x.name for x in gh.candidates()} == names
