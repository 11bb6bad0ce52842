"""How Hopper's attention kernels read K and V: by TMA, or with gather_loader.h."""

import math

from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES, Axis, TensorMap, first_refusal
from glasshost.kit.source import Config
from glasshost.ops.attention.kernels.tiles import AttentionTile, has_vector_rows
from glasshost.plugin import AttentionProblem

# A TMA box of keys spans whole 8-row swizzle periods, and lies in one page.
_PAGE_MULTIPLE = 8
# row_copy.h counts vectors of 16 bytes in an int.
_MOST_COPIED_BYTES = 2**35


def is_gathered(p: AttentionProblem) -> bool:
    return bool((p.page_size or 0) % _PAGE_MULTIPLE) or p.dtypes["k"] != p.dtype


def loader_config(p: AttentionProblem, tile: AttentionTile) -> Config:
    if is_gathered(p):
        return {"is_gathered": True, "kLoaderWarps": 2}
    return {"is_gathered": False, "kLoaderWarps": 1, "kBox": _box_rows(p, tile.keys)}


def cache_maps(p: AttentionProblem, keys_per_tile: int) -> list[TensorMap]:
    maps = []
    for name in () if is_gathered(p) else ("k", "v"):
        x, box_rows = p.layouts[name], _box_rows(p, keys_per_tile)
        *page, token, head, element = map(Axis, x.shape, (n * ELEMENT_BYTES for n in x.strides))
        # The loader takes a broadcast axis of heads to have only one.
        head = head if head.stride else Axis(1, 0)
        maps.append(TensorMap(name, x.alignment, (element, token, head, *page), box_rows))
    return maps


def operands_refusal(p: AttentionProblem) -> str | None:
    if not p.result.size:
        return "there is nothing to compute"
    copied = "qkv" if is_gathered(p) else "q"
    if not has_vector_rows(p, *copied):
        return "takes heads that are whole, aligned vectors of 16 bytes"
    if any(abs(end) >= _MOST_COPIED_BYTES for name in copied for end in p.layouts[name].span):
        return "takes queries, and a cache that TMA cannot read, of up to 32 GiB"
    return first_refusal(cache_maps(p, _PAGE_MULTIPLE))


def _box_rows(p: AttentionProblem, keys_per_tile: int) -> int:
    return math.gcd(p.page_size or 0, keys_per_tile)
