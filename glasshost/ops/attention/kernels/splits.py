"""Into how many parts split-KV attention cuts each query tile's keys, where it needs no plan."""

from glasshost.core.target import Target
from glasshost.kit.sizes import ceil_div
from glasshost.ops.attention.problem import AttentionProblem

# The rows of the tiles that decode.
_SHORT_ROWS = 16
# In keys. A shorter split is mostly overhead. A longer one, beside requests that turn out to be
# short, would leave the device idle for longer than a plan takes.
_SHORTEST, _LONGEST = 128, 2048


def is_decoding(p: AttentionProblem) -> bool:
    return p.tokens * p.group <= 2 * _SHORT_ROWS * p.requests


def visible_keys(p: AttentionProblem) -> int:
    return min(p.max_kv_len, p.window or p.max_kv_len)


def decoding_blocks(p: AttentionProblem) -> int:
    """Those that have rows, before any split."""
    return max(p.requests, ceil_div(p.tokens * p.group, _SHORT_ROWS)) * p.kv_heads


def even_splits(p: AttentionProblem, target: Target) -> int | None:
    """As many as make two blocks for each core, or None where a plan balances the work better."""
    keys, are_alike = visible_keys(p), p.requests == 1 or "cu_seqlens_q" not in p.layouts
    splits = max(min(2 * target.cores // decoding_blocks(p), ceil_div(keys, _SHORTEST)), 1)
    return splits if is_decoding(p) and (are_alike or keys <= _LONGEST * splits) else None
