"""Prepares arrays so that MLX passes them to a kernel as `const device` pointers."""

from functools import cache

import mlx.core as mx
import numpy as np

from glasshost.kit.sizes import ceil_div

# MLX puts an input with fewer elements in `constant` space, which no `device` pointer accepts.
_MIN_DEVICE_ELEMENTS = 8
# An allocation has rows of this many bytes, since one dimension of an MLX array has 31 bits.
_ROW_BYTES = 256


def is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


def goes_as_bytes(dtype: str) -> bool:
    """MLX has no FP8 or FP4 types."""
    return is_fp8(dtype) or dtype.startswith("float4")


def mlx_type(dtype: str) -> mx.Dtype:
    name = "uint8" if goes_as_bytes(dtype) else dtype.replace("bool", "bool_")
    found: mx.Dtype = getattr(mx, name)
    return found


def with_type(array: mx.array, dtype: str) -> mx.array:
    """The bytes of a row-contiguous array, as another type. MLX converts along the last axis."""
    wanted = mlx_type(dtype)
    if array.dtype == wanted:
        return array
    if array.ndim == 0 or array.shape[-1] * array.itemsize % wanted.size:
        array = array.reshape(-1)[: array.nbytes // wanted.size * wanted.size // array.itemsize]
    return array.view(wanted)


def shape_for_bytes(nbytes: int) -> tuple[int, int]:
    return max(ceil_div(nbytes, _ROW_BYTES), 1), _ROW_BYTES


@cache
def placeholder(dtype: str) -> mx.array:
    return mx.array([0] * _MIN_DEVICE_ELEMENTS, mlx_type(dtype))


def in_device_space(array: mx.array | None, dtype: str) -> mx.array:
    if array is None or array.size == 0:
        return placeholder(dtype)
    if array.dtype in (mx.int8, mx.int32) and dtype == f"uint{8 * array.itemsize}":
        array = array.view(mlx_type(dtype))  # Kernels read codes as unsigned. This makes no copy.
    if added_axes(array):  # A broadcast has enough elements, at the same address.
        return mx.broadcast_to(array, (_MIN_DEVICE_ELEMENTS, *array.shape))
    return array


def added_axes(array: mx.array) -> int:
    """How many axes `in_device_space` puts before the array's own."""
    return int(array.size < _MIN_DEVICE_ELEMENTS)


def as_words(packed: bytes) -> mx.array:
    words = max(ceil_div(len(packed), 8), _MIN_DEVICE_ELEMENTS)
    return mx.array(np.frombuffer(packed.ljust(8 * words, b"\0"), np.int64))
