"""The survey's shapes and peers, and the reader of tensors. tests/test_cli.py runs it whole."""

import warnings
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch

import glasshost as gh
from glasshost.bench import SURVEY, measure, results
from glasshost.bench.rows import Bar
from glasshost.bench.survey import Workload, benchmarks, log_uniform, working_peers
from glasshost.bench.timing import BenchContext
from glasshost.core.definition import distinct_parts
from glasshost.dispatch import find_device, registry
from glasshost.testing.helpers import thinned
from glasshost.tuning.timer import NotCapturable
from glasshost.verify import Mismatch
from glasshost.verify.inputs import Synthetic

BUILT_IN = [
    x for x in registry().definitions.values() if x.op.__module__.startswith("glasshost.ops.")
]
KINDS = {kind: x for part in distinct_parts(BUILT_IN, "survey") for kind, x in part().items()}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(find_device("cpu"), "cache_bytes", 4096)
    return BenchContext(find_device("cpu"), 2e-5)


def test_every_op_is_drawn(bench):
    drawn = {draw(bench, Random(0)).op.name for draw in KINDS.values()}
    assert drawn == {x.name for x in BUILT_IN}


@pytest.mark.parametrize("kind", KINDS)
def test_every_peer_computes_what_the_op_does(bench, kind):
    for seed in thinned(range(8), 8):
        title, op, peers, *_ = KINDS[kind](bench, Random(seed))
        start = {name: op.operand(name).clone() for name in op.updated}
        ours = op.split(gh.run(op.replacing(dict.fromkeys(op.outputs) | start)))
        for peer in peers.values():
            for name, theirs in op.split(peer()).items():
                expected = ours[name].float()
                if op.name in ("eigh", "svd"):  # A peer's vectors have any signs.
                    expected, theirs = expected.abs(), theirs.abs()
                error = (theirs.float().reshape(expected.shape) - expected).abs()
                share = 0.02 if ours[name].is_floating_point() else 0
                assert error.max() <= share * expected.abs().max(), title


def test_sizes_are_spread_over_the_doublings():
    random = Random(0)
    sizes = [log_uniform(random, 1, 15) for _ in range(4000)]
    assert set(sizes) == set(range(1, 16))
    assert np.bincount([x.bit_length() - 1 for x in sizes]) == pytest.approx([1000] * 4, rel=0.1)


def test_a_peer_that_refuses_is_left_out():
    peers = {"refuses": lambda: torch.ones(2) @ torch.ones(3), "runs": lambda: None}
    assert list(working_peers(peers)[0]) == ["runs"]
    with pytest.raises(gh.UnsupportedError, match="refuses"):
        working_peers({"refuses": peers["refuses"]})


def test_a_definition_alone_adds_a_kind_and_changes_no_other(bench, monkeypatch):
    def draw(bench, random):
        a = bench.random((3, 3), "float32")
        return Workload(str(random.random()), gh.Gemv(a, a[0]), {"mv": lambda: a @ a[0]})

    def survey(seed, **kinds):
        definitions = {x.name: replace(x, survey=None) for x in BUILT_IN}
        definitions["gemv"] = replace(definitions["gemv"], survey=lambda: kinds)
        monkeypatch.setattr(registry(), "definitions", definitions)
        return [(x.kind, x.work) for x in measure(SURVEY, bench.device, seed=seed, draws=2)]

    alone = survey(1, old=draw)
    assert len(set(alone)) == 2
    assert survey(1, new=draw, old=draw)[2:] == alone
    assert not set(survey(2, old=draw)) & set(alone)


def test_a_cache_write_that_skips_a_token_fails_the_check(bench, monkeypatch):
    k, v = (bench.random((300, 2, 8), "bfloat16") for _ in "kv")
    caches = [bench.random((40, 16, 2, 8), "float8_e4m3fn") for _ in "kv"]
    op = gh.WriteCache(k, v, *caches, torch.arange(300) * 2)
    results.check(op)
    for token in (1, 2, 299):
        wrong = op.replacing({"slots": op.slots.index_fill(0, torch.tensor(token), -1)})
        monkeypatch.setattr(results, "run", lambda op, candidate, wrong=wrong: gh.run(wrong))
        with pytest.raises(Mismatch):
            results.check(op)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float64", "int64", "bool"])
@pytest.mark.parametrize(
    "picks", [(), (2, None, np.array([4, 0])), (np.array([7]), 3, 5, None, 1), (np.arange(0), 1)]
)
def test_a_tensor_is_read_as_a_synthetic_array_is(bench, dtype, picks):
    tensor = (4 * bench.random((5, 6, 1), "float32")).to(getattr(torch, dtype)).permute(2, 1, 0)
    reader = results.TensorReader(tensor)
    whole = reader.whole()
    assert whole.dtype.name == reader.dtype == dtype
    assert np.array_equal(whole.astype(float), tensor.double().numpy())
    expected = Synthetic.holding(gh.spec(whole.shape, dtype), whole).take(*picks)
    assert np.array_equal(reader.take(*picks), expected)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_random_data_has_no_subnormals(bench, dtype):
    values = bench.random((1 << 18,), dtype)
    assert values.float().abs().min() >= torch.finfo(values.dtype).smallest_normal


def rows_of_both_races(bench, peers):
    """A product's row in the survey, and its row in a suite."""
    a = bench.random((3, 3), "float32")
    op, peers = gh.Gemm(a, a), {"mm": lambda: a @ a, **peers}
    (drawn,) = benchmarks(bench, [lambda: {"kind": lambda *_: Workload("", op, peers)}], 0, 1)
    return *drawn(), *bench.race("", op, [Bar("mm")], peers)


def test_a_row_says_why_a_peer_or_the_graphs_were_not_used(bench):
    def refuses():
        warnings.warn("It takes no mask.", stacklevel=1)
        raise RuntimeError("No kernel.")

    bench.graphs = mock.Mock(**{"capture.side_effect": NotCapturable("it waits")})
    drawn, fixed = (x.to_dict()["notes"] for x in rows_of_both_races(bench, {"flash": refuses}))
    assert fixed == ("not timed in graphs: it waits",)
    assert drawn == ("flash was left out: No kernel. It takes no mask.", *fixed)


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_plan_is_timed_where_there_are_graphs(bench, monkeypatch, has_graphs):
    run = mock.Mock(wraps=gh.run)
    monkeypatch.setattr("glasshost.bench.timing.run", run)
    bench.graphs = mock.Mock(capture=lambda work, repeats: work) if has_graphs else None
    assert len(rows_of_both_races(bench, {})) == 2
    assert run.called != has_graphs


def sdpa_calls(bench, monkeypatch, kind):
    sdpa = mock.Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr("glasshost.ops.attention.survey.scaled_dot_product_attention", sdpa)
    for seed in range(4):
        for peer in KINDS[kind](bench, Random(seed)).peers.values():
            peer()
    assert sdpa.called
    return sdpa.call_args_list


@pytest.mark.parametrize("kind", ["attention with a padding mask", "paged decode, uneven lengths"])
def test_a_peers_mask_needs_no_conversion(bench, monkeypatch, kind):
    for (q, _, _), options in sdpa_calls(bench, monkeypatch, kind):
        assert options["attn_mask"].dtype == q.dtype
        assert all(x % 16 == 0 for x in options["attn_mask"].stride()[:-1])


def test_an_uneven_decode_has_a_peer_with_a_groups_heads_as_queries(bench, monkeypatch):
    calls = sdpa_calls(bench, monkeypatch, "paged decode, uneven lengths")
    assert any(q.shape[1] == k.shape[1] and q.shape[2] > 1 for (q, k, _), _ in calls)
