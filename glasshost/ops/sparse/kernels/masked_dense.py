"""`<plugin>.masked_dense`: the whole product, and then zeros in the masked blocks of its result."""

import math
from collections.abc import Mapping
from dataclasses import replace

from glasshost.arrays.layout import Layout
from glasshost.core.candidate import GENERIC, SPECIALISED
from glasshost.core.recipe import Recipe
from glasshost.core.subproblem import Subproblem
from glasshost.core.target import Target
from glasshost.kit.arguments import strides_of
from glasshost.kit.sizes import ceil_div, run_of
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.gemm.op import Gemm
from glasshost.ops.gemm.problem import GEMM_FEATURES, GemmProblem
from glasshost.ops.sparse.kernels.arguments import mask_arguments
from glasshost.ops.sparse.problem import MaskedProblem

_SIDE, _THREADS = 32, 256
# By block size: with fewer results for each core, a 16-bit product that skips half of its blocks
# is the slower. Fitted on an H200.
_FEW_RESULTS = {32: math.inf, 64: 6 << 14, 128: 3 << 12}


class MaskedDense(GemmCandidate[MaskedProblem]):
    short_name = "masked_dense"
    ops = frozenset({"masked_gemm"})
    features = GEMM_FEATURES - {"batch_invariant"}

    def priority(self, problem: MaskedProblem, target: Target) -> int | str:
        p = problem.product
        if [x.name for x in problem.steering] != ["mask_out"]:
            return "takes mask_out and no other mask"
        if p.has_no_products or _squares(p) >> 31:
            return "takes a product that is not empty, of fewer than 2^31 blocks"
        is_small = p.result.size < _FEW_RESULTS[problem.block_size] * target.cores
        return SPECIALISED - 1 if p.a.itemsize == 2 and is_small else GENERIC + 1

    def recipe(self, problem: MaskedProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, mask = problem.product, problem.steering[0]
        batch = problem.result.shape[:-2]
        a, b = (_broadcast(problem.layouts[name], batch) for name in "ab")
        product = Subproblem(Gemm(a, b, out=problem.result), {"a": "a", "b": "b", "out": "out"})
        by_rows = p.with_row_major_out()
        arrays, params = mask_arguments(
            {"mask_out": mask if by_rows is p else mask.T}, len(p.batch)
        )
        clear = launch(
            self.dialect,
            f"{__package__}:clear_masked",
            by_rows,
            {"kSide": _SIDE, "kBlock": problem.block_size, "kRun": run_of(by_rows.out)},
            blocks=ceil_div(_squares(p) * _SIDE, _THREADS),
            threads=_THREADS,
            arrays=arrays,
            params=params,
        )
        steps = product, replace(clear, starts_early=True)
        return Recipe(self.name, problem, steps, details={"algorithm": "dense"})


def _broadcast(x: Layout, batch: tuple[int, ...]) -> Layout:
    """With the whole batch, which the mask alone may have."""
    return replace(x, shape=(*batch, *x.shape[-2:]), strides=strides_of(x, len(batch) + 2))


def _squares(p: GemmProblem) -> int:
    return p.count * ceil_div(p.m, _SIDE) * ceil_div(p.n, _SIDE)
