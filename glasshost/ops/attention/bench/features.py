"""Masks, packed requests, other caches, narrower values and `lse`, in the suite `hopper`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from glasshost.arrays.dtypes import FP8
from glasshost.bench.results import with_results
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import plan
from glasshost.ops.attention.bench.generic import (
    CUDNN,
    decodes,
    paged,
    prefills,
    race_sdpa,
    unpaged,
)
from glasshost.ops.attention.op import Attention

WITHOUT = "ours without it"


def _race_dense_mask(bench: BenchContext) -> list[Row]:
    plain = unpaged(bench, 4, 4096)
    length = plain.q.shape[1]
    mask = torch.ones(length, length, dtype=torch.bool, device=plain.q.device).tril()
    op = plain.replacing({"causal": False, "mask": mask})
    title = "4x4096, causality as a dense mask"
    return race_sdpa(bench, title, op, Bar(CUDNN, 0.75, 0.95), plain=plain)


def _race_packed(bench: BenchContext) -> list[Row]:
    plain = unpaged(bench, 64, 256)
    batch, length = plain.q.shape[:2]
    starts = bench.indices(range(0, batch * length + 1, length))
    totals: dict[str, Any] = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts)
    limits: dict[str, Any] = dict.fromkeys(("max_q_len", "max_kv_len"), length)
    q, k, v = (x.flatten(0, 1) for x in (plain.q, plain.k, plain.v))
    op = Attention(q, k, v, layout="thd", causal=True, **totals, **limits)
    return race_sdpa(bench, "packed causal 64x256", op, Bar(CUDNN, 0.88, 1.05), plain=plain)


def _race_narrow_values(bench: BenchContext) -> list[Row]:
    op = unpaged(bench, 1, 8192, (32, 32), (192, 128))
    return race_sdpa(bench, "causal 1x8192, keys of 192, values of 128", op, Bar(CUDNN, 0.9, 1.1))


def _race_cache(bench: BenchContext, title: str, **cache: Any) -> list[Row]:
    op = paged(bench, prefills(bench, 4, 4096), **cache)
    return race_sdpa(bench, f"causal prefill 4x4096, {title}", op, Bar(CUDNN, 0.8, 1.05))


def _race_lse(bench: BenchContext, title: str, lengths: list[tuple[int, int]]) -> list[Row]:
    plain = paged(bench, lengths)
    op = with_results(plain.replacing({"return_lse": True, "out": None}))
    bar = Bar(WITHOUT, 0.95, 1.0)
    return bench.race(f"{title}, with the log-sum-exp", op, [bar], {WITHOUT: plan(plain)})


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    for race in (_race_dense_mask, _race_packed, _race_narrow_values):
        yield partial(race, bench)
    yield partial(_race_cache, bench, "pages of 1", page_size=1)
    if bench.has_type(FP8[0]):
        yield partial(_race_cache, bench, "FP8 cache", cache_dtype=FP8[0])
    yield partial(_race_lse, bench, "causal prefill 4x4096", prefills(bench, 4, 4096))
    yield partial(_race_lse, bench, "decode 8x2048", decodes(bench, 8, 2048))
