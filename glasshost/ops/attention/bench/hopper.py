"""Attention in the suite `hopper`. It is bound by arithmetic, and has peers that use `wgmma`."""

from collections.abc import Iterator
from functools import partial

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import plan
from glasshost.ops.attention.bench import features, latent
from glasshost.ops.attention.bench.generic import (
    CUDNN,
    decodes,
    paged,
    prefills,
    race_sdpa,
    shrunk,
    unpaged,
)

FULL, APART = "our full causal", "our two parts apart"


def _race_prefill(bench: BenchContext, batch: int, length: int, must: float) -> list[Row]:
    op = paged(bench, prefills(bench, batch, length))
    return race_sdpa(bench, f"causal prefill {batch}x{length}", op, Bar(CUDNN, must, 1.05))


def _race_window(bench: BenchContext) -> list[Row]:
    full = paged(bench, prefills(bench, 4, 4096))
    sinks = bench.random((full.q.shape[1],), "float32")
    op = full.replacing({"sinks": sinks, "window": shrunk(bench, 1024)})
    title = "causal prefill 4x4096, sinks, window 1024"
    return bench.race(title, op, [Bar(FULL, 1.6, 2.0)], {FULL: plan(full)})


def _race_mixed(bench: BenchContext) -> list[Row]:
    chunk, others = [(shrunk(bench, 2048), shrunk(bench, 4096))], decodes(bench, 63, 4096)
    peers = {APART: plan(paged(bench, chunk), paged(bench, others))}
    title = "a chunk of 2048 in 4096 and decode 63x4096"
    return bench.race(title, paged(bench, chunk + others), [Bar(APART, 0.9, 1.25)], peers)


def _race_unpaged(bench: BenchContext, head_size: int) -> list[Row]:
    op = unpaged(bench, 4, 4096, sizes=(head_size, head_size))
    return race_sdpa(bench, f"unpaged causal 4x4096, D = {head_size}", op, Bar(CUDNN, 0.88, 1.05))


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    for batch, length, must in (
        (1, 512, 0.88),
        (16, 1024, 0.80),
        (4, 4096, 1.05),
        (1, 16384, 0.88),
    ):
        yield partial(_race_prefill, bench, batch, length, must)
    yield partial(_race_window, bench)
    yield partial(_race_mixed, bench)
    for head_size in (64, 128, 256):
        yield partial(_race_unpaged, bench, head_size)
    yield from features.benchmarks(bench)
    yield from latent.benchmarks(bench)
