"""The ops that `glasshost explain` makes of specs."""

from typing import Annotated

from glasshost.arrays import Layout, spec
from glasshost.core.command_line import Batch, Described, Dtype, Option, OutDtype, batched
from glasshost.core.op import Op
from glasshost.errors import OpError
from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.ops.quantize.command_line import FORMAT_HELP, PANEL, Words, encoded_spec
from glasshost.ops.quantize.op import Dequantize

TransposeA = Annotated[bool, Option("a is stored by columns.", panel="Products")]
TransposeB = Annotated[bool, Option("b is stored by columns.", panel="Products")]
AddsC = Annotated[bool, Option("Add a matrix c.", panel="Products")]
Bias = Annotated[bool, Option("Add a bias.", panel="Products")]
Activation = Annotated[str | None, Option("relu, gelu, gelu_tanh or swish.", panel="Products")]
FormatA = Annotated[str | None, Option(f"a is quantised: {FORMAT_HELP}", panel=PANEL)]
FormatB = Annotated[str | None, Option("The same for b, or the experts' weights.", panel=PANEL)]


def factor_spec(
    batch: int | None,
    dtype: str,
    sides: tuple[int, int],
    depth_axis: int,
    transposed: bool,
    format: str | None,
    words: bool,
) -> Layout | Dequantize:
    if format is None:
        return batched(batch, dtype, *sides, transposed=transposed)
    return encoded_spec(batch, sides, depth_axis, format, words=words, transposed=transposed)


def require_format(words: bool, format: str | None) -> None:
    if words and not format:
        raise OpError("--words: applies only to an operand that has a format")


def _gemm(
    m: int,
    n: int,
    k: int,
    *,
    batch: Batch = None,
    dtype: Dtype = "float32",
    out_dtype: OutDtype = None,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    c: AddsC = False,
    bias: Bias = False,
    activation: Activation = None,
    format_a: FormatA = None,
    format_b: FormatB = None,
    words: Words = False,
) -> Op:
    require_format(words, format_a or format_b)
    return Gemm(
        factor_spec(batch, dtype, (m, k), 1, transpose_a, format_a, words),
        factor_spec(batch, dtype, (k, n), 0, transpose_b, format_b, words),
        c=batched(batch, dtype, m, n) if c else None,
        bias=spec((n,), dtype) if bias else None,
        activation=activation,
        out_dtype=out_dtype,
    )


def _gemv(
    m: int,
    n: int,
    *,
    batch: Batch = None,
    dtype: Dtype = "float32",
    out_dtype: OutDtype = None,
    transpose_a: TransposeA = False,
    c: AddsC = False,
    bias: Bias = False,
    activation: Activation = None,
    format_a: FormatA = None,
    words: Words = False,
) -> Op:
    require_format(words, format_a)
    return Gemv(
        factor_spec(batch, dtype, (m, n), 1, transpose_a, format_a, words),
        batched(batch, dtype, n),
        c=batched(batch, dtype, m) if c else None,
        bias=spec((m,), dtype) if bias else None,
        activation=activation,
        out_dtype=out_dtype,
    )


def described() -> dict[str, Described]:
    return {"gemm": Described("MxNxK", _gemm), "gemv": Described("MxN", _gemv)}
