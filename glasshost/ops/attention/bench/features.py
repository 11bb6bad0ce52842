"""Masks, packed requests, narrower values and the log-sum-exp, in the suite `hopper`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from glasshost.bench.results import with_results
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import plan
from glasshost.ops.attention.bench.generic import (
    CUDNN,
    contiguous,
    decodes,
    paged,
    prefills,
    race_sdpa,
    sdpa_backend,
    shrunk,
)
from glasshost.ops.attention.op import Attention

WITHOUT = "ours without it"


def _unpaged(
    bench: BenchContext,
    batch: int,
    length: int,
    heads: tuple[int, int] = (32, 8),
    sizes: tuple[int, int] = (128, 128),
) -> Attention:
    """Causal. `heads` are those of the queries and keys, and `sizes` those of keys and values."""
    tokens = shrunk(bench, batch), shrunk(bench, length)
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    q, k, v = (bench.random((*tokens, *x), "bfloat16") for x in shapes)
    return Attention(q, k, v, layout="blhd", causal=True)


def _race_as(
    bench: BenchContext, title: str, op: Attention, plain: Attention, bar: Bar
) -> list[Row]:
    """Beside torch's `is_causal` on the operands of `plain`, which has the same result."""
    q, k, v = contiguous(plain)
    work = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    with sdpa_backend(bar.peer, q, k, v, True) as peer:
        return bench.race(title, op, [bar._replace(peer=peer)], {peer: work})


def _race_dense_mask(bench: BenchContext) -> list[Row]:
    plain = _unpaged(bench, 4, 4096)
    length = plain.q.shape[1]
    mask = torch.ones(length, length, dtype=torch.bool, device=plain.q.device).tril()
    op = plain.replacing({"causal": False, "mask": mask})
    return _race_as(bench, "4x4096, causality as a dense mask", op, plain, Bar(CUDNN, 0.75, 0.95))


def _race_packed(bench: BenchContext) -> list[Row]:
    plain = _unpaged(bench, 64, 256)
    batch, length = plain.q.shape[:2]
    starts = bench.indices(range(0, batch * length + 1, length))
    totals: dict[str, Any] = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts)
    limits: dict[str, Any] = dict.fromkeys(("max_q_len", "max_kv_len"), length)
    q, k, v = (x.flatten(0, 1) for x in (plain.q, plain.k, plain.v))
    op = Attention(q, k, v, layout="thd", causal=True, **totals, **limits)
    return _race_as(bench, "packed causal 64x256", op, plain, Bar(CUDNN, 0.88, 1.05))


def _race_narrow_values(bench: BenchContext) -> list[Row]:
    op = _unpaged(bench, 1, 8192, (32, 32), (192, 128))
    return race_sdpa(bench, "causal 1x8192, keys of 192, values of 128", op, Bar(CUDNN, 0.9, 1.1))


def _race_lse(bench: BenchContext, title: str, lengths: list[tuple[int, int]]) -> list[Row]:
    plain = paged(bench, lengths)
    op = with_results(plain.replacing({"return_lse": True, "out": None}))
    bar = Bar(WITHOUT, 0.95, 1.0)
    return bench.race(f"{title}, with the log-sum-exp", op, [bar], {WITHOUT: plan(plain)})


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    for race in (_race_dense_mask, _race_packed, _race_narrow_values):
        yield partial(race, bench)
    yield partial(_race_lse, bench, "causal prefill 4x4096", prefills(bench, 4, 4096))
    yield partial(_race_lse, bench, "decode 8x2048", decodes(bench, 8, 2048))
