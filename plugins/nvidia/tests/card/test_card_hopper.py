"""What the conformance suite leaves out for the wgmma kernels: graphs, threads, random lengths."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glasshost as gh
from glasshost.ops.attention.cases.paging import paged, ramp
from glasshost.testing.helpers import check_op

pytestmark = pytest.mark.usefixtures("hopper_card")

ATTENTION, GROUPED = "nvidia.attention_wgmma", "nvidia.grouped_wgmma"


def on_card(torch, op):
    return op.replacing({name: torch.tensor(x, device="cuda") for name, x in op.arrays().items()})


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 150), st.integers(0, 3000)), min_size=1, max_size=5),
    st.sampled_from([(1, 1), (3, 1), (8, 2), (10, 2)]),
    st.sampled_from([(64, 8), (128, 16), (256, 64), (128, 1)]),
    st.booleans(),
    st.none() | st.integers(1, 2500),
)
def test_any_lengths_and_window(lengths, heads, sizes, causal, window):
    normal = np.random.default_rng(0).standard_normal
    rest = {"head_size": sizes[0], "page_size": sizes[1], "causal": causal, "window": window}
    op = paged(lengths, normal, normal, normal, heads=heads, padding=1, **rest)
    check_op(op, "cuda:0", ATTENTION)
    check_op(op, "cuda:0", "nvidia.attention_cluster:path=3d")


def test_a_graph_follows_lengths_that_are_edited_in_place(torch):
    op = on_card(torch, ramp((100, 4000), (1, 4000)))
    gh.run(op, candidate=ATTENTION)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gh.run(op, candidate=ATTENTION)
    # The long ones are split, and the short ones are not.
    for chunk, decode in ([4000, 1], [177, 3999], [100, 9]) * 20:
        op.kv_lens.copy_(torch.tensor([chunk, decode]))
        graph.replay()
        expected = [position / 2 for position in (*range(chunk - 100, chunk), decode - 1)]
        assert result[:, 0, 0].tolist() == pytest.approx(expected, rel=2e-3)


def test_threads_that_each_bring_new_arrays(torch):
    start = threading.Barrier(8, timeout=60)

    def worker(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            offsets = torch.tensor([0, 100, 300], device="cuda")
            x = torch.ones(300, 64, device="cuda", dtype=torch.float16)
            weights = [x.new_full((2, 64, 256), value + i / 2) for i in (0, 1)]
            start.wait()
            ops = [gh.GroupedGemm(x, w, offsets) for w in weights] * 50
            results = [gh.run(op, candidate=GROUPED) for op in ops]
            return [torch.stack(results[i::2]).unique().tolist() for i in (0, 1)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(worker, range(8))) == [[[64 * x], [64 * x + 32]] for x in range(8)]


def test_the_same_bits_whatever_the_order_of_the_work_tiles(torch):
    normal = np.random.default_rng(0).standard_normal
    lengths = [(900, 2900), *[(1, 137 * i) for i in range(1, 30)], (1, 9000)]
    op = on_card(torch, paged(lengths, normal, normal, normal, heads=(8, 2)))
    first = gh.run(op, candidate=ATTENTION)
    assert all(torch.equal(gh.run(op, candidate=ATTENTION), first) for _ in range(200))


@pytest.mark.parametrize("lengths", [(1, 100), (1, 900), (1, 9000), (200, 200), (200, 9000)])
def test_attention_waits_for_the_kernel_that_writes_its_values(torch, lengths):
    op = on_card(torch, ramp(lengths))
    gh.run(op)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for value in range(8):
            op.v_cache.fill_(value)
            results.append(gh.run(op))
    for _ in range(20):
        graph.replay()
        assert [x.unique().tolist() for x in results] == [[value] for value in range(8)]


def test_a_kernel_that_starts_early_waits_for_whatever_came_before(torch):
    ones = torch.ones(4096, 1024, device="cuda", dtype=torch.bfloat16)
    weights = gh.Dequantize(*(x.T for x in gh.run(gh.Quantize(ones, "e2m1"))), "e2m1")
    x, source, side = torch.zeros_like(ones), ones.clone(), torch.cuda.Stream()

    def on_the_side():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(1_000_000)
            x.add_(1)
        torch.cuda.current_stream().wait_stream(side)

    def steps():
        results = []
        for change in (lambda: x.copy_(source), lambda: x.add_(1), on_the_side):
            change()
            results.append(gh.run(gh.Gemm(x[-16:], weights), candidate="nvidia.mx_stream"))
        return torch.stack(results)

    def found(results):
        return [each.unique().tolist() for each in results / 1024]

    assert found(steps()) == [[1], [2], [3]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = steps()
    for value in range(20):
        source.fill_(value)
        graph.replay()
        assert found(results) == [[value], [value + 1], [value + 2]]
