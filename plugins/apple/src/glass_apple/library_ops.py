"""The MLX operations of `apple.mlx`. They only build a graph."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import mlx.core as mx

from glass_apple.runtime import mlx_errors
from glasshost.plugin import Frame, Launcher, Values

if TYPE_CHECKING:
    from glass_apple.library import Product, SparseProduct

_MASK_BLOCK = 64


def launcher(step: "Product", frame: Frame) -> Launcher:
    p = step.problem
    names = (*p.operands, *p.scalars)
    places, out_dtype = [frame.index(name) for name in names], getattr(mx, p.out.dtype)

    def build(values: Values, stream: int) -> None:
        a, b, c, bias, out, alpha, beta, low, high = (values[i] for i in places)
        with mlx_errors, on_gpu():
            x = _sums(step, a.array, b.array)
            if p.alpha != "one":
                x = x * alpha
            if p.c:
                x = x + c.array.astype(mx.float32) * beta
            if p.bias:
                x = x + bias.array
            x = activate(x, p.activation, low, high)
            # An unread `c` still has its say in the shape.
            out.array = mx.broadcast_to(x.astype(out_dtype), p.result.shape)

    return build


def on_gpu() -> AbstractContextManager[object]:
    """Our kernels go there whatever MLX's default device, and first uses vouch for it alone."""
    return nullcontext() if mx.default_device() == mx.gpu else mx.stream(mx.gpu)


def factors(step: "Product | SparseProduct", a: mx.array, b: mx.array) -> tuple[mx.array, mx.array]:
    """`a` and `b`, as MLX may be given them."""
    a, b = (mx.contiguous(x) if name in step.compacted else x for name, x in (("a", a), ("b", b)))
    return (a.astype(mx.float32), b.astype(mx.float32)) if step.widens else (a, b)


def _sums(step: "Product", a: mx.array, b: mx.array) -> mx.array:
    a, b = factors(step, a, b)
    if step.problem.op == "gemv":
        return mx.matmul(a, b[..., None]).squeeze(-1)
    if step.algorithm == "matmul_by_columns":
        return mx.matmul(b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
    if step.algorithm == "block_masked_mm":  # With every block wanted, it is a plain product.
        return mx.block_masked_mm(a, b, _MASK_BLOCK, mask_out=mx.array(True))
    return mx.matmul(a, b)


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
