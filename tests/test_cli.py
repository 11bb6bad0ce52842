import json
import subprocess
import sys
from unittest import mock

import pytest

import glasshost as gh
from glasshost import bench
from glasshost.bench.rows import Bar, Row
from glasshost.cli import main
from glasshost.ops.gemm import cpu_epilogue
from glasshost.ops.linalg.bench import suite as linalg_suite
from glasshost.testing.helpers import thinned


@pytest.fixture
def glasshost(monkeypatch, capsys):
    """Runs a command line, and returns its status, output and errors."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["glasshost", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_python_dash_m():
    listed = subprocess.check_output([sys.executable, "-m", "glasshost", "devices", "--json"])
    assert json.loads(listed)["devices"][-1]["name"] == "cpu"


@pytest.mark.parametrize("command", ["devices", "candidates"])
def test_listings(glasshost, command):
    assert "cpu" in glasshost(command)[1]
    assert any(
        row["name"].startswith("cpu")
        for row in json.loads(glasshost(f"{command} --json")[1])[command]
    )


def test_explain(glasshost):
    line = "explain gemm 32x32x32 --batch 1000 --dtype float32 --arch sm_90"
    status, text, _ = glasshost(line)
    assert status == 0
    assert "runs     nvidia.simt" in text
    assert json.loads(glasshost(f"{line} --json")[1])["details"]["tier"] == "warp"


def test_explain_passes_every_flag_on(glasshost):
    flags = "--c --bias --transpose-a --activation relu --out-dtype fp16 --batch-invariant"
    assert json.loads(glasshost(f"explain gemv 3x5 {flags} --device cpu --json")[1])["problem"] == (
        "gemv 3x5, float32, batch_invariant, bias, c, mixed_types, relu, strided"
    )


def test_explain_takes_options_anywhere_and_names_in_any_case(glasshost):
    text = glasshost("explain --device cpu GEMM --transpose-b 3X4x5 --json")[1]
    assert json.loads(text)["problem"] == "gemm 3x4x5, float32, strided"


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("1x512", "paged_attention 1x512, batch 1, 32/32 heads of 128, bfloat16, causal"),
        ("3x500 --unpaged", "attention 3x500, batch 1, 32/32 heads of 128, bfloat16"),
        (
            "3x64 --batch 5 --heads 6 --kv-heads 2 --head-size 80 --dtype fp16 --no-causal "
            "--cache-dtype float8_e5m2 --window 9 --softcap 30 --sinks --alibi --batch-invariant",
            "paged_attention 3x64, batch 5, 6/2 heads of 80, float16, alibi, batch_invariant, "
            "float8_e5m2, mixed_types, sinks, softcap, window",
        ),
        (
            "3x5 --unpaged --causal --out-dtype fp32",
            "attention 3x5, batch 1, 32/32 heads of 128, bfloat16, causal, mixed_types",
        ),
    ],
)
def test_explain_attention(glasshost, flags, problem):
    status, text, _ = glasshost(f"explain attention {flags} --device cpu --json")
    assert (status, json.loads(text)["problem"]) == (0, problem)


def test_explain_attention_sizes_the_cache(glasshost):
    with mock.patch.object(gh, "explain", wraps=gh.explain) as explain:
        glasshost("explain attention 1x100 --batch 3 --page-size 48 --device cpu")
    assert explain.call_args.args[0].k_cache.shape == (9, 48, 32, 128)


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ("masked 70x5x130", {"a": (70, 130), "b": (130, 5), "mask_out": (2, 1)}),
        (
            "masked 70x5x130 --batch 2 --block-size 32 --mask-a --mask-b",
            {"a": (2, 70, 130), "b": (2, 130, 5), "mask_a": (2, 3, 5), "mask_b": (2, 5, 1)},
        ),
        ("gather 3x4x5 --batch 6", {"a": (6, 3, 5), "b": (8, 5, 4), "b_index": (6,)}),
        (
            "gather 3x4x5 --batch 6 --experts 2 --a-count 7 --bias",
            {"a": (7, 3, 5), "b": (2, 5, 4), "bias": (2, 4), "a_index": (6,), "b_index": (6,)},
        ),
        (
            "grouped 3x4x5 --experts 2 --bias",
            {"x": (3, 5), "w": (2, 5, 4), "bias": (2, 4), "offsets": (3,)},
        ),
        ("segmented 3x4x5 --segments 6", {"a": (3, 5), "b": (5, 4), "segments": (6, 2)}),
        (
            "gemm 3x4x64 --format-a e5m2 --format-b e2m1 --batch 2",
            {"a": (2, 3, 64), "a_scales": (2, 3, 2), "b": (2, 32, 4), "b_scales": (2, 2, 4)},
        ),
        (
            "grouped 3x4x64 --format-b e2m1 --words",
            {"x": (3, 64), "w": (8, 8, 4), "w_scales": (8, 2, 4), "offsets": (9,)},
        ),
        (
            "gather 3x4x32 --format-b e4m3",
            {"a": (1, 3, 32), "b": (8, 32, 4), "b_scales": (8, 1, 4), "b_index": (1,)},
        ),
        (
            "gemm 3x4x304 --format-b uint4:block=128x1,scales=bf16,zeros=uint8,factor=2 --words",
            {"a": (3, 304), "b": (38, 4), "b_scales": (3, 4), "b_zeros": (3, 4)},
        ),
        (
            "gemv 200x300 --format-a e4m3:block=128x128,factor=fp32 --batch 2",
            {"a": (2, 200, 300), "a_scales": (2, 2, 3), "a_factor": (2,), "x": (2, 300)},
        ),
        ("dequantize 64x3 --down --words --batch 2", {"elements": (2, 16, 3), "scales": (2, 2, 3)}),
    ],
)
def test_explain_shapes_the_operands(glasshost, flags, shapes):
    with mock.patch.object(gh, "explain", wraps=gh.explain) as explain:
        assert glasshost(f"explain {flags} --device cpu")[0] == 0
    assert {name: x.shape for name, x in explain.call_args.args[0].arrays().items()} == shapes


@pytest.mark.parametrize("op", ["masked", "gather", "grouped", "segmented"])
def test_explain_passes_flags_on_to_the_sparse_products(glasshost, op):
    flags = "--dtype bf16 --out-dtype fp32 --transpose-b --device cpu --json"
    problem = json.loads(glasshost(f"explain {op} 3x4x5 {flags}")[1])["problem"]
    assert problem.startswith(f"{op}_gemm 3x4x5")
    assert problem.endswith("bfloat16, mixed_types, strided")


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("quantize 3x64", "quantize 3x64, float32, float8_e4m3fn"),
        (
            "quantize 64x3 --down --dtype bf16 --format e2m1 --rounding rceil",
            "quantize 3x64, bfloat16, float4_e2m1fn, rceil",
        ),
        (
            "quantize 3x70 --format e4m3:block=1x128",
            "quantize 3x70, float32, float8_e4m3fn, quantized",
        ),
        ("dequantize 3x64 --format e5m2 --out-dtype fp16", "dequantize 3x64, float16, float8_e5m2"),
    ],
)
def test_explain_conversions(glasshost, flags, problem):
    assert json.loads(glasshost(f"explain {flags} --device cpu --json")[1])["problem"] == problem


def test_explain_stores_mx_weights_by_rows_of_k(glasshost):
    with mock.patch.object(gh, "explain", wraps=gh.explain) as explain:
        glasshost("explain gemm 3x4x64 --format-b e2m1 --transpose-b --device cpu")
    b = explain.call_args.args[0].b
    assert (b.elements.strides, b.scales.strides) == ((1, 32), (1, 2))


def test_explain_exits_with_1_when_nothing_would_run(glasshost):
    status, text, _ = glasshost("explain gemm 99x99x99 --arch sm_90 --candidate nvidia.simt")
    assert status == 1
    assert "takes sides up to 64" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain gemm 32x32", "expected MxNxK"),
        ("explain gemv 3x3x3", "expected MxN"),
        ("explain conv 3x3", "conv"),
        ("explain attention 3x3x3", "expected LqxLk"),
        ("explain attention 3x3 --bias", "--bias: does not apply to attention"),
        ("explain attention 3x3 --unpaged --page-size 16", "--page-size: does not apply"),
        ("explain attention 3x3 --kv-heads 5", "expected a divisor"),
        ("explain gemm 3x3x3 --no-causal", "--no-causal: does not apply to gemm"),
        ("explain gemm 3x3x3 --window 0", "--window: does not apply to gemm"),
        ("explain gemv 3x3 --transpose-b", "--transpose-b: does not apply to gemv"),
        ("explain grouped 3x3", "expected TxNxK"),
        ("explain grouped 3x3x3 --batch 2", "--batch: does not apply to grouped"),
        ("explain masked 3x3x3 --block-size 48", "block_size: "),
        ("explain segmented 3x3x3 --bias", "--bias: does not apply to segmented"),
        ("explain gemm 3x3x48 --format-b e4m3", "expected a multiple of 32"),
        ("explain gemm 3x3x32 --format-a e3m2", "format: expected one of"),
        ("explain gemm 3x3x32 --words", "--words: applies only to"),
        ("explain grouped 3x3x32 --format-a e4m3", "--format-a: does not apply to grouped"),
        ("explain quantize 3x32 --rounding up", "rounding: expected"),
        ("explain gemm 3x3x3 --dtype float8", "unsupported type float8"),
        ("explain gemm 3x3x3 --arch sm_90 --device cpu", "not both"),
        ("check --device cpu --candidate nvidia", "has none named"),
        ("check --device cpu --arrays pandas", "arrays: expected"),
        ("check --match nothing-at-all", "no case"),
        ("check --device cpu --candidate nvidia --processes 2", "has none named"),
        ("check --processes 0", "--processes"),
        ("bench --suite huge", "expected one of attention, cpu, gemm"),
        ("bench --plot chart.doc", "expected a .png"),
    ],
)
def test_bad_usage_exits_with_2(glasshost, line, message):
    status, _, errors = glasshost(line)
    assert status == 2
    assert message in errors


def test_check_passes_and_can_fail(glasshost, monkeypatch):
    status, text, _ = glasshost("check --device cpu --match GELUs --json")
    assert (status, json.loads(text)["tallies"]["cpu.numpy"]["claimed"]) == (0, 2)
    monkeypatch.setattr(cpu_epilogue, "_activate", lambda *_: None)
    status, text, _ = glasshost("check --device cpu --match GELUs")
    assert status == 1
    assert "FAILED cpu.numpy on the two GELUs" in text


def test_check_reports_the_same_from_several_processes(glasshost):
    line = "check --device cpu --arrays numpy --quick --match stride --json"
    alone, shared = glasshost(line), glasshost(f"{line} --processes 2")
    assert json.loads(alone[1])["tallies"]["cpu.numpy"]["passed"] >= 2
    assert shared[:2] == alone[:2]


@pytest.mark.parametrize("suite", sorted(bench.suites().keys() - {bench.SURVEY}))
def test_every_suite_runs(glasshost, suite, monkeypatch):
    monkeypatch.setattr("glasshost.cpu.device.CpuDevice.cache_bytes", 4096)
    # Each of these shapes compiles a kernel of its own.
    monkeypatch.setattr(linalg_suite, "SHAPES", thinned(linalg_suite.SHAPES, 8))
    status, text, _ = glasshost(f"bench --device cpu --suite {suite} --scale 0.00002 --json")
    rows = json.loads(text)["suites"][suite]
    assert status == 0
    assert len(rows) >= 2
    assert all(row["ratio"] > 0 and row["must"] is None for row in rows)


def test_the_survey_runs_and_sums_up_each_kind(glasshost, monkeypatch):
    monkeypatch.setattr("glasshost.cpu.device.CpuDevice.cache_bytes", 4096)
    line = "bench --device cpu --suite survey --scale 0.00002"
    status, text, _ = glasshost(f"{line} --seed 5 --draws 2 --json")
    report = json.loads(text)
    rows = report["suites"]["survey"]
    assert (status, report["seed"], len(rows)) == (0, 5, 2 * len(report["kinds"]))
    for kind, summary in report["kinds"].items():
        low, high = sorted(row["ratio"] for row in rows if row["kind"] == kind)
        assert summary["geometric_mean"] == pytest.approx((low * high) ** 0.5)
        assert summary["worst"][0]["ratio"] == low

    _, text, _ = glasshost(f"{line} --seed 6 --draws 1")
    assert all(kind in text.partition("geometric mean")[2] for kind in report["kinds"])
    assert not all(row["work"] in text for row in rows[::2])


def test_the_definitions_say_which_suites_run_by_default(glasshost):
    assert json.loads(glasshost("bench --device cpu --list --json")[1])["default"] == ["cpu"]
    on_gpu = bench.default_suites(mock.Mock(place="a GPU"))
    assert bench.suites().keys() - on_gpu == {"cpu", "model", "survey", "tuned"}


def test_bench_times_no_wrong_result(glasshost, monkeypatch):
    monkeypatch.setattr("glasshost.cpu.device.CpuDevice.cache_bytes", 4096)
    monkeypatch.setattr(cpu_epilogue, "_activate", lambda *_: None)
    status, text, errors = glasshost("bench --device cpu --suite gemm --scale 0.00002")
    assert status == 1
    assert "torch.mm" in text
    assert "gelu_tanh" not in text
    assert "a result was wrong" in errors


def test_a_missed_bar_exits_with_1_and_is_drawn(glasshost, monkeypatch, tmp_path):
    rows = [Row.against(Bar("peer", 1.1), "work", "cpu.numpy", 2.0, 2.0)]
    monkeypatch.setattr(bench, "measure", lambda *_, **__: rows)
    status, text, _ = glasshost(f"bench --device cpu --plot {tmp_path}/chart.png")
    assert status == 1
    assert "MISSED" in text
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
