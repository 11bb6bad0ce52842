"""Which attention path a problem takes. The limits were measured on an H200."""

from glasshost.kit.sizes import ceil_div
from glasshost.ops.attention.kernels.candidates import Path
from glasshost.ops.attention.kernels.splits import even_splits, is_decoding, visible_keys
from glasshost.plugin import AttentionProblem, Target

# Up to so many keys, combining the parts costs more than splitting gains: in a decode, and else.
_FEW_DECODED_KEYS, _FEW_KEYS = 256, 512
_TALL_ROWS = 128


def select_path(p: AttentionProblem, target: Target) -> Path:
    keys, rows = visible_keys(p), p.tokens * p.group
    if is_decoding(p):
        return "2d" if keys <= _FEW_DECODED_KEYS or even_splits(p, target) == 1 else "3d"
    if keys <= _FEW_KEYS:
        return "2d"
    # Unsplit, nothing ends before the longest query tile does.
    blocks = ceil_div(rows, _TALL_ROWS) * p.kv_heads
    assured_keys = keys if p.requests == 1 else min(keys, 4 * p.max_q_len)
    return "2d" if blocks * assured_keys >= target.cores * keys else "3d"
