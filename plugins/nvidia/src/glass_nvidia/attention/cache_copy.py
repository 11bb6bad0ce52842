"""Launches of attention_copy.h, which widens an FP8 cache once for all query tiles."""

from dataclasses import replace

from glass_nvidia.hopper.dialect import HOPPER
from glass_nvidia.hopper.tensor_maps import MappedLaunch
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import ceil_div
from glasshost.kit.source import TYPES, Config
from glasshost.kit.structs import Struct
from glasshost.ops.attention.kernels.launch import Steps, attention_arguments, most_keys
from glasshost.ops.attention.kernels.splits import visible_keys
from glasshost.ops.attention.kernels.tiles import Geometry
from glasshost.plugin import AttentionProblem, Launch, Layout, Value

_PAGE_SIZE, _KEYS_PER_BLOCK, _THREADS = 128, 16, 256
# The scratch that stands for each operand.
_COPIES = {name: f"{name}_copy" for name in ("k", "v", "block_table")}
# A request is copied from so many rows on.
_LEAST_ROWS = 1024
# In multiplies of the scores. With less, the added launches cost more than the copy saves.
_LEAST_WORK = 3 * 10**9
# A larger copy could take the memory that an engine has set aside for other things.
_MOST_BYTES = 1 << 30


def _keys_per_token(p: AttentionProblem) -> int:
    """As in cache_copy.h."""
    return max(p.group, 2)


def can_copy(p: AttentionProblem) -> bool:
    return p.dtypes["k"] != p.dtype and p.requests * most_keys(p) > 0


def copy_pays(p: AttentionProblem) -> bool:
    """By the hints. Each request's real lengths decide whether that one is copied."""
    queries, room = min(p.max_q_len, p.tokens), p.tokens * _keys_per_token(p)
    keys = min(visible_keys(p), most_keys(p), queries * _keys_per_token(p))
    work = max(queries, p.tokens - p.requests) * keys * p.heads * p.head_size
    # The hint is rounded up. In a batch, the longest keys may well be another request's.
    may_fit = p.requests > 1 or min(p.max_kv_len // 2, most_keys(p)) < room
    if room * p.kv_heads * (p.head_size + p.value_size) * 2 > _MOST_BYTES:
        return False
    return may_fit and min(queries, keys) * p.group >= _LEAST_ROWS and work >= _LEAST_WORK


def copy_config() -> Config:
    return {"kCopyPageSize": _PAGE_SIZE, "kLeastCopiedRows": _LEAST_ROWS}


def on_copy(p: AttentionProblem) -> AttentionProblem:
    """The problem, with the layouts of the copy for those of its cache."""
    slots = ceil_div(p.tokens * _keys_per_token(p), _PAGE_SIZE), _PAGE_SIZE, p.kv_heads
    copies = {
        "k": Layout.contiguous((*slots, p.head_size), p.dtype),
        "v": Layout.contiguous((*slots, p.value_size), p.dtype),
        "block_table": Layout.contiguous((p.requests, ceil_div(most_keys(p), _PAGE_SIZE)), "int32"),
    }
    return replace(p, given=tuple((dict(p.given) | copies).items()))


def reading_copy(launch: MappedLaunch) -> Launch:
    """A launch that was made for `on_copy`, with the scratch in the place of the operands."""
    arguments = tuple(
        Value(_COPIES[x.name]) if isinstance(x, Value) and x.name in _COPIES else x
        for x in launch.arguments
    )
    maps = tuple(replace(x, operand=_COPIES[x.operand]) for x in launch.maps)
    return replace(launch, arguments=arguments, maps=maps)


def copy_launch(g: Geometry) -> Steps:
    p, layouts = g.problem, on_copy(g.problem).layouts
    reads = {*_COPIES, "cu_seqlens_q", "kv_lens"}
    call, params = attention_arguments(g, reads, _COPIES["block_table"])
    copies = {"keys": pack.writes(_COPIES["k"]), "values": pack.writes(_COPIES["v"])}
    launch = HOPPER.launch(
        "attention_copy",
        {
            **copy_config(),
            "From": TYPES[p.dtypes["k"]],
            "To": TYPES[p.dtype],
            "kHeadSize": p.head_size,
            "kValueSize": p.value_size,
            "kKeysPerBlock": _KEYS_PER_BLOCK,
        },
        Struct("CopyArrays", {"call": call, **copies}),
        params,
        blocks=layouts["k"].shape[0] * _PAGE_SIZE // _KEYS_PER_BLOCK,
        threads=_THREADS,
        outputs=tuple(_COPIES.values()),
    )
    scratch = {copy: layouts[name].nbytes for name, copy in _COPIES.items()}
    return (replace(launch, starts_early=True),), scratch
