"""Samples of a large layer: some columns of a few tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from glasshost.ops.gemm.cases.samples import part_of, shape_of
from glasshost.ops.moe.op import MoE
from glasshost.ops.moe.reference import Expert, layer_reference
from glasshost.verify.oracle import Reference, Values
from glasshost.verify.sampled import MOST_LINES, Sample, spread

# A token needs a row of each of its experts' `w_in` for each of its elements that is not zero.
# After the first, tokens are taken only up to so many weights.
_MOST_WEIGHTS, _MOST_TOKENS = 1 << 24, 8


def sampled_tokens(tokens: int) -> Values:
    return spread(tokens, _MOST_TOKENS)[::-1]


def moe_samples(op: Any) -> Iterator[Sample]:
    (tokens, hidden), projected = op.out.shape, shape_of(op.w_in)[-1]
    columns, weights = spread(hidden, MOST_LINES), 0
    for place, token in enumerate(sampled_tokens(tokens)[:, None] if hidden else ()):
        x, ids = op.x.take(token, None), op.ids.take(token, None)
        weights += int(np.count_nonzero(x)) * projected * len(np.unique(ids))
        if place and weights > _MOST_WEIGHTS:
            return
        part = MoE(x, None, None, ids, op.weights.take(token, None))
        part.activation, part.gate = op.activation, op.gate
        yield Sample("out", (token, columns), _token_reference(op, part, projected, columns))


def _token_reference(op: Any, part: MoE, projected: int, columns: Values) -> Reference:
    """The weights are finite, so those that meet a zero do not count."""
    depth = np.flatnonzero(part.x)

    def expert(e: int) -> Expert:
        w_in = part_of(op.w_in, e, depth, np.arange(projected))
        w_out = part_of(op.w_out, e, None, columns)
        return w_in, part_of(op.bias_in, e, None), w_out, part_of(op.bias_out, e, columns)

    return layer_reference(part.replacing({"x": part.x[:, depth]}), len(columns), expert)
