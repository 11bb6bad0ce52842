"""Gather and segmented GEMMs of small matrices, of which a block computes many."""

from collections.abc import Mapping
from dataclasses import replace

from glasshost.core.candidate import SPECIALISED
from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.arguments import int64s
from glasshost.kit.sizes import ceil_div
from glasshost.kit.stage import Stage
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.deep import Teams
from glasshost.ops.gemm.kernels.small_gemm import TINY_SIDE, Arranged
from glasshost.ops.gemm.kernels.tiling import depth_refusal
from glasshost.ops.gemm.problem import GEMM_FEATURES
from glasshost.ops.sparse.kernels.arguments import gather_arguments, pool_refusal, segment_arguments
from glasshost.ops.sparse.problem import GatherProblem, Pool, SegmentedProblem

# Larger products fill a block each, and may gain by being sorted.
_LARGEST_GATHERED = 32
# Matrices that are picked so few times each are unlikely to be in the first cache.
_FEW_USES = 4
# With fewer on each core, the time goes on waiting for one load after another.
_BUSY_THREADS = 256
# A stride that no packed batch has.
_FAR_APART = 1 << 40


class SmallGather(GemmCandidate[GatherProblem]):
    short_name = "gather_small"
    ops = frozenset({"gather_gemm"})
    # Products with more rows would run on other units.
    features = GEMM_FEATURES - {"batch_invariant"}

    def priority(self, problem: GatherProblem, target: Target) -> int | str:
        p, pools = problem.product, [x for x in (problem.a_pool, problem.b_pool) if x]
        if p.has_no_products or not p.batch or max(p.m, p.n, p.k) > _LARGEST_GATHERED:
            return f"takes a batch of products with sides from 1 to {_LARGEST_GATHERED}"
        if not all(x.count for x in pools):
            return "takes no empty pool"
        return pool_refusal(problem) or SPECIALISED

    def recipe(self, problem: GatherProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, (arrays, params) = problem.product, gather_arguments(problem)
        staged = replace(p, a=_as_staged(p.a, problem.a_pool), b=_as_staged(p.b, problem.b_pool))
        arranged = Arranged.of(self.dialect, staged, target, settings)
        pools = {"a": problem.a_pool, "b": problem.b_pool}

        def choose_cache(stage: Stage) -> Stage:
            pool = pools.get(stage.operand.name)
            return replace(stage, bypasses_cache=bool(pool and pool.count * _FEW_USES >= p.count))

        arranged = replace(arranged, block=arranged.block.map(choose_cache))
        step = arranged.launch(f"{__package__}:small_gather_gemm", p, arrays=arrays, params=params)
        return arranged.recipe(self.name, problem, "staged", step)


class SmallSegmented(GemmCandidate[SegmentedProblem]):
    short_name = "segmented_small"
    ops = frozenset({"segmented_gemm"})
    # The order of the sums follows the mean length of a segment.
    features = GEMM_FEATURES - {"batch_invariant"}

    def priority(self, problem: SegmentedProblem, target: Target) -> int | str:
        p = problem.product
        if not p.result.size or max(p.m, p.n) > TINY_SIDE or p.count >> 31:
            return f"takes fewer than 2^31 results, with sides from 1 to {TINY_SIDE}"
        return depth_refusal(p) or SPECIALISED

    def recipe(
        self, problem: SegmentedProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        p, (arrays, params) = problem.product, segment_arguments(problem)
        teams = Teams.for_depth(
            ceil_div(p.k, p.count), settings, target.cores * _BUSY_THREADS // p.count
        )
        name, params = f"{__package__}:small_segmented_gemm", {**params, **int64s(team=teams.size)}
        step = teams.launch(self.dialect, name, p, 1, arrays=arrays, params=params)
        return teams.recipe(self.name, problem, step)


def _as_staged(x: Matrices, pool: Pool | None) -> Matrices:
    """Each problem's matrix may lie anywhere, and has only the whole pool's alignment."""
    if not pool:
        return x
    alignment = next(y.line_alignment for y in pool.members if y.name == x.name)
    return replace(x, batch_strides=(_FAR_APART,) * len(x.batch_strides), alignment=alignment)
