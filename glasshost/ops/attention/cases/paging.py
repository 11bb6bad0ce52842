"""Paged and packed attention to test with. Whatever no query may read is NaN, or a wild page."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.verify.oracle import Values

WILD_PAGE = 2**31 - 1

# Given a shape whose first axis is the position in a request: the values there.
Fill = Callable[[tuple[int, ...]], Any]


def paged(
    lengths: Sequence[tuple[int, int]],
    q: Fill,
    k: Fill,
    v: Fill,
    *,
    heads: tuple[int, int] = (2, 1),
    head_size: int = 64,
    value_size: int = 0,
    page_size: int = 16,
    dtype: str = "float16",
    cache_dtype: str | None = None,
    index_dtype: str = "int32",
    padding: int = 0,
    unused: float = np.nan,
    **options: Any,
) -> PagedAttention:
    """Requests of (q_len, kv_len) on shuffled pages, and then `padding` tokens of no request."""
    q_lens, kv_lens = (np.array([x[i] for x in lengths], index_dtype) for i in (0, 1))
    width = -(-int(kv_lens.max(initial=0)) // page_size) + 1
    pages = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)
    table = np.full(pages.shape, WILD_PAGE, index_dtype)
    # K and V are the halves of one tensor, as vLLM has them.
    sizes = head_size, value_size or head_size
    both = np.full((pages.size, heads[1], page_size, sum(sizes)), unused, np.float32)
    for s, (q_len, kv_len) in enumerate(lengths):
        oldest = kv_len - q_len - (options.get("window") or kv_len) + 1
        j = np.arange(max(oldest, 0), kv_len if q_len else 0)
        table[s, j // page_size] = pages[s, j // page_size]
        shapes = zip((k, v), ((kv_len, heads[1], size) for size in sizes), strict=True)
        tokens = np.concatenate([np.broadcast_to(fill(x), x) for fill, x in shapes], axis=-1)
        both[pages[s, j // page_size], :, j % page_size] = tokens[j]
    stored: Values = both.astype(numpy_dtype(cache_dtype or dtype)).swapaxes(1, 2)

    queries = np.full((q_lens.sum() + padding, heads[0], head_size), unused, numpy_dtype(dtype))
    queries[: q_lens.sum()] = q((int(q_lens.sum()), heads[0], head_size))
    return PagedAttention(
        queries,
        stored[..., :head_size],
        stored[..., head_size:],
        cu_seqlens_q=np.cumsum([0, *q_lens], dtype=index_dtype),
        kv_lens=kv_lens,
        block_table=table,
        **options,
    )


def packed(
    lengths: Sequence[tuple[int, int]],
    fill: Fill,
    *,
    heads: tuple[int, int] = (2, 1),
    head_size: int = 64,
    value_size: int = 0,
    dtype: str = "float16",
    index_dtype: str = "int32",
    padding: int = 0,
    **options: Any,
) -> Attention:
    """Requests of (q_len, kv_len), with `padding` tokens of no request before and after them."""
    q_starts, k_starts = (
        np.cumsum([padding, *(x[i] for x in lengths)], dtype=index_dtype) for i in (0, 1)
    )

    def tokens(starts: Values, count: int, size: int) -> Values:
        whole = np.full((starts[-1] + padding, count, size), np.nan, numpy_dtype(dtype))
        whole[padding : starts[-1]] = fill((int(starts[-1]) - padding, count, size))
        return whole

    k, v = (tokens(k_starts, heads[1], size) for size in (head_size, value_size or head_size))
    q = tokens(q_starts, heads[0], head_size)
    return Attention(q, k, v, layout="thd", cu_seqlens_q=q_starts, cu_seqlens_k=k_starts, **options)


def zeros(shape: tuple[int, ...]) -> Values:
    return np.zeros(shape)


def positions(shape: tuple[int, ...]) -> Values:
    return np.arange(shape[0]).reshape(-1, 1, 1)


def ramp(*lengths: tuple[int, int], **options: Any) -> PagedAttention:
    """Each result is the mean of the positions that its query sees."""
    return paged(lengths, zeros, zeros, positions, **options)
