"""Files that releases wrote must open, whole, for ever. A format's new number adds a file here."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import glasshost as gh
from glasshost.cli import make_app
from glasshost.dispatch.discovery import find_target
from glasshost.dispatch.lookup import LOCAL, table_at
from glasshost.dispatch.receipts import read_passes
from glasshost.tables import TuningKey, read_table
from glasshost.tuning.recorded import recorded

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def rows_of(path):
    return json.loads(path.read_text())["rows"]


def test_every_line_of_a_recording_is_tuned(table):
    recording = RELEASED / "recording-1.jsonl"
    assert len(recorded(recording)) == 13
    done = CliRunner().invoke(make_app(), ["tune", str(recording), "--device", "cpu"])
    assert done.exit_code == 0, done.output
    assert len(rows_of(table)) == 13


@pytest.mark.parametrize("scalars", [{"beta": 0.5}, {"alpha": 1e40}, {"alpha": 1e-50}])
def test_a_recording_may_hold_scalars_that_the_ops_refuse(tmp_path, scalars):
    a = {"shape": [4, 4], "dtype": "float32"}
    entry = {"format": 1, "precision": "exact", "op": "Gemm"}
    (file := tmp_path / "old.jsonl").write_text(
        json.dumps(entry | {"arguments": {"a": a, "b": a, **scalars}})
    )
    assert [x.problem.m for x in recorded(file)] == [4]


def test_a_table_keeps_its_rows_when_it_is_tuned_into(table):
    shutil.copy(RELEASED / "table-1-cpu.json", table)
    before = rows_of(table)
    assert read_table(table).faults == {}
    a = np.ones((37, 37), "float32")
    gh.tune(gh.Gemm(a, a), device="cpu")
    assert rows_of(table)[:-1] == before


def test_each_row_of_a_table_decides_its_own_problem():
    path, target, skipped = RELEASED / "table-1-sm_90.json", find_target("sm_90", {}), {}
    names, table = {x.name for x in gh.candidates()}, table_at(LOCAL, path, target, skipped)
    for row in rows_of(path):
        key = TuningKey(row["op"], row["dtype"], row["form"], row["sizes"], {})
        assert next(table.rows_for(key, target, None, skipped)).row.winner == row["winner"]
        assert row["winner"].partition(":")[0] in names
    assert skipped == {}


def test_a_receipt_is_read():
    assert {arch for arch, _, _ in read_passes(RELEASED / "receipt-1.json")} == {"sm_90"}
