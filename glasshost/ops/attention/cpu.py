"""Attention in tiles, with an online softmax, so that memory never grows as Lq x Lk."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from glasshost.arrays.dtypes import FP8
from glasshost.core.numpy_step import numpy_recipe
from glasshost.core.recipe import Recipe
from glasshost.ops.attention.indices import (
    packed_requests,
    paged_requests,
    visible_keys,
    written_tokens,
)
from glasshost.ops.attention.problem import (
    AttentionProblem,
    MergeProblem,
    PagedProblem,
    WriteCacheProblem,
)
from glasshost.ops.attention.scales import require_positive_scales
from glasshost.ops.gemm.cpu_epilogue import widened

Floats = NDArray[Any]
# The operands that are present, and the scalars, by name.
Arguments = Mapping[str, Any]
# Some requests, and some of their KV heads.
Block = tuple[slice, slice]

_QUERIES, _KEYS = 128, 1024
# Heads and requests are taken together while a tile's scores and copied keys stay in the cache.
_SCORE_ELEMENTS, _KEY_ELEMENTS = 1 << 17, 1 << 18
# From so many queries for each KV head, the scores lie with the query as their fastest axis. NumPy
# then finds the maxima a vector at a time, where short rows would each cost it a loop.
_LONG_COLUMN = 16
# BLAS packs the operands of a matrix product, which takes longer than so many vector products.
_FEW_ROWS = 4
_ONES = np.ones(_KEYS, np.float32)


class _Requests(NamedTuple):
    """Requests of equal lengths. Arrays start with the axes (request, KV head, head in group)."""

    q: Floats
    out: Floats
    kv_len: int
    # The keys or the values of a block at some positions, as [request, KV head, position, D].
    fetch: Callable[[str, Block, slice], Floats]
    mask: Floats | None
    # With a last axis of size 1.
    lse: Floats | None


def attend(problem: AttentionProblem, x: Arguments) -> None:
    if "cu_seqlens_q" in x:
        require_positive_scales(x)
        groups = _paged(problem, x) if isinstance(problem, PagedProblem) else _packed(problem, x)
        first, end = x["cu_seqlens_q"][[0, -1]]
        x["out"][:first] = x["out"][end:] = 0
        if "lse" in x:
            x["lse"][:first] = x["lse"][end:] = x.get("sinks", -np.inf)
    else:
        groups = [_unpaged(problem, x)]
    # BLAS picks its order from the sizes, so only a lone query has the same bits in any chunk.
    together = 1 if problem.numerics.batch_invariant else _QUERIES
    for requests in groups:
        q_len = requests.q.shape[-2]
        for rows in _tiles(range(q_len), together):
            lag = requests.kv_len - q_len
            positions = range(rows.start + lag, rows.stop + lag)
            keys = visible_keys(problem, positions, requests.kv_len)
            tiles = [_tile(problem, positions, some) for some in _tiles(keys, _KEYS)]
            for block in _blocks(problem, len(requests.q), len(rows), min(len(keys), _KEYS)):
                _attend_block(problem, x, requests, block, slice(rows.start, rows.stop), tiles)


def write_cache(problem: WriteCacheProblem, x: Arguments) -> None:
    require_positive_scales(x)
    pages, page_size = x["k_cache"].shape[:2]
    tokens = written_tokens(x["slots"], pages * page_size)
    places = np.divmod(x["slots"][tokens], page_size)
    for name in filter(x.__contains__, "kv"):
        cache, scale = x[f"{name}_cache"], cache_scale(x, name)
        values = x[name] if len(tokens) == len(x[name]) else x[name][tokens]
        if scale != 1 or values.dtype != cache.dtype:
            values = widened(values, np.float32) / scale
        if cache.dtype.name in FP8:
            largest = float(ml_dtypes.finfo(cache.dtype).max)  # type: ignore[no-untyped-call]
            cache[places] = np.clip(values, -largest, largest)
        else:  # NumPy copies its own integers faster than it does bfloat16.
            bits = f"u{cache.itemsize}"
            cache.view(bits)[places] = values.astype(cache.dtype, copy=False).view(bits)


def merge(problem: MergeProblem, x: Arguments) -> None:
    lses = np.array([x["a_lse"], x["b_lse"]], _real(problem))
    is_empty = np.isinf(lses)
    lses[is_empty] = -np.inf
    shares = np.exp(lses - (largest := _shift(lses.max(axis=0))))
    total = shares.sum(axis=0)
    a, b = (
        np.where(lacks[..., None], 0, widened(x[name], _real(problem)) * (share / total)[..., None])
        for name, share, lacks in zip("ab", shares, is_empty, strict=True)
    )
    x["out"][...], x["lse"][...] = a + b, largest + np.log(total)


def _paged(p: PagedProblem, x: Arguments) -> list[_Requests]:
    def fetch(pages: Floats, name: str, block: Block, keys: slice) -> Floats:
        cache = x[name]
        bits, size = cache.view(f"u{cache.itemsize}")[:, :, block[1]], cache.shape[1]
        if size <= keys.stop - keys.start:  # Whole pages are the faster to copy.
            first = keys.start // size
            bits = bits[pages[first : -(-keys.stop // size)]].reshape(-1, *bits.shape[2:])
            bits = bits[keys.start - first * size : keys.stop - first * size]
        else:
            page, offset = np.divmod(np.arange(keys.start, keys.stop), size)
            bits = bits[pages[page], offset]
        own: Floats = bits.view(cache.dtype).swapaxes(0, 1)[None]
        return own

    return [
        _requests(
            p,
            x,
            np.s_[None, rows.start : rows.stop],
            kv_len,
            partial(fetch, x["block_table"][number]),
        )
        for number, rows, kv_len in paged_requests(
            p, x["cu_seqlens_q"], x["kv_lens"], x["block_table"]
        )
    ]


def _packed(p: AttentionProblem, x: Arguments) -> list[_Requests]:
    groups = []
    for number, rows, kv_len in packed_requests(p, x["cu_seqlens_q"], x["cu_seqlens_k"]):
        queries, keys = slice(rows.start, rows.stop), slice(*x["cu_seqlens_k"][number : number + 2])
        fetch = partial(_whole, {name: x[name][None, keys] for name in "kv"})
        mask = x["mask"][None, :, queries, keys] if "mask" in x else None
        groups.append(_requests(p, x, (None, queries), kv_len, fetch, mask))
    return groups


def _unpaged(p: AttentionProblem, x: Arguments) -> _Requests:
    return _requests(p, x, (), x["k"].shape[1], partial(_whole, x), x.get("mask"))


def _whole(x: Arguments, name: str, block: Block, keys: slice) -> Floats:
    own: Floats = x[name].swapaxes(1, 2)[*block, keys]
    return own


def _requests(
    p: AttentionProblem,
    x: Arguments,
    rows: Any,
    kv_len: int,
    fetch: Any,
    mask: Floats | None = None,
) -> _Requests:
    """`rows` picks [request, query] from the queries and the results."""

    def by_heads(whole: Floats) -> Floats:
        return _grouped(p, whole[rows].swapaxes(1, 2))

    lse = by_heads(x["lse"][..., None]) if "lse" in x else None
    mask = None if mask is None else _grouped(p, mask)
    return _Requests(by_heads(x["q"]), by_heads(x["out"]), kv_len, fetch, mask, lse)


def _grouped(p: AttentionProblem, x: Floats) -> Floats:
    """A view, with its axis of heads split in two."""
    return x.reshape(len(x), p.kv_heads, p.group, *x.shape[2:])


def _blocks(p: AttentionProblem, count: int, rows: int, keys: int) -> Iterator[Block]:
    per_key = _SCORE_ELEMENTS // (rows * p.group)
    if _copies_keys(p):
        per_key = min(per_key, _KEY_ELEMENTS // p.head_size)
    heads = max(1, per_key // max(keys, p.head_size))
    requests = max(1, heads // p.kv_heads)
    for first, head in product(range(0, count, requests), range(0, p.kv_heads, heads)):
        yield slice(first, first + requests), slice(head, head + heads)


def _copies_keys(p: AttentionProblem) -> bool:
    k, v = p.layouts["k"], p.layouts["v"]
    are_plain = k.itemsize >= 4 and k.strides[-1] == v.strides[-1] == 1
    return isinstance(p, PagedProblem) or p.numerics.batch_invariant or not are_plain


class _Tile(NamedTuple):
    """Some keys, and what their positions mean for some queries. All heads share it."""

    keys: slice
    # The query's position less the key's, where it is needed.
    age: Floats | None
    # Where a query does not see a key, unless all see all; and the keys that this is true of.
    hidden: Floats | None
    edge: slice


def _tile(p: AttentionProblem, positions: range, keys: range) -> _Tile:
    reach = min(p.window or 2**62, 2**62)
    youngest = 0 if "causal" in p.uses else 1 - reach
    sees_all = positions[0] - keys[-1] >= youngest and positions[-1] - keys[0] < reach
    tile = _Tile(slice(keys.start, keys.stop), None, None, slice(None))
    if sees_all and "alibi" not in p.uses:
        return tile
    age = np.arange(positions.start, positions.stop)[:, None] - np.arange(keys.start, keys.stop)
    if sees_all:
        return tile._replace(age=age)
    hidden = (age < youngest) | (age >= reach)
    first, last = np.flatnonzero(hidden.any(axis=0))[[0, -1]]
    return _Tile(tile.keys, age, hidden, slice(first, last + 1))


def _attend_block(
    p: AttentionProblem,
    x: Arguments,
    requests: _Requests,
    block: Block,
    rows: slice,
    tiles: list[_Tile],
) -> None:
    """Inside, arrays are [request, KV head, head in group, query, key or element]."""
    out, real = requests.out[*block, :, rows], _real(p)
    lse = None if requests.lse is None else requests.lse[*block, :, rows]
    if not tiles:
        out[...] = 0
        if lse is not None:
            lse[...] = _per_head(p, x["sinks"], block) if "sinks" in x else -np.inf
        return
    *lead, _ = out.shape
    q = _for_blas(p, requests.q[*block, :, rows]).reshape(*lead[:2], -1, p.head_size)

    # A sink is a first score with no value.
    row_max: Any = _per_head(p, x["sinks"], block) if "sinks" in x else None
    row_sum: Any = None if row_max is None else np.exp(row_max - _shift(row_max))
    accumulator: Any = None
    sees_none: Any = True

    for tile in tiles:
        k, v = (_for_blas(p, requests.fetch(name, block, tile.keys)) for name in "kv")
        mask = requests.mask
        if mask is None and q.shape[-2] >= _LONG_COLUMN:
            flat = (k @ q.swapaxes(-1, -2)).swapaxes(-1, -2)
        else:
            flat = _product(q, k.swapaxes(-1, -2))
        scores = flat.reshape(*lead, -1)
        if mask is not None:
            mask = _without_repeats(mask[*block, :, rows, tile.keys])
        hidden = _shape_scores(p, x, scores, block, tile, mask)
        sees_none = hidden is not None and sees_none & hidden.all(axis=-1, keepdims=True)
        # What no query sees may be NaN, and 0 x NaN is NaN.
        if mask is not None and hidden is not None and (idle := hidden.all(axis=(2, 3))).any():
            v = np.where(np.expand_dims(idle, -1), real(0), v)

        row_max, previous = scores.max(axis=-1, keepdims=True), row_max
        if previous is not None:
            np.maximum(row_max, previous, out=row_max)
        scores -= (shift := _shift(row_max))
        np.exp(flat, out=flat)
        total = (flat @ _ONES[: k.shape[-2]]).reshape(*lead, 1)
        weighted = _product(flat, v).reshape(out.shape)
        if previous is not None:
            rescale = np.exp(previous - shift)
            total += row_sum * rescale
            if accumulator is not None:
                weighted += accumulator * rescale
        row_sum, accumulator = total, weighted

    result = np.divide(accumulator, row_sum, out=out if out.dtype == real else accumulator)
    if lse is not None:
        lse[...] = row_max + np.log(row_sum)
    if (scale := cache_scale(x, "v", real)) != 1:
        result *= scale
    if sees_none is not False and sees_none.any():
        np.copyto(result, 0, where=sees_none)
    if result is not out:
        out[...] = result


def _shape_scores(
    p: AttentionProblem,
    x: Arguments,
    scores: Floats,
    block: Block,
    tile: _Tile,
    mask: Floats | None,
) -> Floats | None:
    """Turn products into logits in place, and say which are hidden, if any are."""
    real = _real(p)
    scores *= real(x["scale"]) * cache_scale(x, "k", real)
    if softcap := real(x["softcap"]):
        scores /= softcap
        np.tanh(scores, out=scores)
        scores *= softcap
    if "alibi_slopes" in x and tile.age is not None:
        scores -= _per_head(p, x["alibi_slopes"], block) * tile.age.astype(real)
    hidden, edge = tile.hidden, tile.edge
    if mask is not None:
        if mask.dtype != bool:
            scores += (mask := widened(mask, real))
        if (masked := ~mask if mask.dtype == bool else mask == -np.inf).any():
            hidden, edge = masked if hidden is None else masked | hidden, slice(None)
        elif hidden is not None:
            hidden = hidden[None, None, None]
    if hidden is not None and mask is None:
        # `fmin` ignores a NaN, and is several times as fast as a masked copy.
        some = scores[..., edge]
        limits = np.full_like(some[0, 0], np.nan)
        np.copyto(limits, -np.inf, where=hidden[:, edge])
        np.fmin(some, limits, out=some)
    elif hidden is not None:
        np.copyto(scores[..., edge], -np.inf, where=hidden[..., edge])
    return hidden


def _product(a: Floats, b: Floats) -> Floats:
    by_rows = a.shape[-2] <= _FEW_ROWS
    result: Floats = (a[..., None, :] @ b[..., None, :, :])[..., 0, :] if by_rows else a @ b
    return result


def _per_head(p: AttentionProblem, x: Floats, block: Block) -> Floats:
    return x.astype(_real(p)).reshape(p.kv_heads, p.group, 1, 1)[block[1]]


def _without_repeats(x: Floats) -> Floats:
    """With a size of 1 for each axis along which it is broadcast."""
    return x[*(slice(None if stride else 1) for stride in x.strides)]


def _for_blas(p: AttentionProblem, x: Floats) -> Floats:
    """Widened, with dense rows. Under `batch_invariant`, no stride may choose BLAS's code."""
    x = widened(x, _real(p))
    has_rows = x.strides[-1] == x.itemsize and x.strides[-2] >= x.itemsize * x.shape[-1]
    return x if has_rows and not p.numerics.batch_invariant else np.ascontiguousarray(x)


def _shift(row_max: Floats) -> Floats:
    """It is finite where every score is -Inf, so that their exponentials are 0 and not NaN."""
    shift: Floats = np.maximum(row_max, np.finfo(row_max.dtype).min)
    return shift


def _real(p: AttentionProblem | MergeProblem) -> Any:
    """The type of the sums."""
    return np.float64 if p.dtype == "float64" else np.float32


def cache_scale(x: Arguments, name: str, real: Any = np.float32) -> Any:
    array = x.get(f"{name}_scale")
    return real(x[f"{name}_factor"] if array is None else array.item())


def _tiles(whole: range, size: int) -> Iterator[range]:
    return (whole[first : first + size] for first in range(0, len(whole), size))


def recipe(problem: AttentionProblem | WriteCacheProblem | MergeProblem) -> Recipe:
    copies = ("inputs: copied to float32, a part at a time",)
    if isinstance(problem, WriteCacheProblem):
        return numpy_recipe(problem, write_cache, "scatter", copies)
    if isinstance(problem, MergeProblem):
        return numpy_recipe(problem, merge, "merge")
    return numpy_recipe(problem, attend, "tiled", copies)
