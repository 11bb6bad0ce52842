"""Into how many parts split-KV attention cuts each query tile's keys, where it needs no plan."""

import math

from glasshost.core.target import Target
from glasshost.kit.sizes import ceil_div
from glasshost.ops.attention.problem import AttentionProblem

# The rows of the tiles that decode.
_SHORT_ROWS = 16
# In keys. A shorter split is mostly overhead. A longer one, beside requests that turn out to be
# short, would leave the device idle for longer than a plan takes.
_SHORTEST, _LONGEST = 128, 2048
# With fewer cores than this for each block, splitting short requests costs more than it gains.
_NEARLY_FULL = 1.6


def is_decoding(p: AttentionProblem) -> bool:
    return p.tokens * p.group <= 2 * _SHORT_ROWS * p.requests


def visible_keys(p: AttentionProblem) -> int:
    return min(p.max_kv_len, p.window or p.max_kv_len)


def decoding_blocks(p: AttentionProblem) -> int:
    """Those that have rows, before any split."""
    return max(p.requests, ceil_div(p.tokens * p.group, _SHORT_ROWS), 1) * p.kv_heads


def even_splits(p: AttentionProblem, target: Target) -> int | None:
    """Up to two blocks for each core, or None where a plan balances the work better."""
    keys, are_alike = visible_keys(p), p.requests == 1 or "cu_seqlens_q" not in p.layouts
    cores_each = target.cores / decoding_blocks(p)
    # A second block on a core pays only if both have twice the least work.
    useful = max(min(math.floor(cores_each), ceil_div(keys, _SHORTEST)), keys // (2 * _SHORTEST))
    is_nearly_full = cores_each < _NEARLY_FULL and keys <= _LONGEST // 2
    splits = 1 if is_nearly_full else max(min(math.floor(2 * cores_each), useful), 1)
    return splits if is_decoding(p) and (are_alike or keys <= _LONGEST * splits) else None
