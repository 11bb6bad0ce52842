"""MLX's operations on quantised arrays. They only build a graph."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from glass_apple.gemm.library_mx import mode_of
from glasshost.plugin import Encoded, Frame, Values


class Quantized(NamedTuple):
    """A tensor as MLX takes it: packed in uint32, with the groups along the last axis."""

    # The words, the scales, and any biases.
    arrays: tuple[mx.array, ...]
    keywords: Mapping[str, Any]
    # A number, or an array with one value for each matrix.
    factor: mx.array | float | None = None

    @classmethod
    def of(cls, x: Encoded, arguments: Mapping[str, Any], axis: int = -2) -> "Quantized":
        """`x` has K as its rows. `axis` moves to the end with no copy, which undoes a `w.T`."""
        parts = filter(None, (x.codes, x.scales, x.biases))
        codes, *others = (mx.moveaxis(arguments[y.name], axis, -1) for y in parts)
        keywords = {"mode": mode_of(x), "group_size": x.block[0], "bits": x.bits}
        factor = arguments[x.factor_scalar] if x.factor_scalar else None
        if x.factor:
            given, batch = arguments[x.factor.name], codes.shape[:-2]
            factor = mx.broadcast_to(given.reshape(batch if given.size > 1 else ()), batch)
        return cls((codes.view(mx.uint32), *others), keywords, factor)

    def values(self, dtype: mx.Dtype) -> mx.array:
        return mx.dequantize(*(y[None] for y in self.arrays), dtype=dtype, **self.keywords)[0]

    def matmul(self, x: mx.array) -> mx.array:
        """`x` times the transpose of the first matrix, which all of the batch must share."""
        first = (slice(1),) * (self.arrays[0].ndim - 2)
        arrays = (y[first].reshape(y.shape[-2:]) for y in self.arrays)
        # The batch is merged into the rows, so that MLX reads the weights once.
        sums = mx.quantized_matmul(x.flatten(0, -2), *arrays, **self.keywords)
        return self._times_factor(sums.reshape(*x.shape[:-1], -1), mx.array(0))

    def batched_matmul(self, x: mx.array) -> mx.array:
        batch = self.arrays[0].shape[:-2]
        index = mx.arange(math.prod(batch), dtype=mx.uint32).reshape(batch)
        return self.gather_matmul(x if x.ndim > 2 else x[None], None, index)

    def gather_matmul(
        self, x: mx.array, x_index: mx.array | None, index: mx.array, *, is_sorted: bool = False
    ) -> mx.array:
        # MLX's kernels read a batch stride even if there is none.
        arrays = (y if y.ndim > 2 else y[None] for y in self.arrays)
        indices = {"lhs_indices": x_index, "rhs_indices": index, "sorted_indices": is_sorted}
        return self._times_factor(mx.gather_qmm(x, *arrays, **indices, **self.keywords), index)

    def _times_factor(self, sums: mx.array, index: mx.array) -> mx.array:
        if isinstance(self.factor, mx.array):
            return sums * self.factor.reshape(-1)[index][..., None, None]
        return sums if self.factor is None else sums * self.factor


def places_of(x: Encoded | None, frame: Frame) -> dict[str, int]:
    """Where its arrays and scalars are in a call's values, by name."""
    names = (*(y.name for y in x.parts), *x.scalars.values()) if x else ()
    return {name: frame.index(name) for name in names}


def arguments_at(places: Mapping[str, int], values: Values) -> dict[str, Any]:
    return {name: getattr(values[i], "array", values[i]) for name, i in places.items()}
