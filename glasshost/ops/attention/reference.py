"""What the attention ops should give: the definitions, in float64, a head at a time."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np

from glasshost.core.target import Target
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.ops.attention.write_cache import WriteCache
from glasshost.verify.oracle import (
    Reference,
    Values,
    float_info,
    flush_error,
    flushed_below,
    sum_error,
)

_ROUNDOFF = 2.0**-24


def attention_reference(op: Attention | PagedAttention, target: Target | None = None) -> Reference:
    """For an op on NumPy arrays."""
    rows, size = op.q.shape[:-1], op.operand(op.operands[2]).shape[-1]
    values, tolerance = np.zeros((2, *rows, size))
    # A row of no request sees no key, and has only its sink.
    lse, lse_tolerance = np.full(rows, -np.inf), np.zeros(rows)
    if op.sinks is not None and len(rows) == 2:
        lse[:] = op.sinks
        lse_tolerance[:] = 4 * _ROUNDOFF * abs(lse)
    with np.errstate(all="ignore"):
        for place, head, k, v, mask in _heads(op):
            own = _one_head(op, head, op.q[place].astype(float), k, v, mask, target)
            values[place], tolerance[place], lse[place], lse_tolerance[place] = own
    others = (Reference(lse, lse_tolerance),) if op.return_lse else ()
    return Reference(values, tolerance, (tolerance == np.inf) & np.isfinite(values), others=others)


def merge_reference(op: MergeAttention, target: Target | None = None) -> Reference:
    parts, lses = np.array([op.a, op.b]).astype(float), np.array([op.a_lse, op.b_lse], float)
    is_empty = np.isinf(lses)
    lses[is_empty], parts[is_empty] = -np.inf, 0
    with np.errstate(all="ignore"):
        lse = np.logaddexp(*lses)
        weights = np.where(is_empty, 0, np.exp(lses - lse))[..., None]
        # An exponential's relative error grows with its argument. A lone part is copied exactly.
        roundings = np.where(is_empty.any(0), 0, 8 + 2 * abs(lses[0] - lses[1]))
        least = float(float_info(np.float32).smallest_normal) * (roundings > 0)
        errors = (_roundoff(op.a) * roundings[..., None] * weights + least[..., None]) * abs(parts)
        lse_tolerance = np.where(roundings > 0, 4 * _ROUNDOFF * (1 + abs(lse)), 0)
        values = (weights * parts).sum(0)
    return Reference(values, errors.sum(0), others=(Reference(lse, lse_tolerance),))


def _roundoff(x: Values) -> float:
    """That of the sums. In float64 it is doubled, for the reference's own error."""
    return 2.0**-52 if x.dtype == np.float64 else _ROUNDOFF


def cache_references(op: WriteCache) -> Iterator[Reference]:
    """Its caches, whole."""
    for new, cache, scale in ((op.k, op.k_cache, op.k_scale), (op.v, op.v_cache, op.v_scale)):
        if new is None:
            continue
        limit = float(float_info(cache.dtype).max) if cache.itemsize == 1 else np.inf
        values, tolerance = cache.astype(float), np.zeros(cache.shape)
        for token, slot in zip(new.astype(float), op.slots.tolist(), strict=True):
            if slot != -1:
                place = divmod(slot, cache.shape[1])
                values[place] = np.clip(token / _number(scale), -limit, limit)
                if _number(scale) != 1:
                    tolerance[place] = 3 * _ROUNDOFF * abs(values[place])
        yield Reference(values, tolerance)


# Where one head's queries are in q, its number, its keys and values, and every head's mask.
_Head = tuple[tuple[Any, ...], int, Values, Values, Values | None]


def _heads(op: Attention | PagedAttention) -> Iterator[_Head]:
    if isinstance(op, PagedAttention):
        return _paged(op)
    return _packed(op) if op.layout == "thd" else _dense(op)


def _packed(op: Attention) -> Iterator[_Head]:
    (queries, heads, _), (keys, kv_heads, _) = op.q.shape, op.k.shape
    masks = None if op.mask is None else np.broadcast_to(op.mask, (heads, queries, keys))
    requests = zip(*(pairwise(x.tolist()) for x in (op.cu_seqlens_q, op.cu_seqlens_k)), strict=True)
    for spans, head in product(requests, range(heads)):
        rows, own = (slice(*x) for x in spans)
        k, v = (x[own, head // (heads // kv_heads)].astype(float) for x in (op.k, op.v))
        yield (rows, head), head, k, v, None if masks is None else masks[:, rows, own]


def _paged(op: PagedAttention) -> Iterator[_Head]:
    pages, page_size, kv_heads, _ = op.k_cache.shape
    heads, starts = op.q.shape[1], op.cu_seqlens_q.tolist()
    for s, rows in enumerate(map(slice, starts, starts[1:])):
        j = np.arange(op.kv_lens[s] if rows.stop > rows.start else 0)
        page = op.block_table[s, j // page_size] % max(pages, 1)  # A wild one is never seen.
        k = op.k_cache[page, j % page_size].astype(float) * _number(op.k_scale)
        v = op.v_cache[page, j % page_size].astype(float) * _number(op.v_scale)
        for head in range(heads):
            shared = head // (heads // kv_heads)
            yield (rows, head), head, k[:, shared], v[:, shared], None


def _dense(op: Attention) -> Iterator[_Head]:
    def place(b: int, head: int) -> tuple[Any, ...]:
        return (b, head) if op.layout == "bhld" else (b, slice(None), head)

    heads, kv_heads = (x.shape[op.layout.index("h")] for x in (op.q, op.k))
    lengths = (x.shape[op.layout.index("l")] for x in (op.q, op.k))
    masks = None if op.mask is None else np.broadcast_to(op.mask, (len(op.q), heads, *lengths))
    for b, head in np.ndindex(len(op.q), heads):
        k, v = (x[place(b, head // (heads // kv_heads))].astype(float) for x in (op.k, op.v))
        yield place(b, head), head, k, v, None if masks is None else masks[b]


def _one_head(
    op: Attention | PagedAttention,
    head: int,
    q: Values,
    k: Values,
    v: Values,
    mask: Values | None,
    target: Target | None,
) -> tuple[Values, Values, Values, Values]:
    """The result and its tolerance, then the log-sum-exp and its own."""
    size, roundoff = q.shape[1], _roundoff(op.q)
    scale = max(size, 1) ** -0.5 if op.scale is None else op.scale
    j, p = np.arange(len(k)), np.arange(len(k) - len(q), len(k))[:, None]
    scores = scale * q @ k.T
    error = abs(scale) * (sum_error(q, k.T, op.q.dtype) + 4 * roundoff * (abs(q) @ abs(k.T)))
    # A cache's elements reach the matrix units in q's type, before they are scaled.
    least = flushed_below(op.q.dtype, target)
    scales = (op.k_scale, op.v_scale) if isinstance(op, PagedAttention) else (1, 1)
    k_least, v_least = (least * abs(_number(x)) for x in scales)
    error = error + abs(scale) * flush_error(q, k.T, least, k_least)
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
        error = np.minimum(error, 2 * op.softcap) + 8 * roundoff * op.softcap
    terms = [scores]
    if op.alibi_slopes is not None:
        terms.append(float(op.alibi_slopes[head]) * (j - p))
    seen = counted = ((j <= p) | (not op.causal)) & (abs(p - j) < (op.window or np.inf))
    if mask is not None:
        allowed = mask if mask.dtype == bool else mask.astype(float) != -np.inf
        seen, counted = seen & allowed[head], seen & allowed.any(axis=0)
        if mask.dtype != bool:
            terms.append(mask[head].astype(float))

    sink = np.full((len(q), 1), -np.inf if op.sinks is None else float(op.sinks[head]))
    logits = np.hstack([np.where(seen, sum(terms), -np.inf), sink])
    row_max = logits.max(axis=1, keepdims=True)
    relative = np.exp(logits - row_max)
    row_sum, fully_masked = (
        relative.sum(axis=1, keepdims=True),
        ~np.any(seen, axis=1, keepdims=True),
    )
    weights = np.where(fully_masked, 0, relative[:, :-1] / row_sum)

    # A logit's error is its weight's relative error, in the numerator and in the denominator.
    error = error + 4 * roundoff * (sum(map(abs, terms)) + abs(row_max) + 1)
    error = np.where(weights > 0, np.expm1(np.minimum(error, 50)), 0)
    error += (lse_error := (weights * error).sum(axis=1, keepdims=True))
    lse = np.where(fully_masked, sink, row_max + np.log(row_sum))
    # The denominator is added up, and its logarithm is added to the maximum, in float32.
    adding = sum_error(relative, np.ones((len(k) + 1, 1)), op.q.dtype, worst_case=True) / row_sum
    lse_error = np.nan_to_num(lse_error + adding) + 8 * _ROUNDOFF * (abs(lse) + abs(row_max) + 1)
    # Both may have the weights rounded to q's type, unless all are 1, and its subnormals flushed.
    info = float_info(op.q.dtype)
    is_uneven = ((relative > 0) & (relative < 1)).any(1, keepdims=True)
    error += float(info.eps) * is_uneven + (relative[:, :-1] < float(info.smallest_normal))
    values, tolerance = _weighted(v, weights, weights * error, seen, np.any(counted, axis=0))
    tolerance = tolerance + flush_error(weights, v, 0, v_least)

    # Adding up the denominator moves the result by no more than adding up the numerator does.
    adding = sum_error(relative[:, :-1], np.where(np.isfinite(v), v, 0), op.q.dtype)
    tolerance = tolerance + np.where(fully_masked, 0, 2 * adding / row_sum)
    return values, tolerance, lse[:, 0], lse_error[:, 0]


def _weighted(
    v: Values, weights: Values, errors: Values, seen: Values, counts: Values
) -> tuple[Values, Values]:
    """A NaN or Inf must reach the queries that see it, and may reach the others if it counts."""
    is_special = ~np.isfinite(v)
    if not is_special.any():  # Products of booleans are slow.
        return weights @ v, errors @ abs(v)
    ordinary = np.where(is_special, 0, v)
    reached = seen @ is_special
    values = np.where(
        reached, weights @ np.where(np.any(seen, 0)[:, None], v, 0), weights @ ordinary
    )
    return values, np.where(counts @ is_special, np.inf, errors @ abs(ordinary))


def _number(scale: Any) -> float:
    return float(np.asarray(scale).item())


def write_cache_reference(op: WriteCache, target: Target | None = None) -> Reference:
    keys, *values = cache_references(op)
    return keys._replace(others=tuple(values))
