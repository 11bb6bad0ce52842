"""Latent attention's decodes, which are bound by memory, or with many heads by arithmetic."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import COPY, BenchContext
from glasshost.ops.attention.bench.generic import decodes, paged
from glasshost.ops.attention.op import PagedAttention

MM_RATE = "torch.mm's FLOP/s"
BARS = {16: Bar(COPY, 0.75, 0.92), 128: Bar(MM_RATE, 0.60, 0.80)}

_KEY_SIZE, _VALUE_SIZE, _MM_SIDE = 576, 512, 4096


def latent(bench: BenchContext, batch: int, length: int, heads: int) -> PagedAttention:
    op = paged(
        bench, decodes(bench, batch, length), heads=(heads, 1), head_size=_KEY_SIZE, page_size=64
    )
    values = {"v_cache": op.k_cache[..., :_VALUE_SIZE], "out": op.out[..., :_VALUE_SIZE].clone()}
    return op.replacing(values)


def race(bench: BenchContext, title: str, op: PagedAttention, bar: Bar) -> Row:
    keys = int(op.kv_lens.sum())
    traffic = op.q.nbytes + op.out.nbytes + keys * op.k_cache[0, 0].nbytes
    (side,) = bench.sides(_MM_SIDE)
    a = bench.random((side, side), "bfloat16")
    (row,) = bench.race(title, op, [bar], {MM_RATE: partial(torch.mm, a, a.T)}, traffic=traffic)
    share = keys * op.q.shape[1] * (_KEY_SIZE + _VALUE_SIZE) / side**3
    return row if bar.peer == COPY else replace(row, peer_seconds=row.peer_seconds * share)


def _listed(bench: BenchContext, heads: int) -> list[Row]:
    title = f"latent decode 64x4096, {heads} heads"
    return [race(bench, title, latent(bench, 64, 4096, heads), BARS[heads])]


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    return (partial(_listed, bench, heads) for heads in BARS)
