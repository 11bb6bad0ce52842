import json
import runpy
from dataclasses import replace
from functools import reduce
from importlib import resources
from pathlib import Path

import pytest
from typer.testing import CliRunner

import glasshost as gh
from glasshost import verify
from glasshost.cli import make_app
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device
from glasshost.dispatch.plugins import forget_decisions
from glasshost.dispatch.receipts import has_receipt, read_passes
from glasshost.plugin import Plugin
from glasshost.verify import receipt

FILE = "glasshost-receipt-cpu.json"


class Twin(Numpy):
    name = "twin.numpy"
    variants = ("algorithm=auto",)

    def recipe(self, problem, target, settings):
        return replace(super().recipe(problem, target, settings), candidate=self.name)


@pytest.fixture
def twin(install):
    install(Plugin([candidate := Twin()], interface_version=1))
    return candidate


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs `glasshost check --receipt` on a suite of one case."""
    monkeypatch.chdir(tmp_path)
    only = [x for x in verify.cases() if x.name == "meaningless strides"]
    for module in (verify, receipt):
        monkeypatch.setattr(module, "cases", lambda **_: only)
    command = ["check", "--receipt", "--device", "cpu"]
    return lambda *more: CliRunner().invoke(make_app(), [*command, *more])


@pytest.fixture
def release_check(tmp_path, monkeypatch):
    """The script's `main`, where NVIDIA has one candidate and a current receipt in `nvidia`."""
    nvidia = Twin()
    nvidia.name = "nvidia.twin"
    (tmp_path / "nvidia").mkdir()
    ship(tmp_path / "nvidia", "sm_90.json", nvidia, arch="sm_90")
    main = runpy.run_path(Path(__file__).parent.parent / "scripts/stale_receipts.py")["main"]

    def run(*others):
        monkeypatch.setattr(receipt, "candidates", lambda: [nvidia, *others])
        return main()

    return run


def ship(folder, file, candidate, arch="cpu", **result):
    result = {"source": candidate.source_hash(), "passed": 9, "failed": {}, **result}
    text = json.dumps({"format": 1, "arch": arch, "candidates": {candidate.name: result}})
    (folder / file).write_text(text)
    candidate.receipts = folder
    forget_decisions()  # The folder is listed only once.


def test_a_receipt_that_check_writes_is_read_back(check, tmp_path):
    assert check("--candidate", "cpu.numpy").exit_code == 0
    (file,) = tmp_path.iterdir()
    assert read_passes(file) == {("cpu", "cpu.numpy", Numpy().source_hash())}


def test_a_run_of_some_candidates_is_merged_into_the_receipt(check, twin, tmp_path):
    old = json.loads((Path(__file__).parent / "released/receipt-1.json").read_text())
    old["candidates"]["twin.numpy"] = {"source": "older", "passed": 1, "failed": {"a": "wrong"}}
    (tmp_path / FILE).write_text(json.dumps(old | {"arch": "cpu"}))
    assert check("--candidate", "twin.numpy", "--candidate", "cpu").exit_code == 0
    new = json.loads((tmp_path / FILE).read_text())["candidates"]
    assert new.keys() == {"cpu.llvm", "cpu.numpy", "cpu.torch", *old["candidates"]}
    assert (new["twin.numpy"]["passed"], new["twin.numpy"]["failed"]) == (2, {})
    assert new["twin.numpy"]["source"] == twin.source_hash()
    assert new["nvidia.simt"].pop("run")["model"] == old["model"]
    assert new["nvidia.simt"] == old["candidates"]["nvidia.simt"]


def run_of(*failed, arrays="torch", model="H100", source="same", name="k"):
    result = {"source": source, "passed": 5, "failed": dict.fromkeys(failed, "wrong")}
    return {"format": 1, "arrays": arrays, "model": model, "candidates": {name: result}}


@pytest.mark.parametrize(
    ("later", "left"),
    [
        ([run_of()], ""),
        ([run_of(arrays="numpy", source="edited")], ""),
        ([run_of(arrays="numpy")], "a"),
        ([run_of(model="H200")], "a"),
        ([run_of(arrays="numpy"), run_of(arrays="numpy")], "a"),
        ([run_of(arrays="numpy"), run_of()], ""),
        ([run_of(arrays="numpy", name="other"), run_of(arrays="numpy")], "a"),
        ([run_of("b", arrays="numpy")], "ab"),
        ([run_of("b", arrays="numpy"), run_of()], "b"),
        ([run_of("a", arrays="numpy"), run_of(arrays="numpy")], "a"),
    ],
)
def test_a_failure_stays_until_the_same_arrays_and_model_pass(later, left):
    result = reduce(receipt.merged, later, run_of("a"))["candidates"]["k"]
    assert result["failed"].keys() == set(left)


@pytest.mark.parametrize("text", ["{", '{"format": 1, "arch": "sm_90", "candidates": {}}'])
def test_a_file_that_cannot_be_merged_into_is_left_alone(check, tmp_path, text):
    (tmp_path / FILE).write_text(text)
    assert "cannot merge" in str(check("--candidate", "cpu").exception)
    assert (tmp_path / FILE).read_text() == text


def test_shipped_receipts_combine_and_a_failure_outweighs_a_pass(twin, tmp_path):
    ship(tmp_path, "old.json", twin, source="older", failed={"a case": "wrong"})
    assert not has_receipt(twin, "cpu")
    ship(tmp_path, "new.json", twin)
    assert has_receipt(twin, "cpu")
    assert not has_receipt(twin, "sm_90")
    ship(tmp_path, "other.json", twin, failed={"a case": "wrong"})
    assert not has_receipt(twin, "cpu")


@pytest.mark.parametrize(
    ("result", "status"),
    [({}, 0), ({"passed": 0}, 0), ({"source": "older"}, 1), ({"failed": {"a case": "wrong"}}, 1)],
)
def test_the_release_check_names_what_is_stale(
    twin, release_check, tmp_path, capsys, result, status
):
    ship(tmp_path, "cpu.json", twin, **result)
    assert release_check(Numpy(), twin) == status
    assert ("check --receipt --candidate twin.numpy\n" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize("name", ["sm_90.json", "sm_100.json"])
def test_the_release_check_fails_on_an_unreadable_receipt(release_check, tmp_path, capsys, name):
    (tmp_path / "nvidia" / name).write_text("<<<<<<< HEAD")
    assert release_check() == 1
    assert f"{name} cannot be read" in capsys.readouterr().out


@pytest.mark.parametrize("left", [None, '{"format": 1, "arch": "sm_90", "candidates": {}}'])
def test_the_release_check_needs_nvidias_hopper_receipt(release_check, tmp_path, capsys, left):
    (file := tmp_path / "nvidia/sm_90.json").unlink()
    if left:
        file.write_text(left)
    assert release_check() == 1
    assert "ships no receipt for sm_90" in capsys.readouterr().out


def test_a_receipt_is_of_the_source_that_the_run_began_with(monkeypatch):
    (candidate,) = (x for x in gh.candidates() if x.name == "cpu.numpy")
    before, only = candidate.source_hash(), verify.cases()[:1]
    monkeypatch.setattr(receipt, "cases", lambda: only)

    def edit():
        monkeypatch.setattr(type(candidate), "source_hash", lambda _: "edited")

    made = receipt.make_receipt(verify.check("cpu", only=only, progress=edit), find_device("cpu"))
    assert made["candidates"]["cpu.numpy"]["source"] == before


@pytest.mark.parametrize("narrowing", [["--quick"], ["--match", "a"], ["--candidate", "cpu:a=b"]])
def test_a_receipt_needs_the_whole_suite(narrowing):
    result = CliRunner().invoke(make_app(), ["check", "--receipt", "--device", "cpu", *narrowing])
    assert "needs the whole suite" in str(result.exception)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 2}', '{"format": 1, "candidates": 3}'])
def test_a_damaged_receipt_costs_a_warning_and_vouches_for_nothing(tmp_path, text):
    (file := tmp_path / "receipt.json").write_text(text)
    with pytest.warns(RuntimeWarning, match="is not used"):
        assert read_passes(file) == set()


def test_the_shipped_receipts_are_of_a_real_hopper_card():
    files = list(resources.files("glass_nvidia").joinpath("receipts").iterdir())
    assert {arch for file in files for arch, _, _ in read_passes(file)} == {"sm_90"}
    assert all(json.loads(x.read_text())["model"].startswith("NVIDIA H") for x in files)
