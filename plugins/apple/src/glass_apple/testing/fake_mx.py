"""Imitates the quantised operations of MLX's Metal back end, but not its faults on extremes.

The CPU back end's accumulate in the result's type, so they cannot serve. They are still called,
but never evaluated, so that they check the arguments.
"""

from functools import cache
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

_dequantize, _quantized_matmul, _gather_qmm = mx.dequantize, mx.quantized_matmul, mx.gather_qmm


def dequantize(*arrays: mx.array, dtype: mx.Dtype, **kind: Any) -> mx.array:
    shape, mode = _dequantize(*arrays, dtype=dtype, **kind).shape, kind["mode"]
    words, scales, *biases = arrays
    if mode == "affine":
        wide = (x.astype(mx.float32) for x in (scales, *biases))
        return _dequantize(words, *wide, **kind).astype(dtype)
    elements = mx.array(_elements(mode))[words.view(mx.uint8)].reshape(*scales.shape, -1)
    scale_type = ml_dtypes.float8_e4m3fn if mode == "nvfp4" else ml_dtypes.float8_e8m0fnu
    factors = mx.array(_every_byte(scale_type))[scales]
    return (elements * factors[..., None]).reshape(shape).astype(dtype)


def quantized_matmul(x: mx.array, *arrays: mx.array, **kind: Any) -> mx.array:
    dtype = _quantized_matmul(x, *arrays, **kind).dtype
    return (x.astype(mx.float32) @ _transposed(arrays, dtype, kind)).astype(dtype)


def gather_qmm(x: mx.array, *arrays: mx.array, **keywords: Any) -> mx.array:
    dtype = _gather_qmm(x, *arrays, **keywords).dtype
    kind = {name: keywords.pop(name) for name in ("mode", "group_size", "bits")}
    # The mock's own gather_mm, which gives NaN for what would be read out of bounds.
    accum = mx.gather_mm(x.astype(mx.float32), _transposed(arrays, dtype, kind), **keywords)
    return accum.astype(dtype)


def _transposed(arrays: tuple[mx.array, ...], dtype: mx.Dtype, kind: dict[str, Any]) -> mx.array:
    """MLX's matrix kernels round the weights to the result's type."""
    return dequantize(*arrays, dtype=dtype, **kind).astype(mx.float32).swapaxes(-1, -2)


@cache
def _elements(mode: str) -> Any:
    """The one or two values that each byte holds."""
    if mode == "mxfp8":
        return _every_byte(ml_dtypes.float8_e4m3fn)
    nibbles = _every_byte(ml_dtypes.float4_e2m1fn)[:16]
    return np.stack([np.tile(nibbles, 16), np.repeat(nibbles, 16)], axis=-1)


def _every_byte(dtype: Any) -> Any:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
