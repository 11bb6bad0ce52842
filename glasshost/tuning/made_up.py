"""Made-up values for an op's inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import FLOATS, numpy_dtype
from glasshost.dispatch import to_device
from glasshost.ops import Op, PagedAttention, WriteCache
from glasshost.tuning.jobs import Job
from glasshost.verify.oracle import Values

# Large arrays repeat a stretch of random values. It is prime, so that no two rows are alike.
_PERIOD = 1_000_003
# These say how much work there is, so the caller's own are worth a copy.
_STEERING = frozenset(
    {"cu_seqlens_q", "kv_lens", "offsets", "segments", "a_index", "b_index"}
    | {"mask_out", "mask_a", "mask_b"}
)
_CONSTANTS = {"k_scale": 1.0, "v_scale": 1.0, "alibi_slopes": 2.0**-8}


def with_small_caches(op: Op) -> Op:
    """A server's cache fills its device, so a copy has only the pages that the op can reach."""
    if isinstance(op, PagedAttention):
        pages = op.block_table.shape[0] * _pages_each(op)
    elif isinstance(op, WriteCache):
        pages = op.slots.size
    else:
        return op
    shape = (min(max(pages, 1), op.k_cache.shape[0]), *op.k_cache.shape[1:])
    return op.replacing({x: replace(op.operand(x), shape=shape) for x in ("k_cache", "v_cache")})


def input_values(job: Job, op: Op, name: str, random: np.random.Generator) -> Values:
    """For one input of `op`, which is the job's with small caches. They broadcast to its shape."""
    layout: Layout = op.operand(name)
    dtype = numpy_dtype(layout.dtype)
    if name in _STEERING and name in job.originals:
        return to_device(job.originals[name], "cpu").numpy()
    if layout.dtype in ("int32", "int64"):
        return np.resize(_indices(job, op, name, random), layout.shape).astype(dtype)
    if name in _CONSTANTS:
        return np.asarray(_CONSTANTS[name], dtype)

    shape = [n if step else 1 for n, step in zip(layout.shape, layout.strides, strict=True)]
    count = min(layout.size, _PERIOD)
    if layout.dtype in FLOATS:
        stretch = random.standard_normal(count).astype(dtype)
    elif layout.dtype == "bool":
        stretch = random.random(count) < 0.5
    elif name.endswith("scales"):
        stretch = random.integers(125, 129, count, np.uint8).view(dtype)
    else:
        # With the exponent's top bit clear and the last bit set, no FP8 format has a NaN or Inf.
        codes = random.integers(0, 256, count * layout.itemsize, np.uint8) & 0xBF | 1
        stretch = codes.view(dtype)
    return np.resize(stretch, shape)


def _longest(op: PagedAttention) -> int:
    capacity: int = op.block_table.shape[1] * op.k_cache.shape[1]
    return min(op.max_kv_len or capacity, capacity)


def _pages_each(op: PagedAttention) -> int:
    page_size: int = op.k_cache.shape[1]
    return -(-_longest(op) // page_size)


def _indices(job: Job, op: Any, name: str, random: np.random.Generator) -> Values:
    """Even shares of the work, in shuffled places."""
    p: Any = job.problem
    layout: Layout = op.operand(name)
    match name:
        case "cu_seqlens_q":
            # Each request has a token, and the first few have as many more as they may.
            number = np.arange(layout.size)
            more = np.minimum(number * max(p.max_q_len - 1, 0), max(p.tokens - p.requests, 0))
            return np.asarray(np.minimum(number + more, p.tokens))
        case "kv_lens":
            return np.full(layout.shape, _longest(op))
        case "block_table":
            requests, reached = layout.shape[0], _pages_each(op)
            pages = np.resize(random.permutation(op.k_cache.shape[0]), (requests, reached))
            return np.pad(pages, ((0, 0), (0, layout.shape[1] - reached)))
        case "slots":
            slots = random.permutation(op.k_cache.shape[0] * op.k_cache.shape[1])[: layout.size]
            return np.pad(slots, (0, layout.size - len(slots)), constant_values=-1)
        case "offsets":
            return np.linspace(0, p.product.m, layout.size).round()
        case "segments":
            ends = np.linspace(0, p.product.k, layout.shape[0] + 1).round()
            return np.stack([ends[:-1], ends[1:]], axis=1)
    count = (p.a_pool if name == "a_index" else p.b_pool).count
    return random.integers(count, size=layout.shape) if count else np.full(layout.shape, -1)
