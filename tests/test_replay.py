"""Traces with symbolic sizes, and the checks that a replayed call must still make."""

import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import glasshost as gh
from glasshost.arrays import Layout, spec
from glasshost.arrays.layout import common_power_of_two
from glasshost.arrays.overlap import overlaps_itself
from glasshost.core.recipe import Step
from glasshost.core.symbols import traceable_cache
from glasshost.dispatch import find_device
from glasshost.dispatch.replay import HOT, TraceTree
from glasshost.plugin import (
    GEMM_FEATURES,
    Candidate,
    Declined,
    Op,
    OpDefinition,
    Plugin,
    Recipe,
    Shaped,
    constant,
    declared,
    hookimpl,
    numpy_recipe,
    read,
    written,
)

# The sizes that make a trace, and one that it then covers.
WARM, NEW = range(130, 130 + HOT), 200


@dataclass(frozen=True)
class Grid:
    blocks: int
    tile: int


@traceable_cache(maxsize=8)
def grid(rows, tile):
    return Grid(-(-rows // tile), tile)


def by_waves(m, n):
    tile = min((16, 64), key=lambda tile: math.ceil(grid(m, tile).blocks * n / 7) * tile**0.5)
    return grid(m, tile), {"is_aligned": m % tile == 0}


TRACEABLE = {
    "comparisons": by_waves,
    "bits": lambda m, n: [1 << m.bit_length(), common_power_of_two(16, m), abs(n - m) | 1],
    "a check of the type": lambda m, n: (m + 1 if isinstance(m, int) else None,),
    "a hash of the rarer size": lambda m, n: (m * {1: 10, 2: 20}[n],),
    "C code on the rarer size": lambda m, n: (m * math.gcd(n, 2), "x" * n, str(n)),
    "a division by zero": lambda m, n: (fraction(m),),
}
UNTRACEABLE = {
    "text": lambda m, n: (f"Tile<{m}>",),
    "a lookup": lambda m, n: (m in {3, 140},),
    "C code": lambda m, n: (math.log(m + 1),),
    "a closure": lambda m, n: (lambda: m,),
    "an object of another kind": lambda m, n: (SimpleNamespace(m=m),),
    "an unknown method": lambda m, n: (m.bit_count(),),
}


def fraction(m):
    try:
        return 1 / (m - 3)
    except ZeroDivisionError:
        return None


def replayed(function, sizes):
    """What the tree gives for each in turn, as it learns from those that it misses."""
    tree = TraceTree()
    for each in sizes:
        if (found := tree.replay(each)) is None:
            tree.note_miss(each, lambda sizes: function(*sizes))
        yield found


@pytest.mark.parametrize("name", TRACEABLE)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 2))))
def test_a_replay_gives_what_the_function_would(name, more):
    sizes = [(m, 1 + m % 2) for m in range(130, 180)] + [(3, 1), (3, 2), *more]
    results = list(replayed(TRACEABLE[name], sizes))
    assert any(results)
    for each, found in zip(sizes, results, strict=True):
        assert found is None or repr(found) == repr(TRACEABLE[name](*each))


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_trace_cannot_follow_is_never_replayed_and_seldom_tried(name):
    calls = []

    def function(m, n):
        calls.append(m)
        return UNTRACEABLE[name](m, n)

    assert not any(replayed(function, [(m, 1) for m in range(1000)]))
    assert len(calls) < 20


def test_a_partial_is_built_anew():
    *_, (last,) = replayed(lambda m: (partial(divmod, m + 1),), [(m,) for m in range(30)])
    assert last(7) == (4, 2)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=3), st.booleans())
def test_an_array_overlaps_itself_just_if_two_indices_share_an_offset(axes, is_wide):
    shape, strides = tuple(x[0] for x in axes), tuple(x[1] for x in axes)
    offsets = [np.dot(index, strides) for index in np.ndindex(shape)]
    layout = Layout(shape, strides, "float32" if is_wide else "uint8")
    assert overlaps_itself(layout) == (len(set(offsets)) < len(offsets))


@pytest.fixture(params=[np, torch], ids=["numpy", "torch"])
def ones(request):
    return partial(request.param.ones, dtype=request.param.float32)


def product(ones, rows, **changes):
    operands = {"a": ones((rows, 4)), "b": ones((4, 4)), "out": ones((rows, 4))}
    return gh.Gemm(**operands | changes)


def warm_up(op_of, replays):
    for rows in (*WARM, WARM.stop):
        gh.run(op_of(rows))
    assert len(replays) == 1


def test_a_new_size_is_replayed_once_and_then_cached(ones, replays):
    warm_up(partial(product, ones), replays)
    for alpha in (1, 1, 1, 2):
        assert (gh.run(product(ones, NEW, alpha=alpha)) == 4 * alpha).all()
    assert len(replays) == 2


def test_a_replayed_call_is_not_taken_for_other_strides(ones, replays):
    warm_up(partial(product, ones), replays)
    gh.run(product(ones, NEW))
    wide = ones((NEW, 8))
    wide[:, 4:] = 0
    assert (gh.run(product(ones, NEW, a=wide[:, ::2])) == 2).all()


def test_an_invalid_op_raises_as_it_would_first(ones, replays):
    def messages():
        memory = ones((NEW + 4, 4))
        for changes in (
            {"out": ones((NEW + 1, 4))},
            {"b": ones((5, 4))},
            {"a": memory[:NEW], "out": memory[4:]},
            {"a": spec((NEW, 4))},
            {"out": np.broadcast_to(np.float32(1), (NEW, 4))},
            {"alpha": "2"},
        ):
            with pytest.raises(gh.OpError) as raised:
                gh.run(product(ones, NEW, **changes))
            yield str(raised.value)

    first = list(messages())
    warm_up(partial(product, ones), replays)
    assert list(messages()) == first


def test_what_torch_hides_in_a_tensor_is_still_noticed(replays):
    op_of = partial(product, torch.ones)
    warm_up(op_of, replays)
    freed = torch.ones(NEW, 4)
    freed.untyped_storage().resize_(64)
    for a, complaint in (
        (torch.ones(NEW, 4, requires_grad=True), "needs a gradient"),
        (torch.ones(NEW, 4)._neg_view(), "lazily negated"),
        (torch.ones(NEW, 4, device="meta"), "meta"),
        (freed, "shrunk"),
    ):
        with pytest.raises(gh.OpError, match=complaint):
            gh.run(op_of(NEW, a=a))
    with pytest.raises(gh.OpError, match="make_fx"):
        make_fx(lambda a: gh.run(op_of(NEW, a=a)))(torch.ones(NEW, 4))
    with pytest.raises(gh.OpError, match="transform"):
        torch.vmap(lambda a: gh.run(op_of(NEW, a=a)))(torch.ones(2, NEW, 4))
    assert len(replays) == 1


def test_parameters_are_replayed_only_without_gradients(replays):
    op_of = partial(product, torch.ones, b=torch.nn.Parameter(torch.ones(4, 4)))
    with torch.no_grad():
        warm_up(op_of, replays)
    with pytest.raises(gh.OpError, match="needs a gradient"):
        gh.run(op_of(NEW))


@dataclass(frozen=True)
class Fill:
    """It fills the result with 7, but declines `NEW` rows."""

    def prepare(self, device, frame):
        if frame.problem.m == NEW:
            raise Declined("no algorithm")
        view, out = frame.problem.result.view, frame.index("out")
        return lambda values, stream: view(values[out]).fill(7)


class Filling(Candidate):
    name, platform, ops, features = "t.filling", "cpu", frozenset({"gemm"}), GEMM_FEATURES
    is_traceable, needs = True, ("a library",)

    def __init__(self, priority_of=lambda m: 1):
        self._priority_of = priority_of

    def priority(self, problem, target):
        return self._priority_of(problem.m)

    def recipe(self, problem, target, settings):
        return Recipe(self.name, problem, (Fill(),))


def rows_of_ones(rows):
    return product(partial(np.ones, dtype=np.float32), rows)


def test_the_next_candidate_runs_if_a_replayed_step_declines(install, replays):
    install(Plugin([Filling()], interface_version=1))
    warm_up(rows_of_ones, replays)
    assert [gh.run(rows_of_ones(x))[0, 0] for x in (NEW, NEW + 1, NEW)] == [4, 7, 4]


def test_a_library_that_turns_up_is_used_for_the_next_size(install, replays, monkeypatch):
    install(Plugin([Filling()], interface_version=1))
    with monkeypatch.context() as patch:
        patch.setattr(find_device("cpu"), "lacks", lambda library: "is not imported")
        warm_up(rows_of_ones, replays)
    assert gh.run(rows_of_ones(NEW + 1))[0, 0] == 7


def test_a_candidate_that_fails_on_a_symbol_is_not_left_out(install, replays):
    install(Plugin([Filling(lambda m: 1 if m.bit_count() == 8 else 99)], interface_version=1))
    assert [gh.run(rows_of_ones(x))[0, 0] for x in (*WARM, NEW, 255)][-2:] == [4, 7]


@pytest.mark.parametrize("asker", ["candidate", "supports", "dispatch"])
def test_others_code_sees_every_size_as_a_plain_number(install, replays, asker):
    seen = []

    class Supports(Plugin):
        @hookimpl(wrapper=True)
        def supports(self, problem):
            seen.append(problem.m)
            return (yield)

    class Dispatches(Plugin):
        @hookimpl
        def dispatch(self, problem):
            seen.append(problem.m)

    candidate = Filling(lambda m: seen.append(m) or 99)
    candidate.is_traceable = False
    kind = {"candidate": partial(Plugin, [candidate]), "supports": Supports, "dispatch": Dispatches}
    install(kind[asker](interface_version=1))
    for rows in (sizes := range(130, 130 + 3 * HOT)):
        gh.run(rows_of_ones(rows))
    assert {type(x) for x in seen} == {int}
    assert set(seen) == set(sizes)


def test_an_edited_table_counts_at_the_next_size(install, replays, table, write_rows):
    install(Plugin([Filling(lambda m: 99)], interface_version=1))
    warm_up(rows_of_ones, replays)
    row = {"winner": Filling.name, "covers": {"m": [300, 399]}}
    write_rows(table, rows_of_ones(350), row, arch="cpu")
    for rows in range(280, 420):
        assert gh.run(rows_of_ones(rows))[0, 0] == (7 if 300 <= rows <= 399 else 4)
    assert len(replays) > 100


def test_a_new_size_is_still_recorded_and_reported(replays, tmp_path, monkeypatch, caplog):
    warm_up(rows_of_ones, replays)
    with caplog.at_level(logging.INFO, "glasshost.dispatch"):
        gh.run(rows_of_ones(NEW))
    assert f"gemm {NEW}x4x4" in caplog.text
    monkeypatch.setenv("GLASSHOST_RECORD", str(path := tmp_path / "recording"))
    gh.run(rows_of_ones(NEW + 1))
    assert json.loads(path.read_text())["arguments"]["a"]["shape"] == [NEW + 1, 4]


def test_threads_may_trace_and_replay_one_family_at_once(replays):
    def is_right(rows):
        a = np.full((rows, 4), rows, np.float32)
        return (gh.run(gh.Gemm(a, np.ones((4, 4), np.float32))) == 4 * rows).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(1, 400)))
    assert replays


@dataclass(slots=True)
class Slotted(Step):
    """Its base class gives it a `__dict__`, in which its field is not."""

    rows: int


@dataclass(slots=True)
class Uncompared:
    rows: int = field(compare=False)


@dataclass
class PartlySlotted(Slotted):
    more: int


@pytest.mark.parametrize("make", [Slotted, Uncompared, lambda m: PartlySlotted(m, m)])
def test_a_size_in_a_slot_is_never_taken_for_a_constant(make):
    sizes = [(m,) for m in range(130, 180)]
    for (m,), found in zip(sizes, replayed(lambda m: (make(m),), sizes), strict=True):
        assert found is None or found[0].rows == m


class Choosy(Filling):
    """It declines most sizes, by a method that no symbol has."""

    def recipe(self, problem, target, settings):
        if problem.m.bit_count() != 8:
            raise Declined("takes other sizes")
        return super().recipe(problem, target, settings)


@pytest.mark.parametrize("wins_by", ["priority", "table"])
def test_a_failure_on_a_symbol_is_not_taken_for_a_refusal(
    install, replays, table, write_rows, wins_by
):
    install(Plugin([Choosy(lambda m: 1 if wins_by == "priority" else 99)], interface_version=1))
    if wins_by == "table":
        row = {"winner": Filling.name, "covers": {"m": [1, 399]}}
        write_rows(table, rows_of_ones(350), row, arch="cpu")
    assert [gh.run(rows_of_ones(x))[0, 0] for x in (*WARM, NEW, 255)][-2:] == [4, 7]


@declared
class Head(Op):
    """Another's op. It fills its result with 4 on the CPU."""

    name = "head"

    x: object = read()
    count: int | None = constant("SymInt?", default=None)
    out: object = written(default=None)

    def validate(self, layouts):
        if f"{layouts['x'].shape[0]}" == "255":
            raise gh.OpError("x: has 255 rows")

    def result_shapes(self, operands):
        return {"out": Shaped(operands["x"].shape, "float32")}


def fill_with_four(problem, arrays):
    arrays["out"].fill(4)


HEAD = OpDefinition(
    op=Head, cpu=lambda problem: numpy_recipe(problem, fill_with_four), reference=print, cases=list
)


@pytest.mark.parametrize("is_traceable", [False, True])
def test_anothers_op_is_traced_only_if_its_definition_allows(install, replays, is_traceable):
    definition = replace(HEAD, is_traceable=True) if is_traceable else HEAD
    install(Plugin(ops=[definition], interface_version=1))
    for rows in (*WARM, NEW):
        assert (gh.run(Head(np.ones((rows, 4), np.float32))) == 4).all()
    if not is_traceable:
        with pytest.raises(gh.OpError, match="255 rows"):
            gh.run(Head(np.ones((255, 4), np.float32)))
    assert bool(replays) == is_traceable


def test_a_table_sees_each_value_of_a_plain_ops_setting(install, replays, table, write_rows):
    candidate, x = Filling(), np.ones((2, 4), np.float32)
    candidate.ops, candidate.features = frozenset({"head"}), HEAD.features
    candidate.priority = lambda problem, target: 99
    candidate.recipe = lambda problem, *_: replace(
        numpy_recipe(problem, lambda _, arrays: arrays["out"].fill(7)), candidate=Filling.name
    )
    install(Plugin([candidate], ops=[replace(HEAD, is_traceable=True)], interface_version=1))
    write_rows(table, Head(x, 255), {"winner": Filling.name}, arch="cpu")
    assert [gh.run(Head(x, count))[0, 0] for count in (*WARM, NEW, 255)][-2:] == [4, 7]
