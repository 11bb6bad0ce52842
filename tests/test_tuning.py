"""The tuner, on the CPU and with a clock that the candidates set."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from typer.testing import CliRunner

import glasshost as gh
from glasshost.cli import make_app
from glasshost.cli.explain import described_ops
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device, registry
from glasshost.dispatch.operands import Operands
from glasshost.ops.gemm import sweep
from glasshost.plugin import Plugin, Recipe
from glasshost.tables import tuning_key
from glasshost.tuning import destination, jobs
from glasshost.tuning.configs import Timing, TuningConfig, winner_among
from glasshost.tuning.recorded import recorded

A = np.ones((4, 4), np.float32)
BATCH = gh.spec((20_000, 3, 3))
NUMPY_SECONDS = 100e-6


@dataclass
class Clock:
    reading: float = NUMPY_SECONDS


@dataclass
class Ending:
    """The last step of a `Racer`."""

    racer: "Racer"
    seconds: float

    def prepare(self, device, frame):
        def launch(values, stream):
            self.racer.clock.reading = self.seconds
            self.racer.spoil(frame.problem.result, values[frame.index("out")])

        return launch


class Racer(Numpy):
    """NumPy, at a given speed for each of its `tile`s, and then perhaps something worse."""

    ops = frozenset({"gemm"})

    def __init__(self, clock, name, speeds, rank=20, spoil=lambda layout, address: None):
        self.clock, self.name, self.speeds, self.rank, self.spoil = clock, name, speeds, rank, spoil

    def priority(self, problem, target):
        return self.rank

    def recipe(self, problem, target, settings):
        tile, recipe = int(settings.get("tile", 0)), super().recipe(problem, target, settings)
        steps = *recipe.steps, Ending(self, NUMPY_SECONDS / self.speeds[tile])
        tiles = {"tile": range(len(self.speeds))}
        return replace(recipe, steps=steps, knobs={"tile": tile}, alternatives=tiles)


@pytest.fixture(autouse=True)
def clock(monkeypatch, table):
    clock, cpu = Clock(), find_device("cpu")

    def time(work, stream):
        clock.reading = NUMPY_SECONDS
        work()
        reading = clock.reading
        return lambda: reading

    monkeypatch.setattr(cpu, "time", time)
    monkeypatch.setattr(cpu, "cache_bytes", 4096)
    return clock


@pytest.fixture
def enter(install, clock):
    def add(*arguments, **keywords):
        racer = Racer(clock, *arguments, **keywords)
        install(Plugin([racer], interface_version=1))
        return racer

    return add


def rows(table):
    return json.loads(table.read_text())["rows"]


def test_the_fastest_configuration_is_used_with_no_further_step(enter, clock):
    enter("t.racer", [1.5, 3, 2])
    gh.run(op := gh.Gemm(A, A))
    report = gh.tune(op)
    assert "cpu.numpy -> t.racer:tile=1, 33.33 us, 3.00 times as fast" in str(report)
    assert (gh.explain(op).source, gh.explain(op).knobs) == ("local table", {"tile": 1})
    clock.reading = 0
    gh.run(op)
    assert clock.reading == NUMPY_SECONDS / 3
    assert "1 tuned on cpu" in str(again := gh.tune(op))
    assert again.outcomes[0].speedup == 1


def test_by_default_the_table_is_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("GLASSHOST_TUNING")
    monkeypatch.setenv("GLASSHOST_CACHE", str(tmp_path / "new"))
    assert gh.explain(gh.Gemm(A, A)).skipped == {}
    assert gh.tune(gh.Gemm(A, A)).table == str(tmp_path / "new/tuning.json")
    assert gh.explain(gh.Gemm(A, A)).source == "local table"


@pytest.mark.parametrize(
    ("speed", "is_vendor_code", "rank", "wins"),
    [
        (1.01, False, 20, False),
        (1.03, False, 20, True),
        (0.99, False, 1, True),
        (1.04, True, 1, False),
        (1.06, True, 20, True),
    ],
)
def test_a_winner_needs_its_margin(enter, speed, is_vendor_code, rank, wins):
    enter("t.racer", [speed, speed * 1.005], rank).is_vendor_code = is_vendor_code
    (outcome,) = gh.tune(gh.Gemm(A, A)).outcomes
    assert outcome.winner == ("t.racer" if wins else "cpu.numpy")


@pytest.mark.parametrize(("middle", "winner"), [(200, "best"), (99, "best"), (53, "noisy")])
def test_scattered_timings_do_not_protect_the_slow(middle, winner):
    timings = {"default": Timing(100, 0), "noisy": Timing(middle, 3), "best": Timing(50, 0)}
    recipe = Recipe("cpu.numpy", None, ())
    assert winner_among([TuningConfig(x, recipe) for x in timings], timings).selector == winner


@pytest.mark.parametrize(("microseconds", "winner"), [(5, "default"), (4.5, "other")])
def test_a_short_kernel_is_hard_to_unseat(microseconds, winner):
    timings = {"default": Timing(6e-6, 0), "other": Timing(microseconds / 1e6, 0)}
    recipe = Recipe("cpu.numpy", None, ())
    assert winner_among([TuningConfig(x, recipe) for x in timings], timings).selector == winner


def test_an_infinite_result_does_not_excuse_the_others(enter):
    def zeros_for_numbers(layout, address):
        if layout.size > 10**5:
            layout.view(address)[np.isfinite(layout.view(address))] = 0

    enter("t.racer", [50], spoil=zeros_for_numbers)
    a = gh.spec(BATCH.shape, "float16")
    assert "t.racer" in gh.tune(gh.Gemm(a, a, alpha=2e4), device="cpu").outcomes[0].rejected


def _last_of_many(layout, address):
    if layout.size > 10**5:  # No self-test is as large.
        layout.view(address)[-1, -1, -1] += 1


def _rounded(layout, address):
    layout.view(address)[...] = layout.view(address).astype(np.float16)


def _overrun(layout, address):
    gh.spec((1,)).view(address + layout.nbytes)[...] = 0


def _crash(layout, address):
    raise RuntimeError("out of luck")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_last_of_many, "wrong: in a sample of out, 1 of 9 elements are wrong; at (2, 2)"),
        (_rounded, "and one rounding"),
        (_overrun, "memory outside out was written"),
        (_crash, "RuntimeError: out of luck"),
    ],
)
def test_a_fast_but_wrong_candidate_is_rejected_and_stays_out(enter, table, spoil, reason):
    enter("t.racer", [50], rank=1, spoil=spoil)
    (outcome,) = gh.tune(op := gh.Gemm(BATCH, BATCH), device="cpu").outcomes
    assert reason in outcome.rejected["t.racer"]
    assert (outcome.before, outcome.microseconds.keys()) == ("t.racer", {"cpu.llvm", "cpu.numpy"})
    assert gh.explain(op, device="cpu").candidate == outcome.winner != "t.racer"


def test_a_result_that_is_not_written_is_seen(enter):
    racer = enter("t.racer", [50])
    racer.recipe = lambda *given: replace(Racer.recipe(racer, *given), steps=())
    assert "is nan" in gh.tune(gh.Gemm(A, A)).outcomes[0].rejected["t.racer"]


def test_a_long_batch_is_cut_short_and_its_row_covers_all_longer_ones():
    op = gh.Gemv(gh.spec((10**9, 4, 4)), gh.spec((1, 4)), c=gh.spec((10**9, 4)), bias=gh.spec((4,)))
    job = jobs.Job.of(operands := Operands(op, allow_specs=True), find_device("cpu"))
    assert job.problem.count == (256 << 20) // (4 * 24)
    assert (job.covers["batch"][1], job.key.form) == (None, tuning_key(operands.problem).form)


def test_the_callers_arrays_are_left_alone():
    gh.tune(op := gh.Gemm(A, A, c=(c := A.copy()), out=c))
    assert (c == 1).all()
    assert (gh.run(op) == 5).all()


def test_an_interruption_keeps_the_rows_so_far(enter, table, tmp_path, monkeypatch):
    def interrupt(layout, address):
        if layout.shape == (5, 5):
            raise KeyboardInterrupt

    monkeypatch.setenv("GLASSHOST_RECORD", str(tmp_path / "problems"))
    for n in (4, 5):
        gh.run(gh.Gemm(np.ones((n, n)), np.ones((n, n))))
    enter("t.racer", [2], spoil=interrupt)
    result = CliRunner().invoke(make_app(), ["tune", str(tmp_path / "problems"), "--device", "cpu"])
    assert (result.exit_code, [x["sizes"]["n"] for x in rows(table)]) == (130, [4])
    assert "1 tuned" in result.output


def _every_op():
    s, build = gh.spec, {name: x.build for name, x in described_ops().items()}
    yield gh.Gemm(s((7, 5), strides=(-9, 1)), s((3, 5, 2), strides=(0, 2, 1)), c=s((2,)), beta=2)
    yield gh.Gemm(
        s((2, 2), "fp16"), s((2, 2), "fp16"), activation=gh.Clamp(0, np.inf), out_dtype=np.float32
    )
    yield build["gemm"](3, 8, 64, format_a="e5m2", format_b="e2m1", words=True)
    yield build["gemv"](9, 5, batch=3, dtype="float64", bias=True, activation="gelu")
    yield build["masked"](70, 70, 70, mask_a=True)
    yield build["gather"](2, 40, 64, batch=9, a_count=3, format_b="e4m3", dtype="bfloat16")
    yield build["grouped"](20, 40, 64, bias=True)
    yield build["segmented"](8, 8, 64)
    yield build["moe"](5, 16, 8).replacing({"activation": gh.ClampedSwiglu(3)})
    yield build["moe"](5, 32, 32, gate="none", activation=None, format_b="uint4:block=16x1,zeros=3")
    yield build["quantize"](64, 4, down=True)
    yield build["dequantize"](4, 64)
    yield build["attention"](3, 40, batch=2, heads=2, alibi=True, cache_dtype="float8_e4m3fn")
    yield build["attention"](3, 40, heads=2, head_size=32, unpaged=True, window=9)
    new, cache = s((5, 2, 8)), s((10**9, 4, 2, 8))  # Only the pages that it reaches are made.
    yield gh.WriteCache(new, new, cache, cache, s((5,), "int32"), k_scale=s((1,)))


@pytest.mark.parametrize("op", list(_every_op()), ids=lambda op: type(op).__name__)
def test_every_op_is_recorded_read_back_and_tuned(op, tmp_path, monkeypatch):
    from glasshost.dispatch.recording import record

    monkeypatch.setenv("GLASSHOST_RECORD", str(file := tmp_path / "problems"))
    record(operands := Operands(op, allow_specs=True))
    assert gh.tune(op, device="cpu").outcomes[0].winner in ("cpu.numpy", "cpu.llvm")
    assert [x.problem for x in recorded(file)] == [operands.problem]
    assert gh.explain(op, device="cpu").source == "local table"


def test_a_programs_problems_are_recorded_once_for_each_doubling(table, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_RECORD", str(file := tmp_path / "problems"))
    ops = [gh.Gemm(np.ones((tokens, 13)), np.ones((13, 7))) for tokens in range(1, 64)]
    with gh.options(precision="fast"):
        for op in ops:
            gh.run(op)
    result = CliRunner().invoke(make_app(), ["tune", str(file), "--device", "cpu", "--json"])
    assert len(json.loads(result.output)["outcomes"]) == 6
    with gh.options(precision="fast"):
        assert {gh.explain(op).source for op in ops} == {"local table"}
    assert gh.explain(ops[0]).source == "priority"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no problems"),
        ("\n{}", "line 2: is not a recorded problem"),
        ('{"format": 1, "precision": "exact", "op": "Clamp", "arguments": {}}', "no op is named"),
        ('{"format": 2}', "its format is 2"),
    ],
)
def test_a_bad_recording_is_named(tmp_path, text, message):
    (file := tmp_path / "problems").write_text(text)
    with pytest.raises(gh.OpError, match=message):
        recorded(file)


def test_the_sweep_covers_every_batch_and_where_the_simplest_wins_its_neighbours(
    enter, monkeypatch
):
    assert {x.problem.m for x in sweep.small_squares(find_device("cpu"))} == set(range(3, 65))
    monkeypatch.setattr(sweep, "_SIDES", range(6, 8))

    def sources(*shapes, **more):
        ops = (gh.Gemm(gh.spec(x), gh.spec(x).mT if more else gh.spec(x)) for x in shapes)
        return {gh.explain(op, device="cpu").source for op in ops}

    gh.tune(device="cpu")
    assert (
        sources((6, 6), (2, 6, 6), (10**9, 7, 7)) == sources((9, 4, 4), mT=True) == {"local table"}
    )
    enter("t.racer", [2])
    gh.tune(device="cpu")
    assert sources((6, 6), (10**9, 7, 7)) == {"local table"}
    assert sources((9, 4, 4), mT=True) == {"priority"}


def test_a_sweep_reports_every_change(enter, monkeypatch):
    monkeypatch.setattr(sweep, "_SIDES", range(3, 7))
    enter("t.slow", [0.5], rank=1)
    outcomes = [x for x in gh.tune(device="cpu").outcomes if x.problem.startswith("gemm")]
    assert {(x.before, x.winner) for x in outcomes} == {("t.slow", "cpu.numpy")}


def test_a_recorded_problem_that_the_device_lacks_spoils_no_other(table, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_RECORD", str(file := tmp_path / "problems"))
    for a in (np.ones((11, 11)), np.ones((11, 11), np.float32)):
        gh.run(gh.Gemm(a, a))
    cpu = find_device("cpu")
    monkeypatch.setattr(cpu, "target", replace(cpu.target, has_float64=False))
    result = CliRunner().invoke(make_app(), ["tune", str(file), "--device", "cpu"])
    assert (result.exit_code, [x["dtype"] for x in rows(table)]) == (1, ["float32"])
    assert "float64: not tuned: no candidate takes it on cpu" in result.output


def test_in_tree_needs_a_receipt_and_keeps_other_architectures(
    enter, tmp_path, monkeypatch, write_rows
):
    shipped, op = tmp_path / "shipped.json", gh.Gemm(A[:3, :3], A[:3, :3])
    monkeypatch.setattr(sweep, "_SIDES", range(3, 4))
    monkeypatch.setattr(registry().candidates["cpu.numpy"], "table", shipped)
    enter("t.other_plugin", [9])
    write_rows(shipped, op, {"winner": "nvidia.tiled"})
    before, command = rows(shipped), ["tune", "--in-tree", "--device", "cpu"]
    assert "no shipped receipt for cpu" in str(CliRunner().invoke(make_app(), command).exception)
    assert rows(shipped) == before
    monkeypatch.setattr(destination, "has_receipt", lambda candidate, arch: True)
    assert CliRunner().invoke(make_app(), command).exit_code == 0
    assert rows(shipped)[:1] == before
    assert {(x["arch"], x["winner"]) for x in rows(shipped)[1:]} == {("cpu", "cpu.numpy")}
    assert gh.explain(op).source == "shipped table"


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((gh.Gemm(A, A), gh.Gemm(A, A[:3])), {}, "b:"),
        ((gh.Gemm(A[:0], A),), {}, "nothing to time"),
        ((A,), {}, "expected an op"),
        ((gh.Gemm(A, A),), {"tuning": False}, "turned off"),
        ((gh.Gemm(A, A),), {"batch_invariant": True}, "uses no tuning table"),
        ((gh.Gemm(A, A),), {"tuning": f"{__file__}/table.json"}, "cannot be written"),
    ],
)
def test_bad_input_writes_nothing(table, arguments, options, message):
    with gh.options(**options), pytest.raises(gh.OpError, match=message):
        gh.tune(*arguments)
    assert not list(table.parent.iterdir())


def test_a_torn_line_costs_a_warning_and_no_other_line(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_RECORD", str(file := tmp_path / "torn.jsonl"))
    for side in (41, 43):
        gh.plan(gh.Gemm(np.ones((side, side)), np.ones((side, side))))
        file.write_bytes(file.read_bytes() + b'{"format": 1, "preci')
    with pytest.warns(RuntimeWarning, match="line [24] is skipped"):
        assert [x.problem.m for x in recorded(file)] == [41, 43]
