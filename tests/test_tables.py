"""Reading tuning tables, and what their rows decide. No table is shipped for sm_80."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from hypothesis import given, settings

import glasshost as gh
from glasshost.dispatch import forget_decisions, registry
from glasshost.dispatch.operands import Operands
from glasshost.plugin import GEMM_FEATURES, Candidate, Plugin, Recipe
from glasshost.tables import Row, TableError, add_row, read_table, tuning_key
from glasshost.tables.key import Vocabulary
from glasshost.testing.strategies import paged_attentions, products, sparse_products


def squares(batch=1000, n=6, **more):
    a = gh.spec((batch, n, n))
    return gh.Gemm(a, a, **more)


OP = squares()
TIMES = {"nvidia.simt": 3.0, "nvidia.tiled": 2.0, "nvidia.cublaslt": 4.0}
TILED = {"winner": "nvidia.tiled", "microseconds": TIMES}
LIBRARY = {"winner": "nvidia.cublaslt", "microseconds": TIMES}
ROW = Row(arch="x", cores=1, op="gemm", dtype="float32", form="plain", sizes={"m": 1}, winner="a.b")


def chosen(op=OP, **how):
    explanation = gh.explain(op, arch="sm_80", **how)
    return explanation.candidate, explanation.source


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    for candidate in registry().candidates.values():
        if candidate.platform == "cuda":
            monkeypatch.setattr(candidate, "table", tmp_path / "shipped.json")
    return tmp_path / "shipped.json"


class Newcomer(Candidate):
    name, platform, ops, features = "new.comer", "cuda", frozenset({"gemm"}), GEMM_FEATURES

    def priority(self, problem, target):
        return 1

    def recipe(self, problem, target, settings):
        return Recipe(self.name, problem, ())


def test_forced_then_local_then_shipped_then_priority(table, shipped, write_rows):
    assert chosen() == ("nvidia.simt", "priority")
    write_rows(shipped, OP, TILED)
    forget_decisions()  # A shipped table is read once.
    assert chosen() == ("nvidia.tiled", "shipped table")
    write_rows(table, OP, LIBRARY)
    assert chosen() == ("nvidia.cublaslt", "local table")
    assert chosen(candidate="nvidia") == ("nvidia.simt", "forced")
    with gh.options(tuning=False):
        assert chosen() == ("nvidia.tiled", "shipped table")
    with gh.options(batch_invariant=True):
        assert chosen() == ("nvidia.simt", "priority")


def test_the_option_outranks_the_variable(table, tmp_path, write_rows):
    write_rows(table, OP, TILED)
    write_rows(tmp_path / "other.json", OP, LIBRARY)
    with gh.options(tuning=tmp_path / "other.json"), gh.options(precision="exact"):
        assert chosen()[0] == "nvidia.cublaslt"
    with gh.options(tuning=tmp_path / "typo.json"):
        assert list(gh.explain(OP, arch="sm_80").skipped.values()) == ["does not exist"]


def test_a_row_has_its_settings_and_shows_its_times(table, write_rows):
    write_rows(table, OP, {**TILED, "winner": "nvidia.simt:tier=block"})
    explanation = gh.explain(OP, arch="sm_80")
    assert (explanation.details["tier"], explanation.measured) == ("block", TIMES)
    assert f"{table}, row 1 measured m=6 n=6 k=6 batch=1000: nvidia.tiled 2 us" in str(explanation)
    assert "a near tie goes to the simpler" in str(explanation)
    assert explanation.outranked.count("nvidia.simt") == 0


def test_a_row_decides_only_among_those_it_measured(table, write_rows, install):
    install(Plugin([Newcomer()], interface_version=1))
    write_rows(table, OP, TILED)
    assert chosen() == ("new.comer", "priority")
    write_rows(table, OP, {**TILED, "rejected": {"new.comer": "wrong"}})
    assert chosen() == ("nvidia.tiled", "local table")
    write_rows(table, OP, {"winner": "nvidia.gone", "rejected": {"new.comer": "wrong"}})
    assert chosen() == ("nvidia.simt", "priority")
    write_rows(table, OP, {"winner": "nvidia.cublaslt"})  # Written by hand.
    assert chosen() == ("nvidia.cublaslt", "local table")


@pytest.mark.parametrize(
    ("op", "is_covered"),
    [
        *((squares(batch), True) for batch in (500, 2000)),
        *((squares(batch), False) for batch in (499, 2001)),
        (squares(n=7), False),
        (squares(alpha=2), False),
        (gh.Gemm(OP.a, OP.b.mT), False),
        (gh.Gemm(OP.a, gh.spec((6, 6))), False),
        (gh.Gemm(replace(OP.a, alignment=4), OP.b), False),
    ],
)
def test_what_a_row_covers(table, write_rows, op, is_covered):
    write_rows(table, OP, {**TILED, "covers": {"batch": [500, 2e3]}})
    assert (chosen(op)[1] == "local table") == is_covered


def test_the_nearest_row_wins_and_a_neighbours_times_are_not_passed_on(table, write_rows):
    wide = {"covers": {"batch": [1, None], "form": "any"}}
    sizes = {"m": 6, "n": 6, "k": 6, "batch": 10**6}
    write_rows(table, OP, {**TILED, **wide}, {**LIBRARY, **wide, "sizes": sizes})
    assert [chosen(squares(x))[0] for x in (9000, 10**9)] == ["nvidia.tiled", "nvidia.cublaslt"]
    other = gh.explain(squares(alpha=2), arch="sm_80")
    assert (other.candidate, other.measured) == ("nvidia.tiled", {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cores": 7}, "is for 7 cores, and this device has 108"),
        ({"winner": "nvidia.gone"}, "nvidia.gone, is no installed candidate"),
        ({"winner": "nvidia"}, "is no installed candidate"),
        ({"dtype": "fp32"}, "its dtype is not"),
        ({"op": "Gemm"}, "its op is not one of"),
        ({"form": "plian"}, "its form is not"),
        ({"arch": 80}, "its arch is not"),
        ({"sizes": {"M": 6, "N": 6, "K": 6}}, "its sizes should be m, n, k, batch"),
        ({"mocked": True}, "was measured on a mock"),
        ({"winner": "nvidia.splitk"}, "refuses: splits a k of at least"),
        ({"winner": "nvidia.tiled:tile=1x1x1"}, "has no tile 1x1x1"),
        ({"winner": "nvidia.simt:"}, "is not a selector"),
        ({"winer": "x"}, "unknown key 'winer'"),
        ({"cores": True}, "its cores is not a whole number"),
        ({"covers": {"batch": [9, 2]}}, "its covers is not"),
        ({"covers": {"bach": [1, 2]}}, "covers bach, which is not among its sizes"),
        ({"microseconds": {"nvidia.simt": float("nan")}}, "its microseconds is not"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_reason(table, write_rows, change, reason):
    write_rows(table, OP, {**LIBRARY, **change}, TILED)
    is_malformed = bool(read_table(table, Vocabulary.of(registry().definitions.values())).faults)
    with pytest.warns(RuntimeWarning, match="row 1 is not used") if is_malformed else nullcontext():
        explanation = gh.explain(OP, arch="sm_80")
    assert explanation.candidate == "nvidia.tiled"
    assert reason in explanation.skipped[f"{table}, row 1"]
    assert reason in str(explanation)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_crlf_and_reordered_keys_read_the_same(table, write_rows, encoding):
    write_rows(table, OP, TILED)
    plain, text = (
        read_table(table),
        json.dumps(json.loads(table.read_text()), sort_keys=True, indent=3),
    )
    table.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_table(table) == plain
    assert chosen() == ("nvidia.tiled", "local table")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"format": 1,\n"rows": [,]}', "line 3: is not JSON"),
        (b'{\n"format": 0, "rows": []}', "line 2: its format is version 0"),
        (b'{"format": 1,\n"rows": {}}', 'line 2: expected a list of "rows"'),
        (b'{"format": 1,\n"rows": [], "rows": []}', "line 2: .* 'rows' twice"),
        (b'{"format": 1,\n"rows": ["\xe9"]}', "line 2: is not UTF-8"),
        (b"[]", "line 1: expected an object"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b'{"format": 1, "rows": []}' + b" " * 16_000_000, "over 16 MB", id="large"),
    ],
)
def test_a_broken_table_costs_a_warning_and_is_never_overwritten(table, data, message):
    table.write_bytes(data)
    with pytest.warns(RuntimeWarning, match=f"table.json.*{message}"):
        explanation = gh.explain(OP, arch="sm_80")
    assert (explanation.source, list(explanation.skipped)) == ("priority", [str(table)])
    for write in (lambda: add_row(table, ROW), lambda: gh.tune(OP, device="cpu")):
        with pytest.raises(TableError, match=f"table.json.*{message}"):
            write()
    assert table.read_bytes() == data


def test_only_a_regular_file_is_a_table(table):
    os.mkfifo(table)
    with pytest.raises(TableError, match="not a regular file"):
        add_row(table, ROW)


def test_every_problem_has_a_row_that_can_be_read():
    @settings(max_examples=60)
    @given(products() | sparse_products() | paged_attentions())
    def check(op):
        key = tuning_key(Operands(op).problem)
        row = replace(ROW, op=key.op, dtype=key.dtype, form=key.form, sizes=key.sizes)
        assert Row.parse(row.to_dict()).distance(key) == (False, 0, 0)

    check()


def test_a_new_row_replaces_its_like_and_keeps_all_else(table, tmp_path):
    rows = [ROW.to_dict(), {**ROW.to_dict(), "arch": "y"}, {"sizes": {"m": 1}}, "a note"]
    (real := tmp_path / "fleet.json").write_text(
        json.dumps({"rows": rows, "by": "us", "format": 1})
    )
    real.chmod(0o664)
    table.symlink_to(real)
    add_row(table, new := replace(ROW, winner="c.d"))
    assert json.loads(real.read_text()) == {
        "format": 1,
        "by": "us",
        "rows": [*rows[1:], new.to_dict()],
    }
    assert (table.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o664)


def test_writers_at_once_lose_no_rows(table):
    program = f"""
import pathlib, sys
from glasshost.tables import Row, add_row
for m in range(25):
    row = {ROW.to_dict()} | {{"arch": sys.argv[1], "sizes": {{"m": m}}}}
    add_row(pathlib.Path({str(table)!r}), Row(**row))
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, x]) for x in "abc"]
    assert [x.wait() for x in writers] == [0, 0, 0]
    assert len(json.loads(table.read_text())["rows"]) == 75


def test_only_measured_rows_are_shipped():
    files = {x.table for x in gh.candidates() if x.table and x.table.is_file()}
    (shipped,) = map(read_table, files)
    rows = [row for each in shipped.rows.values() for _, row in each]
    assert not shipped.faults
    assert {(x.arch, x.model[:8], x.mocked) for x in rows} == {("sm_90", "NVIDIA H", False)}
    assert all(x.winner in x.microseconds and not x.rejected for x in rows)
    for n in range(3, 65):
        explanation = gh.explain(squares(10**6, n), arch="sm_90")
        assert (explanation.source, explanation.skipped) == ("shipped table", {})


@pytest.mark.parametrize("arch", ["sm80", "SM_80", "sm_80a", " Sm-80", "compute_80"])
def test_an_architecture_may_be_spelt_as_other_tools_spell_it(table, write_rows, arch):
    write_rows(table, OP, TILED | {"arch": arch})
    assert chosen() == ("nvidia.tiled", "local table")


def test_rows_for_an_unknown_architecture_are_reported_and_those_for_another_are_not(
    table, write_rows
):
    write_rows(table, OP, *(TILED | {"arch": x} for x in ("ampere", "gfx942:xnack-", "cpu")))
    assert list(gh.explain(OP, arch="sm_80").skipped) == [f"{table}, rows for 'ampere'"]
