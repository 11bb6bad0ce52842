"""The dense, grouped, masked and segmented GEMMs: launches of wgmma_gemm_mainloop.h."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from glass_nvidia.gemm.cublaslt import FEW_ROWS, SPLITS_K_PAST, cublaslt_copies, two_pass_time
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import MAPPED, HopperCandidate
from glass_nvidia.hopper.tensor_maps import (
    ELEMENT_BYTES,
    SWIZZLE_WIDTH,
    Axis,
    TensorMap,
    first_refusal,
)
from glasshost.kit.candidate import choose_tile
from glasshost.kit.sizes import ceil_div, has_vector_lines, run_of
from glasshost.kit.source import Config
from glasshost.kit.structs import Fields
from glasshost.ops.gemm.kernels.launch import launch as product_launch
from glasshost.ops.gemm.kernels.library_gemm import library_form
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE
from glasshost.plugin import (
    GEMM_FEATURES,
    GENERIC,
    SPECIALISED,
    GemmProblem,
    Matrices,
    Problem,
    Recipe,
    Target,
)

P = TypeVar("P", bound=Problem)

BLOCK, STEP_K = 128, 64
MAX_WORK_TILES = 2**30


def staging_bytes(rows: int = BLOCK, itemsize: int = 4) -> int:
    """The epilogue's shared memory: eight padded rows for each warp, which computes sixteen."""
    return rows // 2 * (BLOCK + 8) * itemsize


class WgmmaTile(NamedTuple):
    columns: int
    stages: int
    # Relative time per tile. The narrow one does half the work, but loads two thirds as much.
    time: float

    def __str__(self) -> str:
        return f"{BLOCK}x{self.columns}"

    @property
    def shared_memory(self) -> int:
        steps = self.stages * 2 * (BLOCK + self.columns) * STEP_K
        return steps + staging_bytes() + dialect.CONTROL_BYTES


WIDE, NARROW = WgmmaTile(256, 4, 1.0), WgmmaTile(128, 6, 0.55)
# With the widths between those, a few rows of tiles can still fill the device evenly.
THIN = WgmmaTile(64, 8, 0.40)
_DENSE_TILES = WIDE, WgmmaTile(192, 4, 0.84), NARROW, THIN
# Up to this depth, one wave of thin tiles takes less than the library and a second kernel.
_ONE_WAVE_DEPTH = 1536
# Microseconds on an H200: for a K step of the wide tile, and for each column of a tile's epilogue.
_STEP_TIME, _COLUMN_TIME = 0.71, 0.018


@dataclass(frozen=True)
class Work:
    """A problem, as the kernel sees it."""

    product: GemmProblem
    # The M tiles of 128 rows that it has at most.
    m_tiles: int
    # `b`'s matrices, if they are not the batch's.
    experts: Axis | None = None
    config: Config = field(default_factory=dict)
    arrays: Fields | None = None
    params: Fields | None = None
    tiles: tuple[WgmmaTile, ...] = (WIDE, NARROW)
    # An estimate of the fraction of those tiles that are not masked.
    likely: float = 1.0

    def work_tiles(self, tile: WgmmaTile) -> int:
        return self.m_tiles * ceil_div(self.product.n, tile.columns)

    def fastest_first(self, target: Target) -> list[WgmmaTile]:
        def time(tile: WgmmaTile) -> float:
            return math.ceil(self.likely * self.work_tiles(tile) / target.cores) * tile.time

        return sorted(self.tiles, key=time)

    def maps(self) -> list[TensorMap]:
        p = self.product
        return [
            tensor_map(p.a, batch_axis(p.a, p)),
            tensor_map(p.b, self.experts or batch_axis(p.b, p)),
        ]


class WgmmaCandidate(HopperCandidate[P]):
    kernel: str
    features = GEMM_FEATURES - {"float32", "float64", "batch_invariant"}
    variants = tuple(f"tile={x}" for x in (WIDE, NARROW))

    @abstractmethod
    def work(self, problem: P) -> Work: ...

    def own_refusal(self, problem: P) -> str | None:
        return None

    def pays(self, problem: P, work: Work, target: Target) -> bool:
        """The kit's smaller tiles suit smaller matrices, and fill the device with fewer."""
        p = work.product
        sides = (p.n, p.k) if work.experts else (p.m, p.n, p.k)
        return min(sides) >= BLOCK // 2 and 4 * work.work_tiles(NARROW) >= target.cores

    def priority(self, problem: P, target: Target) -> int | str:
        work = self.work(problem)
        if refusal := self.own_refusal(problem) or _refusal(work):
            return refusal
        return SPECIALISED if self.pays(problem, work, target) else GENERIC + 3

    def recipe(self, problem: P, target: Target, settings: Mapping[str, str]) -> Recipe:
        work = self.work(problem)
        p, maps = work.product, work.maps()
        tile = choose_tile(work.fastest_first(target), settings.get("tile"))
        config: Config = {
            "BN": tile.columns,
            "kStages": tile.stages,
            "kSharedBytes": tile.shared_memory,
            "kOutRun": run_of(p.out),
            "kAcrossA": p.a.column_major,
            "kAcrossB": not p.b.column_major,
        }
        launch = product_launch(
            MAPPED,
            self.kernel,
            p,
            {**config, **work.config},
            blocks=min(work.work_tiles(tile), target.cores),
            threads=dialect.threads_for(BLOCK),
            shared_memory=tile.shared_memory,
            arrays=work.arrays,
            params=work.params,
        )
        return Recipe(
            self.name,
            problem,
            (dialect.with_maps(launch, maps),),
            details={"algorithm": "wgmma"},
            knobs={"tile": str(tile), "stages": tile.stages},
            alternatives={"tile": work.tiles},
        )


class WgmmaGemm(WgmmaCandidate[GemmProblem]):
    short_name, kernel = "wgmma", "wgmma_gemm"
    ops = frozenset({"gemm"})
    # It sums in `nvidia.tiled`'s order, and wgmma rounds as mma.sync does.
    features = WgmmaCandidate.features | {"batch_invariant"}
    variants = tuple(f"tile={x}" for x in _DENSE_TILES)

    def own_refusal(self, problem: GemmProblem) -> str | None:
        if problem.numerics.batch_invariant and max(problem.n, problem.k) <= MAX_SIDE:
            return "would not give the bits of the small kernel, which takes fewer such rows"
        return None

    def work(self, problem: GemmProblem) -> Work:
        p = library_form(problem)
        return Work(p, p.count * ceil_div(p.m, BLOCK), tiles=_DENSE_TILES)

    def pays(self, problem: GemmProblem, work: Work, target: Target) -> bool:
        """cuBLASLt is the faster, where it may run and needs no second pass over the result."""
        p = work.product
        is_large = min(p.m, p.n) >= BLOCK and super().pays(problem, work, target)
        if problem.numerics.batch_invariant:
            return is_large
        fills_device = p.k <= SPLITS_K_PAST or 4 * work.work_tiles(NARROW) >= 3 * target.cores
        is_layer = not p.batch and p.m > FEW_ROWS and min(p.n, p.k) > 2 * BLOCK
        is_short = p.k <= _ONE_WAVE_DEPTH and work.work_tiles(THIN) <= target.cores
        if not ((is_large and fills_device) or (is_layer and is_short)):
            return False
        is_aligned = all(map(has_vector_lines, (p.a, p.b, p.out)))
        keeps_up = is_short or not is_aligned or _time(work, target) < two_pass_time(p)
        return keeps_up and cublaslt_copies(problem, target)


def _time(work: Work, target: Target) -> float:
    """The microseconds of a dense product."""
    tile = work.fastest_first(target)[0]
    each = ceil_div(work.product.k, STEP_K) * tile.time * _STEP_TIME + tile.columns * _COLUMN_TIME
    return ceil_div(work.work_tiles(tile), target.cores) * each


def factors_refusal(p: GemmProblem) -> str | None:
    """Why no kernel on wgmma can multiply them, if none can."""
    if p.has_no_products:
        return "there is nothing to multiply"
    if p.epilogue_dtype != "float32":
        return "takes no float64 result"
    if any(x.flat_stride(p.batch) is None for x in (p.a, p.b)):
        return "takes a batch that one stride walks through"
    return None


def _refusal(work: Work) -> str | None:
    p = work.product
    if refusal := factors_refusal(p):
        return refusal
    if p.out.column_major or not p.out.has_dense_lines:
        return "takes a result whose rows are dense"
    if p.bias and p.bias.row_stride:
        return "takes a bias that is the same for every row"
    if (
        max(*map(work.work_tiles, work.tiles), p.m, work.experts.size if work.experts else 0)
        > MAX_WORK_TILES
    ):
        return "has too many rows, tiles or groups to count in 32 bits"
    return first_refusal(work.maps())


def batch_axis(x: Matrices, p: GemmProblem) -> Axis:
    """The axis of the batch."""
    return Axis(1 if x.is_shared else p.count, (x.flat_stride(p.batch) or 0) * ELEMENT_BYTES)


def tensor_map(x: Matrices, matrices: Axis) -> TensorMap:
    elements = Axis(x.length, x.element_stride * ELEMENT_BYTES)
    lines = Axis(x.lines, x.line_stride * ELEMENT_BYTES)
    return TensorMap(x.name, x.alignment, (elements, lines, matrices), SWIZZLE_WIDTH)
