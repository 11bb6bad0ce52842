"""The MLX operations of `apple.write_cache`. They only build a graph."""

import math

import mlx.core as mx
import numpy as np

from glass_apple.attention.fp8 import to_fp8
from glass_apple.inputs import is_fp8, mlx_type
from glass_apple.runtime import mlx_errors, on_gpu
from glasshost.plugin import Frame, Launcher, Values, WriteCacheProblem


def launcher(problem: WriteCacheProblem, frame: Frame) -> Launcher:
    pages, page_size = problem.layouts["k_cache"].shape[:2]
    dtype, slots_index = problem.result.dtype, frame.index("slots")
    k_and_v = [
        [frame.index(x + part) for part in ("", "_cache", "_scale", "_factor")]
        for x in "kv"
        if x in problem.layouts
    ]

    def build(values: Values, stream: int) -> None:
        if pages * page_size == 0:
            return
        with mlx_errors, on_gpu():
            slots = values[slots_index].array.astype(mx.int64)
            is_stored, clamped = slots != -1, mx.clip(slots, 0, pages * page_size - 1)
            places = mx.stack(mx.divmod(clamped, mx.array(page_size, mx.int64)), axis=1)
            are_valid = ((slots == clamped) | ~is_stored).all() & _are_distinct(slots)
            for indices in k_and_v:
                new, cache, scale, factor = (values[i] for i in indices)
                tokens = _converted(_or_nan(new.array, are_valid), scale.array, factor, dtype)
                if cache.is_lazy:
                    cache.array = _scattered(cache.array, tokens, places, is_stored)
                else:
                    cache.array, cache.dtype = tokens, dtype
                    cache.places = mx.where(is_stored[:, None], places, -1)

    return build


def _are_distinct(slots: mx.array) -> mx.array:
    in_order = mx.sort(slots)
    return ((in_order[1:] != in_order[:-1]) | (in_order[1:] == -1)).all()


def _or_nan(x: mx.array, is_valid: mx.array) -> mx.array:
    """A lazy graph cannot raise an error, so it reports bad input as NaN."""
    return mx.where(is_valid, x, mx.array(math.nan, x.dtype))


def _converted(x: mx.array, scale: mx.array | None, factor: float, dtype: str) -> mx.array:
    if scale is not None:
        scale = _or_nan(scale, (scale >= 2.0**-126) & mx.isfinite(scale))
    elif factor != 1:
        # It is passed as bits, since mx.compile keeps only seven digits of a float constant.
        scale = mx.array(np.array(factor, np.float32).view(np.uint32)).view(mx.float32)
    if scale is not None:
        x = x.astype(mx.float32) / scale.reshape(())
    return to_fp8(x, dtype) if is_fp8(dtype) else x.astype(mlx_type(dtype))


def _scattered(
    cache: mx.array, tokens: mx.array, places: mx.array, is_stored: mx.array
) -> mx.array:
    """The cache with the tokens stored in it, except where `is_stored` is false.

    MLX's scatter cannot skip an index, and checks no bounds. Writing a skipped slot's old value
    back would need a read of the cache, after which MLX could not reuse its buffer. So a
    scatter-min clears the bits and a scatter-max sets them, and a skipped token passes the
    identity of each.
    """
    kind = mlx_type(f"uint{8 * cache.itemsize}")
    zeros, ones = mx.array(0, kind), mx.array(256**cache.itemsize - 1, kind)
    page, offset = mx.where(is_stored[:, None], places, 0).T
    is_stored = is_stored[:, None, None]
    cleared = cache.view(kind).at[page, offset].minimum(mx.where(is_stored, zeros, ones))
    filled = cleared.at[page, offset].maximum(mx.where(is_stored, tokens.view(kind), zeros))
    return filled.view(cache.dtype)
