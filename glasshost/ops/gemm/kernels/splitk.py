"""`<plugin>.splitk`: a deep GEMM with a small result, summed in ranges of k."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.core.candidate import GENERIC
from glasshost.core.kernel import Launch
from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.arguments import int64s
from glasshost.kit.candidate import count_setting, counts_around
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, run_of
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.gemm.kernels.tiles import Tile
from glasshost.ops.gemm.kernels.tiling import Tiling, depth_refusal
from glasshost.ops.gemm.problem import GEMM_FEATURES, GemmProblem

_SHALLOWEST, _DEEP = 256, 8192
# Up to this many results it is level with a vendor's library, or ahead. Beyond, it still beats
# `tiled` while tiles of this side would leave most of a device idle.
_FEW_RESULTS, _SIDE = 8192, 64
# Writing a partial sum and reading it back takes as long as this much more k.
_PARTIAL_DEPTH = 700
_RESIDENT_BLOCKS = 2
# A split has at least this many K tiles, or filling its pipeline would take most of its time.
_LEAST_TILES = 4
_SUM_THREADS, _TEAM = 256, 16


class SplitK(GemmCandidate[GemmProblem]):
    """`beats_library` overrules its own ranking, where that gives a verdict."""

    short_name = "splitk"
    ops = frozenset({"gemm"})
    # Where the splits end depends on the sizes, so it cannot be batch invariant.
    features = GEMM_FEATURES - {"batch_invariant"}

    def __init__(
        self,
        dialect: Dialect,
        beats_library: Callable[[GemmProblem, Target], bool | None] | None = None,
    ) -> None:
        super().__init__(dialect)
        self._beats_library = beats_library

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        p = problem
        if p.has_no_products or p.k < _SHALLOWEST:
            return f"splits a k of at least {_SHALLOWEST}"
        if self._beats_library and (beats := self._beats_library(p, target)) is not None:
            return depth_refusal(p) or (GENERIC - 2 if beats else GENERIC + 3)
        tiles = p.count * ceil_div(p.m, _SIDE) * ceil_div(p.n, _SIDE)
        if p.k < _DEEP or 2 * tiles > target.cores:
            return depth_refusal(p) or GENERIC + 3
        return depth_refusal(p) or (GENERIC - 2 if p.result.size <= _FEW_RESULTS else GENERIC)

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p = problem.with_row_major_out()
        bare = partial_sums(p)

        def time(tile: Tile) -> float:
            """Splitting fills the device, whatever the tile."""
            partials = _RESIDENT_BLOCKS * tile.m * tile.n * _PARTIAL_DEPTH
            return tile.blocks(p) * tile.work(p.k) / target.cores + partials

        tiling = Tiling.choose(self.dialect, bare, target, settings, time)
        tile = tiling.tile
        depth = ceil_div(p.k, tile.k)
        best = min(_RESIDENT_BLOCKS * target.cores // tile.blocks(p), depth // _LEAST_TILES)
        tiles_per_split = ceil_div(depth, count_setting(settings, "splits") or max(best, 2))
        splits = ceil_div(depth, tiles_per_split)

        partials = tiling.launch(
            f"{__package__}:splitk_gemm",
            {"has_batch": True},
            tile.blocks(p) * splits,
            params=int64s(splits=splits, split_k=tiles_per_split * tile.k),
            untyped="sums",
        )
        return Recipe(
            self.name,
            problem,
            (partials, sum_of_splits(self.dialect, p, bare.out, splits)),
            {"sums": p.count * splits * p.m * p.n * ITEMSIZE[p.sum_dtype]},
            details=tiling.details("splitk"),
            knobs={**tiling.knobs, "splits": splits},
            alternatives={**tiling.alternatives, "splits": counts_around(splits)},
        )


def partial_sums(p: GemmProblem) -> GemmProblem:
    """With no epilogue, and the scratch "sums" as its result."""
    sums = Matrices("sums", p.sum_dtype, p.m, p.n, p.n, 1, (0,) * len(p.batch))
    return replace(p, c=None, bias=None, out=sums, alpha="one", activation=None)


def sum_of_splits(dialect: Dialect, p: GemmProblem, sums: Matrices, splits: int) -> Launch:
    team, results = _TEAM if splits > _TEAM else 1, p.count * p.m * p.n
    has_runs = team == 1 and results > _FEW_RESULTS and not p.out.column_major
    run = min(run_of(p.out), VECTOR_BYTES // sums.itemsize) if has_runs else 1
    step = launch(
        dialect,
        f"{__package__}:splitk_sum",
        replace(p, a=sums, b=sums),
        {"kTeam": team, "kRun": run, "kHasManyResults": results >= 1 << 31, "kResident": 4},
        blocks=ceil_div(results // run * team, _SUM_THREADS),
        threads=_SUM_THREADS,
        shared_memory=_SUM_THREADS * sums.itemsize,
        params=int64s(splits=splits),
        untyped="sums",
    )
    return replace(step, starts_early=True)
