"""Encoded GEMMs on a library that cannot read them: the operands are rewritten in scratch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from glasshost.core.frame import Declined
from glasshost.core.recipe import Recipe, Step
from glasshost.core.target import Target
from glasshost.kit.sizes import ceil_div
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.encoded import encoded_operands
from glasshost.ops.gemm.kernels.library_gemm import scratch_matrices
from glasshost.ops.gemm.kernels.tiling import Tiling
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.quantize.kernels.candidates import dequantize
from glasshost.ops.quantize.problem import DequantizeProblem

# The blocks of redo_gemm.h that share a column of tiles. Each reads all its scales.
_SHARES = 2


class Prepared(NamedTuple):
    """A plain GEMM, and the steps that make its operands."""

    algorithm: str
    plain: GemmProblem
    steps: tuple[Step, ...]
    scratch: Mapping[str, int]
    copies: tuple[str, ...]
    # The steps that follow it.
    last: tuple[Step, ...] = ()

    def then(self, product: Recipe, problem: GemmProblem, last_try: Recipe | None = None) -> Recipe:
        """The recipe for the encoded `problem`, given the one for `plain`."""

        def fallback() -> Recipe:
            if (next_try := product.next_try()) is not None:
                return self.then(next_try, problem, last_try)
            if last_try is None:
                raise Declined("has no other recipe")
            return last_try

        return replace(
            product,
            problem=problem,
            steps=(*self.steps, *product.steps, *self.last),
            scratch={**self.scratch, **product.scratch},
            details={"algorithm": self.algorithm, **product.details},
            copies=(*self.copies, *product.copies),
            fallback=fallback if product.fallback else last_try,
        )


def expanded(
    dialect: Dialect, p: GemmProblem, target: Target, places: str = "ab", is_awaited: bool = False
) -> Prepared:
    """Each encoded operand at those places in the GEMM's type, and in its codes' order."""
    steps, scratch, copies, operands = [], {}, [], {"a": p.a, "b": p.b}
    for place, x in encoded_operands(p).items():
        if place not in places:
            continue
        name = f"{x.codes.name}_expanded"
        like = replace(x.virtual(p.dtype, *x.sides), name=name)
        values, scratch[name] = scratch_matrices(like, p.batch)
        layout = values.layout(p.batch)
        part = DequantizeProblem("dequantize", layout, p.numerics, layout.shape[:-2], values, x)
        steps.append(dequantize(dialect, part, target, is_awaited=is_awaited))
        copies.append(f"{x.codes.name}: expanded into {scratch[name]} bytes of {p.dtype} scratch")
        operands[place] = values if place == "a" else values.T
    b_encoded = None if "b" in places else p.b_encoded
    plain = replace(p, a=operands["a"], b=operands["b"], a_encoded=None, b_encoded=b_encoded)
    return Prepared("expand", plain, tuple(steps), scratch, tuple(copies))


def redo_lost_weights(dialect: Dialect, problem: GemmProblem, target: Target) -> Step:
    """Mends a product on weights that were expanded to float16. `out` must not be `c`."""
    p = problem.transposed() if problem.a_encoded else problem
    tiling = Tiling.choose(dialect, p, target, {})
    blocks = p.count * _SHARES * ceil_div(p.n, tiling.tile.n)
    return tiling.launch(f"{__package__}:redo_gemm", {"kShares": _SHARES}, blocks)
