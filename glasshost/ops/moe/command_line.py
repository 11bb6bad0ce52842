"""The layer that `glasshost explain` makes of specs."""

from typing import Annotated

from glasshost.arrays import spec
from glasshost.core.command_line import Described, Dtype, Option
from glasshost.core.op import Op
from glasshost.ops.gemm.command_line import (
    Activation,
    Bias,
    FormatB,
    TransposeB,
    factor_spec,
    require_format,
)
from glasshost.ops.moe.op import MoE
from glasshost.ops.quantize.command_line import Words
from glasshost.ops.sparse.command_line import Experts

_PANEL = "Sparse products"
TopK = Annotated[int, Option("The experts of each token. Default: 2.", least=0, panel=_PANEL)]
Gate = Annotated[str, Option("halves, interleaved or none. Default: halves.", panel=_PANEL)]


def _moe(
    tokens: int,
    hidden: int,
    intermediate: int,
    *,
    dtype: Dtype = "bfloat16",
    transpose_b: TransposeB = False,
    bias: Bias = False,
    activation: Activation = "silu",
    experts: Experts = 8,
    top_k: TopK = 2,
    gate: Gate = "halves",
    format_b: FormatB = None,
    words: Words = False,
) -> Op:
    require_format(words, format_b)
    projected = intermediate if gate == "none" else 2 * intermediate
    w_in, w_out = (
        factor_spec(experts, dtype, sides, 0, transpose_b, format_b, words)
        for sides in ((hidden, projected), (intermediate, hidden))
    )
    return MoE(
        spec((tokens, hidden), dtype),
        w_in,
        w_out,
        spec((tokens, top_k), "int32"),
        spec((tokens, top_k), "float32"),
        activation=activation,
        gate=None if gate == "none" else gate,
        bias_in=spec((experts, projected), dtype) if bias else None,
        bias_out=spec((experts, hidden), dtype) if bias else None,
    )


def described() -> dict[str, Described]:
    return {"moe": Described("TxHxI", _moe)}
