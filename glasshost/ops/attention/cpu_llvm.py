"""Which attention `cpu.llvm` takes, and how it cuts it into tiles. cpu_kernel.py has the code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import FP8
from glasshost.ops.attention.cpu import attend, cache_scale
from glasshost.ops.attention.indices import Request, paged_requests
from glasshost.ops.attention.problem import ATTENTION_FEATURES, AttentionProblem
from glasshost.ops.attention.scales import require_positive_scales

OPS = frozenset({"attention", "paged_attention"})
FEATURES = ATTENTION_FEATURES - {*FP8, "softcap", "alibi"}

# The widest vector's lanes. The other two keep a tile small enough for a thread's stack.
_LEAST_SIZE, _LARGEST_SIZE, _TILE_ROWS = 16, 256, 128
# The most rows that share each load of a key. Loading it takes as long as multiplying so many.
_ROWS_TOGETHER = 8
# About 200 microseconds of multiply-adds, which repays waking a thread.
_WORK_FOR_A_THREAD = 1 << 22
_UNLIMITED = 1 << 60


def refusal(p: AttentionProblem) -> str | None:
    if unknown := p.features - FEATURES:  # The candidate's own features are those of all its ops.
        return f"does not handle {', '.join(sorted(unknown))} in attention"
    if not _LEAST_SIZE <= p.head_size <= _LARGEST_SIZE:
        return f"takes a head size from {_LEAST_SIZE} to {_LARGEST_SIZE}"
    if p.group > _TILE_ROWS:
        return f"takes up to {_TILE_ROWS} heads for each KV head"
    if any(p.layouts[name].strides[-1] != 1 for name in ("q", "k", "v", "out")):
        return "takes heads whose elements are dense"
    return None


def drawback(p: AttentionProblem) -> str | None:
    is_in_place = p.dtype == "float32" and not p.page_size and not p.numerics.batch_invariant
    if is_in_place and p.group * p.max_q_len == 1:
        return "BLAS is the faster with one query for each KV head"
    return None


def sizes(p: AttentionProblem) -> dict[str, int]:
    """Those that are compiled into the kernel."""
    together = min(1 << (p.group * max(p.max_q_len, 1) - 1).bit_length(), _ROWS_TOGETHER)
    own = {"size": p.head_size, "group": p.group, "page_size": p.page_size or 0}
    return own | {"tile_rows": _TILE_ROWS, "together": together}


def compute(source_hash: Callable[[], str], p: AttentionProblem, x: dict[str, Any]) -> None:
    from glasshost.cpu import loops  # These import llvmlite.
    from glasshost.ops.attention import cpu_kernel

    q, out = x["q"], x["out"]
    if p.page_size:
        require_positive_scales(x)
        starts = x["cu_seqlens_q"]
        requests = paged_requests(p, starts, x["kv_lens"], x["block_table"])
        out[: starts[0]] = out[starts[-1] :] = 0
        q, out = (np.broadcast_to(y, (p.requests, *y.shape)) for y in (q, out))
    else:
        requests = [Request(i, range(p.max_q_len), p.max_kv_len) for i in range(p.requests)]
    queries = _TILE_ROWS // p.group
    tiles = [
        (number, first, min(queries, rows.stop - first), kv_len - rows.stop + first, kv_len)
        for number, rows, kv_len in requests
        for first in rows[::queries]
    ]
    behind = min(p.window or _UNLIMITED, _UNLIMITED) - 1
    arrays = [
        *(q, x["k"], x["v"], out, np.array(tiles, np.int64).reshape(-1, 5)),
        x["sinks"].astype(np.float32) if "sinks" in x else np.full(p.heads, -np.inf, np.float32),
        np.array([x["scale"] * cache_scale(x, "k"), cache_scale(x, "v")], np.float32),
        np.array([behind, 0 if "causal" in p.uses else behind], np.int64),
        doubt := np.zeros(1, np.float32),
        *(x[name] for name in ("block_table", "mask") if name in x),
    ]
    work = sum((count * p.group + _ROWS_TOGETHER) * kv_len for _, _, count, _, kv_len in tiles)
    fewest = _WORK_FOR_A_THREAD * len(tiles) // (work * p.head_size + 1) + 1
    loops.run(source_hash(), cpu_kernel.attend, arrays, len(tiles) * p.kv_heads, fewest, **sizes(p))
    if doubt[0]:
        # The kernel makes NaN of an infinite score, and of a NaN that is masked. NumPy does not.
        attend(p, x | {"out": (careful := np.empty_like(x["out"]))})
        np.copyto(x["out"], careful, where=~np.isfinite(x["out"]))
