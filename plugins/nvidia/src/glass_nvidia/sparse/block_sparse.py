"""`nvidia.block_sparse`: launches of wgmma_block_sparse.h."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from glass_nvidia.architectures import CUDA
from glass_nvidia.gemm.wgmma import (
    BLOCK,
    MAX_WORK_TILES,
    STEP_K,
    batch_axis,
    factors_refusal,
    staging_bytes,
    tensor_map,
)
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import MAPPED, WARPGROUP_ROWS, HopperCandidate
from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES, TensorMap, first_refusal
from glasshost.kit.arguments import int64s
from glasshost.kit.candidate import choose_tile, count_setting, counts_around
from glasshost.kit.sizes import ceil_div, run_of
from glasshost.kit.source import Config
from glasshost.ops.gemm.kernels.launch import launch as product_launch
from glasshost.ops.gemm.kernels.splitk import partial_sums, sum_of_splits
from glasshost.ops.sparse.kernels.arguments import mask_arguments
from glasshost.ops.sparse.problem import Masks
from glasshost.plugin import (
    GEMM_FEATURES,
    GENERIC,
    SPECIALISED,
    GemmProblem,
    MaskedProblem,
    Recipe,
    Target,
)

_MOST_STAGES, _SPLITS = 8, (1, 2, 3, 4, 6, 8)

# The times are microseconds on an H200, with half of b masked. Only the device sees the masks.
# With blocks of 32 a step takes this much longer, since it tests four times as many.
_SMALL_BLOCK_FACTOR = 1.55
# To store one result; to launch the sum of splits; and for it to add one term.
_STORE_TIME, _SUM_LAUNCH_TIME, _TERM_TIME = 1e-4, 2.0, 1.8e-6


class SparseTile(NamedTuple):
    rows: int
    columns: int
    step_time: float

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    def count(self, p: GemmProblem) -> int:
        return p.count * ceil_div(p.m, self.rows) * ceil_div(p.n, self.columns)

    def time(self, p: GemmProblem, block_size: int, splits: int, target: Target) -> float:
        step = self.step_time * (_SMALL_BLOCK_FACTOR if block_size < STEP_K else 1)
        each = ceil_div(p.k, STEP_K * splits) * step + self.rows * self.columns * _STORE_TIME
        summing = _SUM_LAUNCH_TIME + splits * p.result.size * _TERM_TIME if splits > 1 else 0
        return ceil_div(self.count(p) * splits, target.cores) * each + summing


_TILES = (
    SparseTile(128, 256, 0.355),
    SparseTile(128, 128, 0.22),
    SparseTile(128, 64, 0.16),
    SparseTile(64, 128, 0.16),
    SparseTile(64, 64, 0.11),
)


class WgmmaBlockSparse(HopperCandidate[MaskedProblem]):
    short_name = "block_sparse"
    ops = frozenset({"masked_gemm"})
    features = GEMM_FEATURES - {"float32", "float64", "batch_invariant"}
    variants = (*(f"tile={x},splits=1" for x in _TILES), "splits=3")

    def priority(self, problem: MaskedProblem, target: Target) -> int | str:
        p, masks = _oriented(problem)
        if problem.block_size < WARPGROUP_ROWS and masks["mask_a"]:
            return f"takes mask_a and mask_b together only in blocks of {WARPGROUP_ROWS} or more"
        if refusal := factors_refusal(p) or first_refusal(_maps(p, problem.block_size)):
            return refusal
        if _TILES[-1].count(p) * ceil_div(p.k, STEP_K) > MAX_WORK_TILES:
            return "has too many tiles and steps to count in 32 bits"
        return SPECIALISED + 1 if min(p.m, p.n, p.k) >= BLOCK // 2 else GENERIC + 3

    def recipe(self, problem: MaskedProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, masks = _oriented(problem)
        tile, split_k = _tile_and_depth(p, problem.block_size, target, settings)
        splits = ceil_div(p.k, split_k)
        own = partial_sums(p) if splits > 1 else p

        step_bytes = (tile.rows + tile.columns) * STEP_K * ELEMENT_BYTES
        fixed_bytes = staging_bytes(tile.rows, own.out.itemsize) + dialect.CONTROL_BYTES
        stages = min((target.shared_memory - fixed_bytes) // step_bytes, _MOST_STAGES)
        config: Config = {
            "BM": tile.rows,
            "BN": tile.columns,
            "kBlock": problem.block_size,
            "kStages": stages,
            "kSharedBytes": stages * step_bytes + fixed_bytes,
            "kOutRun": run_of(own.out),
            "kAcrossA": p.a.column_major,
            "kAcrossB": not p.b.column_major,
            "kHasRowMajorOut": not own.out.column_major and own.out.has_dense_lines,
            "kIsSplit": splits > 1,
            **{f"has_{name}": bool(mask) for name, mask in masks.items()},
        }
        arrays, params = mask_arguments(masks, len(p.batch))
        launch = product_launch(
            MAPPED,
            "wgmma_block_sparse",
            own,
            config,
            blocks=min(tile.count(p) * splits, target.cores),
            threads=dialect.threads_for(tile.rows),
            shared_memory=stages * step_bytes + fixed_bytes,
            arrays=arrays,
            params={**params, **int64s(splits=splits, split_k=split_k)},
        )
        summing = (sum_of_splits(CUDA, p, own.out, splits),) if splits > 1 else ()
        return Recipe(
            self.name,
            problem,
            (dialect.with_maps(launch, _maps(p, problem.block_size)), *summing),
            {own.out.name: splits * p.result.size * own.out.itemsize} if summing else {},
            details={"algorithm": "wgmma"},
            knobs={"tile": str(tile), "splits": splits, "stages": stages},
            alternatives={"tile": _TILES, "splits": counts_around(splits)},
        )


def _tile_and_depth(
    p: GemmProblem, block_size: int, target: Target, settings: Mapping[str, str]
) -> tuple[SparseTile, int]:
    """The fastest tile that the settings allow, and how much of k each split takes."""
    tiles = [choose_tile(_TILES, settings["tile"])] if "tile" in settings else _TILES
    counts = [wanted] if (wanted := count_setting(settings, "splits")) else _SPLITS
    tile, splits = min(product(tiles, counts), key=lambda x: x[0].time(p, block_size, x[1], target))
    return tile, STEP_K * ceil_div(p.k, STEP_K * splits)


def _oriented(problem: MaskedProblem) -> tuple[GemmProblem, Masks]:
    """A wgmma can skip narrow blocks of b, but has 64 rows of a. So the two may change places."""
    if problem.block_size >= WARPGROUP_ROWS or not problem.masks["mask_a"]:
        return problem.product, problem.masks
    out, a, b = (x and x.T for x in problem.masks.values())
    return problem.product.transposed(), {"mask_out": out, "mask_a": b, "mask_b": a}


def _maps(p: GemmProblem, block_size: int) -> list[TensorMap]:
    a, b = (tensor_map(x, batch_axis(x, p)) for x in (p.a, p.b))
    return [a, replace(b, box_rows=min(block_size, STEP_K))]
