"""Samples of large attention: some queries of some heads of some requests."""

from collections.abc import Iterator
from itertools import product
from typing import Any, SupportsFloat

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention
from glasshost.ops.attention.reference import attention_reference, cache_references, merge_reference
from glasshost.ops.attention.write_cache import WriteCache
from glasshost.verify.inputs import Pick
from glasshost.verify.oracle import Reference, Values
from glasshost.verify.sampled import MOST_LINES, Readable, Sample, outside_totals, spread, zeros_at

_REQUESTS, _HEADS, _QUERIES = 3, 3, 16


def attention_samples(op: Any) -> Iterator[Sample]:
    return _packed_samples(op) if op.layout == "thd" else _batched_samples(op)


def _packed_samples(op: Any) -> Iterator[Sample]:
    heads, key_starts = op.q.shape[1], op.cu_seqlens_k.take()
    for (request, rows, end), head in product(_sampled_requests(op), spread(heads, _HEADS)):
        keys = np.arange(*key_starts[request : request + 2])
        k, v = (x.take(keys, head // (heads // op.k.shape[1]), None) for x in (op.k, op.v))
        mask = _taken(op.mask, head, rows, keys)
        yield from _attend(op, head, (rows, head, None), rows + len(keys) - end, k, v, mask)
    yield from _padding_samples(op)


def _sampled_requests(op: Any) -> Iterator[tuple[int, Values, int]]:
    """Each one's number, some of its rows, and the end of them all."""
    starts = op.cu_seqlens_q.take()
    busy = np.flatnonzero(np.diff(starts))
    for request in busy[spread(len(busy), _REQUESTS)]:
        first, end = starts[request : request + 2]
        yield request, first + spread(end - first, _QUERIES), end


def _padding_samples(op: Any) -> Iterator[Sample]:
    rows = outside_totals(op.cu_seqlens_q.take(), op.q.shape[0])
    yield zeros_at(rows, None, None)
    if op.return_lse:
        sinks = np.asarray(-np.inf if op.sinks is None else op.sinks.take(), float)
        yield Sample("lse", (rows, None), Reference(sinks, 2.0**-22 * abs(sinks)))


def _batched_samples(op: Any) -> Iterator[Sample]:
    def picks(request: int, tokens: Pick, head: int) -> tuple[Pick, ...]:
        return (
            (request, head, tokens, None) if op.layout == "bhld" else (request, tokens, head, None)
        )

    requests, queries, heads = (op.q.shape[op.layout.index(axis)] for axis in "blh")
    group, rows = heads // op.k.shape[op.layout.index("h")], spread(queries, _QUERIES)
    for request, head in product(spread(requests, _REQUESTS), spread(heads, _HEADS)):
        k, v = (x.take(*picks(request, None, head // group)) for x in (op.k, op.v))
        place, mask = picks(request, rows, head), _taken(op.mask, request, head, rows, None)
        yield from _attend(op, head, place, rows + len(k) - queries, k, v, mask)


def paged_attention_samples(op: Any) -> Iterator[Sample]:
    heads, (_, page_size, kv_heads, _) = op.q.shape[1], op.k_cache.shape
    for request, rows, end in _sampled_requests(op):
        kv_len = int(op.kv_lens.take(request))
        pages = op.block_table.take(request, np.arange(-(-kv_len // page_size)))
        for head in spread(heads, _HEADS):
            k, v = (
                _scaled(cache.take(pages, None, head // (heads // kv_heads), None), scale)[:kv_len]
                for cache, scale in ((op.k_cache, op.k_scale), (op.v_cache, op.v_scale))
            )
            yield from _attend(op, head, (rows, head, None), rows + kv_len - end, k, v, None)
    yield from _padding_samples(op)


def _scaled(pages: Values, scale: Readable | float) -> Values:
    return np.asarray(pages.reshape(-1, pages.shape[-1]).astype(float) * _number(scale))


def _number(scale: Readable | float) -> float:
    return float(scale if isinstance(scale, SupportsFloat) else scale.take().item())


def _attend(
    op: Any,
    head: int,
    place: tuple[Pick, ...],
    positions: Values,
    k: Values,
    v: Values,
    mask: Values | None,
) -> Iterator[Sample]:
    """The queries are not neighbours, so all that depends on their positions goes into a mask."""
    age = positions[:, None] - np.arange(len(k))
    seen = ((age >= 0) | (not op.causal)) & (abs(age) < (op.window or np.inf))
    added = age * (0.0 if op.alibi_slopes is None else -float(op.alibi_slopes.take(head)))
    if mask is not None and mask.dtype == bool:
        seen = seen & mask
    elif mask is not None:
        added = added + mask.astype(float)
    part = Attention(
        op.q.take(*place)[None, None],
        k[None, None],
        v[None, None],
        layout="bhld",
        mask=np.where(seen, added, -np.inf),
        scale=op.scale,
        softcap=op.softcap,
        sinks=_taken(op.sinks, np.array([head])),
        return_lse=op.return_lse,
    )
    yield from _of_results(op, place, attention_reference(part), (0, 0))


def _of_results(op: Any, place: tuple[Pick, ...], both: Reference, own: Any) -> Iterator[Sample]:
    """Of `out` at that place, and of `lse` if there is one. `own` indexes their references."""
    for name, picks, x in zip(op.results, (place, place[:-1]), (both, *both.others), strict=False):
        yield Sample(name, picks, Reference(x.values[own], x.tolerance[own]))


def merge_samples(op: Any) -> Iterator[Sample]:
    rows = tuple(spread(n, _QUERIES) for n in op.a.shape[:-1])
    (a, b), lses = (x.take(*rows, None) for x in (op.a, op.b)), (op.a_lse, op.b_lse)
    a_lse, b_lse = (x.take(*rows) for x in lses)
    yield from _of_results(
        op, (*rows, None), merge_reference(MergeAttention(a, a_lse, b, b_lse)), ...
    )


def write_cache_samples(op: Any) -> Iterator[Sample]:
    slots = op.slots.take()
    stored = np.flatnonzero(slots >= 0)
    dtype = numpy_dtype(op.k_cache.dtype)
    k_cache, v_cache = (
        None if x is None else np.zeros((1, 1, *x.shape[1:]), dtype) for x in (op.k, op.v)
    )
    scales = {"k_scale": _number(op.k_scale), "v_scale": _number(op.v_scale)}
    for token in stored[spread(len(stored), MOST_LINES)]:
        k, v = (_taken(x, np.array([token]), None, None) for x in (op.k, op.v))
        part = WriteCache(k, v, k_cache, v_cache, np.zeros(1, int), **scales)
        picks = (*divmod(slots[token], op.k_cache.shape[1]), None, None)
        for name, x in zip(op.results, cache_references(part), strict=True):
            yield Sample(name, picks, Reference(x.values[0, 0], x.tolerance[0, 0]))


def _taken(x: Readable | None, *picks: Pick) -> Values | None:
    return None if x is None else x.take(*picks)
