"""`Gemm` and `Gemv`, and the validation that turns them into a problem."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

from glasshost.arrays import Array, Layout
from glasshost.core.checks import LARGEST, SMALLEST, broadcast
from glasshost.core.fields import (
    declare,
    read,
    result_dtype_setting,
    scalar,
    written,
)
from glasshost.core.matrices import Matrices, merge_batch_axes
from glasshost.core.op import Shaped, Shapes, declared, result_layout
from glasshost.core.problem import Numerics
from glasshost.errors import OpError
from glasshost.ops.gemm.activation import ACTIVATION, Clamp, activation_name
from glasshost.ops.gemm.checks import (
    require_epilogue,
    require_factors,
    require_types,
)
from glasshost.ops.gemm.factors import ENCODED_FACTOR, Product, alias
from glasshost.ops.gemm.problem import GemmProblem, MxGemmProblem, MxGemvProblem
from glasshost.records import replace


def _kind(scalar: float) -> str:
    """All that `problem` reads of a scalar: whether it is 1, and how it lies in float32's range."""
    if abs(scalar) < SMALLEST:
        return "tiny" if scalar else "zero"
    return "one" if scalar == 1 else "huge" if LARGEST < abs(scalar) < math.inf else "other"


class _Dense(Product):
    __slots__ = ()

    # The axes of the second factor and of the result, beside the batch's.
    _rank: ClassVar[int]
    _encoded_problem: ClassVar[type[GemmProblem]]

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        second, rank = self._own_names[1], self._rank
        a, b = self._shape(operands, "a"), self._shape(operands, second)
        batch = broadcast(second, a[:-2], b[:-rank])
        if c := operands.get("c"):
            batch = broadcast("c", batch, c.shape[:-rank])
        return self._result(operands, (*batch, *(a[-2], b[-1])[:rank]))

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> GemmProblem:
        factors = self._factors(layouts, numerics)
        layouts, second = factors.layouts, self._own_names[1]
        activation = activation_name(self.activation)
        require_factors(layouts, second, self._rank)
        shaped = self.result_shapes(layouts)["out"]
        require_epilogue(layouts, shaped.shape, self._rank)
        require_types(layouts, "a", second, shaped.dtype)
        result, batch = result_layout(layouts, "out", shaped), shaped.shape[: -self._rank]

        # From here on a vector is a matrix of one column.
        given = {**layouts, "out": result}
        if self._rank == 1:
            given = {
                "b" if name == second else name: x if name == "a" else _as_column(x)
                for name, x in given.items()
            }
        alpha, beta = self.unpack()[2][:2]
        if "c" not in given and beta not in (0, 1):
            raise OpError(f"beta: is {beta}, but there is no c to scale; to add to out, pass c=out")
        if beta == 0:
            given.pop("c", None)
        for name, x in (("alpha", alpha), ("beta", beta)):
            if _kind(x) in ("tiny", "huge") and "float64" not in (layouts["a"].dtype, result.dtype):
                raise OpError(f"{name}: is {x}; expected a number in float32's normal range")
        if factors.stored:
            given |= factors.stored_layouts
        merged, operands = _as_matrices(given, batch)
        fields = factors.fields(operands, layouts["a"].dtype)
        if factors.stored:
            fields["expansions"] = factors.expansions
        return (self._encoded_problem if factors.stored else GemmProblem)(
            op=self.name,
            result=result,
            numerics=numerics,
            batch=merged,
            c=operands.get("c"),
            bias=operands.get("bias"),
            out=operands["out"],
            alpha=_alpha_kind(alpha),
            activation=activation,
            **fields,
        )


@declared
class Gemm(_Dense):
    """`activation(alpha * a @ b + beta * c + bias)` for `a [..., M, K]` and `b [..., K, N]`.

    Batch dimensions and `c` broadcast as in NumPy. `bias` is `[N]`. A `Dequantize` may stand
    for `a`, `b` or both.
    """

    name = "gemm"
    _rank = 2
    _encoded_problem = MxGemmProblem

    a: Array = read(nested=ENCODED_FACTOR)
    b: Array = read(nested=ENCODED_FACTOR)
    _: KW_ONLY
    c: Array = read(default=None, is_keyed=False)
    alpha: float = scalar("alpha", default=1.0, key=_kind)
    beta: float = scalar("beta", default=1.0, key=_kind)
    bias: Array = read(default=None, is_keyed=False)
    activation: str | Clamp | None = declare(ACTIVATION, default=None)
    out: Array = written(default=None, may_be="c")
    out_dtype: Any = result_dtype_setting(default=None)


@declared
class Gemv(_Dense):
    """`activation(alpha * a @ x + beta * c + bias)` for `a [..., M, N]` and `x [..., N]`.

    Batch dimensions and `c` broadcast as in NumPy. `bias` is `[M]`. A `Dequantize` may stand
    for `a`.
    """

    name = "gemv"
    _rank = 1
    _encoded_problem = MxGemvProblem
    b = alias("x")

    a: Array = read(nested=ENCODED_FACTOR)
    x: Array = read()
    _: KW_ONLY
    c: Array = read(default=None, is_keyed=False)
    alpha: float = scalar("alpha", default=1.0, key=_kind)
    beta: float = scalar("beta", default=1.0, key=_kind)
    bias: Array = read(default=None, is_keyed=False)
    activation: str | Clamp | None = declare(ACTIVATION, default=None)
    out: Array = written(default=None, may_be="c")
    out_dtype: Any = result_dtype_setting(default=None)


def _alpha_kind(alpha: float) -> Literal["zero", "one", "other"]:
    """A tiny alpha may be zero by the time it reaches a library as a float32."""
    return "one" if alpha == 1 else "zero" if abs(alpha) < SMALLEST else "other"


def _as_column(vector: Layout) -> Layout:
    return replace(vector, shape=(*vector.shape, 1), strides=(*vector.strides, 0))


def _as_matrices(
    layouts: Mapping[str, Layout], batch: tuple[int, ...]
) -> tuple[tuple[int, ...], dict[str, Matrices]]:
    operands = []
    for name, x in layouts.items():
        each = Matrices.of(name, x, len(batch))
        if name in ("c", "bias"):
            strides = each.row_stride, each.column_stride, each.batch_strides
            rows, columns = layouts["out"].shape[-2:]
            each = Matrices(name, x.dtype, rows, columns, *strides, x.alignment)
        operands.append(each)
    merged, operands = merge_batch_axes(batch, operands)
    if batch and not merged:
        # A batch of one looks like its longer kin, so that it shares their compiled kernel.
        merged = (1,)
        operands = [
            replace(x, batch_strides=(x.rows * x.columns * (len(layouts[x.name].shape) > 2),))
            for x in operands
        ]
    return merged, {x.name: x for x in operands}
