"""Operands for the tuner and for first uses, on which a factorisation succeeds."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glasshost.arrays import Layout
from glasshost.verify.inputs import Inputs, Synthetic
from glasshost.verify.oracle import Values

# So many problems are drawn, and the rest repeat them. It is prime, so no block repeats another.
_DRAWN_PROBLEMS = 1009
# The host holds about so many elements of an operand whose batch axis is its outermost.
_HELD_ELEMENTS = 1 << 20
# With this many bytes a batch takes as long for each problem as any longer one.
_SATURATING_BYTES = 256 << 20


class SmallInputs(Inputs):
    def make(
        self, op: Any, problem: Any, name: str, random: np.random.Generator, is_even: bool
    ) -> Synthetic:
        batch, operands = problem.merged
        pool, repeated = problem.pools.get(name), 0
        held = pool.matrices.layout((pool.size,)) if pool else operands[name].layout(batch)
        if not held.size:
            return super().make(op, problem, name, random, is_even)
        if (axis := _outermost_batch_axis(held)) is not None:
            step = abs(held.strides[axis])
            length = min(held.shape[axis], max(_HELD_ELEMENTS // step, 2) | 1)
            held = replace(held, shape=(*held.shape[:axis], length, *held.shape[axis + 1 :]))
            repeated = length * step
        *own_batch, rows, columns = held.shape
        drawn = benign(random, (min(math.prod(own_batch), _DRAWN_PROBLEMS), rows, columns))
        stretch = Synthetic.holding(held, np.resize(drawn.astype(held.dtype), held.shape)).stretch
        return Synthetic(op.operand(name), np.pad(stretch, (0, max(repeated - len(stretch), 0))))

    def with_batch_cut(self, op: Any) -> Any:
        arrays = op.arrays()
        batch, ndims = op.batch_of(arrays), op.input_ndims(arrays)
        batched = {
            name: x
            for name, x in arrays.items()
            if batch and x.shape[:1] == batch[:1]
            if name not in ndims or len(x.shape) == len(batch) + ndims[name]
        }
        share = _SATURATING_BYTES / max(sum(x.nbytes for x in batched.values()), 1)
        # A batch axis of 1 would vanish, and the kernel would be another.
        if share >= 1 or not batched or (kept := int(batch[0] * share)) < 2:
            return op
        return op.replacing({x: replace(y, shape=(kept, *y.shape[1:])) for x, y in batched.items()})


def benign(random: np.random.Generator, shape: tuple[int, ...]) -> Values:
    """Matrices with dominant diagonals, which are not symmetric, so that a transposition shows.

    Every element lies between 0 and 1, and so in the domain of any function.
    """
    rows, columns = shape[-2:]
    if min(rows, columns) == 1:
        return random.uniform(0.1, 0.9, shape)
    rest = random.uniform(0.02, 0.45, shape) / (min(rows, columns) - 1)
    return np.where(np.eye(rows, columns, dtype=bool), random.uniform(0.6, 0.95, shape), rest)


def _outermost_batch_axis(x: Layout) -> int | None:
    """One whose stride passes over all that the other axes reach, so that memory can repeat."""
    reaches = [abs(stride) * (n - 1) for n, stride in zip(x.shape, x.strides, strict=True)]
    for axis, reach in enumerate(reaches[:-2]):
        if reach and abs(x.strides[axis]) > sum(reaches) - reach:
            return axis
    return None
