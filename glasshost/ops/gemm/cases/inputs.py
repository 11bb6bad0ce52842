"""Synthetic operands of products."""

from dataclasses import replace
from typing import Any

import numpy as np

from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.gemm.op import Gemv
from glasshost.ops.quantize.cases.inputs import fill_part, telling_numbers
from glasshost.ops.quantize.encoded import PARTS, Encoded
from glasshost.verify.inputs import Inputs, Synthetic

# Enough to fill a device, but not its memory's queues.
MIDDLING_BATCH = 256
# With this many bytes a batch takes as long for each product as any longer one.
_SATURATING_BYTES = 256 << 20


class ProductInputs(Inputs):
    def make(
        self, op: Any, problem: Any, name: str, random: np.random.Generator, is_even: bool
    ) -> Synthetic:
        made, p = super().make(op, problem, name, random, is_even), self.product(problem)
        # The sums come to lie where the activations bend, and do not drown the bias.
        shift = min(max(p.k.bit_length() - 3, 0) // 4, 4)
        factor, _, part = name.partition("_")
        if encoded := self._encoded(op, problem).get(factor):
            if part in ("", *PARTS):
                fill_part(made.stretch, part or "elements", encoded, random, shift)
        elif name in op.operands[:2]:
            values = made.stretch
            # TF32 has float16's digits, so it then loses nothing, and the usual bound holds.
            digits = np.float16 if p.numerics.precision == "fast" else values.dtype
            values[...] = values.astype(digits).astype(values.dtype) * 2.0**-shift
        return made

    def product(self, problem: Any) -> Any:
        return problem

    def with_telling_scalars(self, op: Any, problem: Any) -> Any:
        for name, x in self._encoded(op, problem).items():
            op = op.replacing(telling_numbers(x, f"{name}_"))
        return op.replacing({"activation": Clamp(-3.5, 5.5)} if "clamp" in problem.features else {})

    def _encoded(self, op: Any, problem: Any) -> dict[str, Encoded]:
        """By the op's names for its factors."""
        p = self.product(problem)
        return {
            name: x for name, x in zip(op.operands, (p.a_encoded, p.b_encoded), strict=False) if x
        }


class DenseInputs(ProductInputs):
    def with_telling_scalars(self, op: Any, problem: Any) -> Any:
        alpha = {"one": 1.0, "zero": 0.0, "other": 0.75}[problem.alpha]
        beta = 0.5 if problem.c else 0.0 if op.c is not None else 1.0
        return super().with_telling_scalars(op, problem).replacing({"alpha": alpha, "beta": beta})

    def with_batch_cut(self, op: Any) -> Any:
        is_gemv, rank = isinstance(op, Gemv), len(op.out.shape)
        if rank <= (1 if is_gemv else 2):
            return op
        length = op.out.shape[0]
        batched = {
            name: x
            for name, x in op.arrays().items()
            if len(x.shape) == rank + (is_gemv and name[0] == "a") and x.shape[0] == length
        }
        for name, x in op.arrays().items():  # A factor need not have its matrices' axes.
            if name.endswith("_factor") and name[0] in batched and x.size > 1:
                batched[name] = x
        kept = length * _SATURATING_BYTES // max(sum(x.nbytes for x in batched.values()), 1)
        if not MIDDLING_BATCH <= kept < length:
            return op
        return op.replacing({x: replace(y, shape=(kept, *y.shape[1:])) for x, y in batched.items()})
