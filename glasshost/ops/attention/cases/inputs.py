"""Synthetic operands of attention: lengths, pages and slots that are valid, in shuffled places."""

from dataclasses import replace
from typing import Any

import numpy as np

from glasshost.arrays.layout import Layout
from glasshost.arrays.overlap import overlaps_itself
from glasshost.core.checks import INDICES
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.ops.attention.problem import AttentionProblem
from glasshost.verify.inputs import Inputs, Synthetic, random_values
from glasshost.verify.oracle import Values

_SCALES = {"k_scale": 0.75, "v_scale": 1.5}


class AttentionInputs(Inputs):
    copied = frozenset({"cu_seqlens_q", "cu_seqlens_k", "kv_lens"})

    def make(
        self, op: Any, problem: Any, name: str, random: np.random.Generator, is_even: bool
    ) -> Synthetic:
        layout = op.operand(name)
        if layout.dtype in INDICES:
            return Synthetic.holding(layout, _indices(op, problem, name, random, is_even))
        if name in _SCALES:
            return Synthetic.holding(layout, np.asarray(_SCALES[name]))
        if name == "alibi_slopes":
            return Synthetic.holding(layout, np.linspace(2.0**-5, 2.0**-8, layout.size))
        # A sink counts only if it is as large as the sum over many keys.
        return random_values(layout, random, mean=8 if name == "sinks" else 0)

    def with_telling_scalars(self, op: Any, problem: Any) -> Any:
        changes: dict[str, float | None] = {}
        if isinstance(problem, AttentionProblem):
            # A few keys then stand out among any number.
            changes["scale"] = 3 * problem.head_size**-0.5
            changes["softcap"] = 8.0 if "softcap" in problem.uses else None
        if "cache_scales" in problem.features:
            numbers = (x for x in _SCALES if x not in op.arrays() and x[0] in problem.layouts)
            changes |= {name: _SCALES[name] for name in numbers}
        return op.replacing(changes)

    def with_less_memory(self, op: Any, most_bytes: int | None = None) -> Any:
        """A server's cache fills its device, so a copy has only the pages that the op can reach.

        Under `most_bytes` for each cache, requests share pages, and tokens may get no slot.
        """
        if isinstance(op, Attention | MergeAttention):
            return op
        is_paged, cache = isinstance(op, PagedAttention), op.k_cache
        pages = op.block_table.shape[0] * _pages_each(op) if is_paged else op.slots.size
        if most_bytes is not None:
            pages = min(pages, most_bytes // max(abs(cache.strides[0]) * cache.itemsize, 1))
        pages = min(max(pages, 1), cache.shape[0])
        caches = ((name, op.operand(name)) for name in ("k_cache", "v_cache"))
        return op.replacing({x: replace(y, shape=(pages, *y.shape[1:])) for x, y in caches if y})

    def written_part(self, op: Any, name: str) -> Any:
        slots = op.slots.take()
        return np.divmod(slots[slots >= 0], max(op.k_cache.shape[1], 1))


def _longest(op: PagedAttention) -> int:
    pages, page_size = op.k_cache.shape[:2]
    capacity: int = op.block_table.shape[1] * page_size if pages else 0
    return min(op.max_kv_len or capacity, capacity)


def _pages_each(op: PagedAttention) -> int:
    page_size: int = op.k_cache.shape[1]
    return -(-_longest(op) // page_size)


def _running_totals(requests: int, tokens: int, longest: int) -> Values:
    """Each request has a token, and the first few have as many more as they may."""
    number = np.arange(requests + 1)
    more = np.minimum(number * max(longest - 1, 0), max(tokens - requests, 0))
    return np.asarray(np.minimum(number + more, tokens))


def _indices(op: Any, p: Any, name: str, random: np.random.Generator, is_even: bool) -> Values:
    layout: Layout = op.operand(name)
    if name == "cu_seqlens_q":
        return _running_totals(p.requests, p.tokens, p.max_q_len)
    if name == "cu_seqlens_k":
        # The hint for the keys is rounded up, so they follow the queries where they can.
        tokens = op.k.shape[0]
        return _running_totals(
            p.requests, tokens, p.max_q_len if tokens == p.tokens else p.max_kv_len
        )
    if name == "kv_lens":
        lengths = np.full(layout.shape, longest := _longest(op))
        if not is_even:
            lengths[1:] -= random.integers(longest // 2 + 1, size=lengths[1:].shape)
        return lengths
    if name == "block_table":
        requests, reached = layout.shape[0], _pages_each(op)
        pages = np.resize(random.permutation(op.k_cache.shape[0]), (requests, reached))
        return np.pad(pages, ((0, 0), (0, layout.shape[1] - reached)))
    # Tokens that share an entry would share a slot, so they get none.
    room = 0 if overlaps_itself(layout) else op.k_cache.shape[0] * op.k_cache.shape[1]
    slots = random.choice(room, min(room, layout.size), replace=False)
    return np.pad(slots, (0, layout.size - len(slots)), constant_values=-1)
