"""The MLX operations of `apple.mlx`. They only build a graph."""

import math
from typing import Any

import mlx.core as mx

from glass_apple.gemm.library_config import DenseConfig, SparseConfig
from glass_apple.gemm.library_mx_ops import Quantized, arguments_at, places_of
from glass_apple.runtime import mlx_errors, on_gpu
from glasshost.plugin import Frame, GemmProblem, Launcher, ScalingProblem, Values

_MASK_BLOCK = 64


def launcher(config: DenseConfig, frame: Frame) -> Launcher:
    p = config.problem
    names = ("a", "b", "c", "bias", "out", *GemmProblem.scalars)
    indices, out_dtype = [frame.index(name) for name in names], getattr(mx, p.out.dtype)
    weights = places_of(p.b_encoded, frame)

    def build(values: Values, stream: int) -> None:
        a, b, c, bias, out, alpha, beta, low, high = (values[i] for i in indices)
        with mlx_errors, on_gpu():
            if weights:
                x = _quantized_matmul(config, a.array, arguments_at(weights, values))
            else:
                x = _matmul(config, a.array, b.array)
            if p.alpha != "one":
                x = x * alpha
            if p.c:
                x = x + c.array.astype(mx.float32) * beta
            if p.bias:
                x = x + bias.array
            x = activate(x, p.activation, low, high)
            # `c` can broadcast the result's shape even when beta is 0 and it is not read.
            out.array = mx.broadcast_to(x.astype(out_dtype), p.result.shape)

    return build


def dequantize_launcher(p: ScalingProblem, frame: Frame) -> Launcher:
    places, out, dtype = places_of(p.encoded, frame), frame.index("out"), getattr(mx, p.dtype)

    def build(values: Values, stream: int) -> None:
        arrays = arguments_at(places, values)
        axis = next(i for i, n in enumerate(p.result.shape) if arrays["scales"].shape[i] != n)
        with mlx_errors, on_gpu():
            stored = Quantized.of(p.encoded.T, arrays, axis)
            values[out].array = mx.moveaxis(stored.values(dtype), -1, axis)

    return build


def prepared_inputs(
    config: DenseConfig | SparseConfig, a: mx.array, b: mx.array
) -> tuple[mx.array, mx.array]:
    """`a` and `b`, made contiguous and widened as the config says. Codes are not widened."""
    a, b = (
        mx.contiguous(x) if name in config.made_contiguous else x
        for name, x in (("a", a), ("b", b))
    )
    if not config.widens:
        return a, b
    is_encoded = not config.problem.features.isdisjoint({"mx", "quantized"})
    return a.astype(mx.float32), b if is_encoded else b.astype(mx.float32)


def _matmul(config: DenseConfig, a: mx.array, b: mx.array) -> mx.array:
    a, b = prepared_inputs(config, a, b)
    if config.problem.op == "gemv":
        return mx.matmul(a, b[..., None]).squeeze(-1)
    if config.algorithm == "matmul_by_columns":
        return mx.matmul(b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
    if config.algorithm == "block_masked_mm":  # With no block masked, it is a plain GEMM.
        return mx.block_masked_mm(a, b, _MASK_BLOCK, mask_out=mx.array(True))
    return mx.matmul(a, b)


def _quantized_matmul(config: DenseConfig, a: mx.array, weights: dict[str, Any]) -> mx.array:
    p = config.problem
    assert p.b_encoded
    if p.has_no_products:
        return mx.zeros(p.result.shape)
    a, _ = prepared_inputs(config, a, weights["b"])
    b = Quantized.of(p.b_encoded, weights)
    return b.matmul(a) if config.algorithm == "quantized_matmul" else b.batched_matmul(a)


def activate(x: mx.array, activation: str | None, low: float, high: float) -> mx.array:
    if activation is None:
        return x
    if activation == "relu":
        return mx.maximum(x, 0)
    if activation == "clamp":
        return mx.clip(x, low, high)
    if activation == "gelu":
        return 0.5 * x * (1 + mx.erf(x * math.sqrt(0.5)))
    if activation == "swish":
        return x * mx.sigmoid(x)
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
    return x * mx.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
