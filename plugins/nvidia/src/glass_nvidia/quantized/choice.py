"""Which tile is the fastest for quantised weights, and how to split K.

The times are microseconds, fitted to drawn layers on an H200.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, lru_cache
from operator import itemgetter
from typing import NamedTuple

from glass_nvidia.quantized.tiles import STEP_BYTES, TILES, Operands, Tile, rings
from glasshost.kit.sizes import ceil_div, round_up
from glasshost.plugin import Target

_LEAST_PRODUCER_REGISTERS = 32
_BYTES_PER_MICROSECOND = 4.3e6
# A cluster must lie in one part of the chip, so those of more than two blocks leave some SMs idle.
_CLUSTERS, _IDLE_CORES = (2, 3, 4, 6), 12
# Eight for each doubling, from 128 on.
_ROW_COUNTS = (
    1,
    2,
    4,
    8,
    *range(16, 128, 16),
    *(x << y for y in range(4, 27) for x in range(8, 16)),
)


class Work(NamedTuple):
    """For groups, `m` counts the rows of all."""

    m: int
    n: int
    steps: int
    groups: int | None


class Costs(NamedTuple):
    """Of one tile."""

    step: float
    epilogue: float
    # To pass sums through scratch, and for each block that they come from.
    partial: float
    peer: float
    cluster: float

    @property
    def split_steps(self) -> int:
        """The K steps that stream-K must save to pay."""
        return round((self.partial + self.peer) / self.step) + 1

    def least_share(self, steps: int) -> int:
        """With fewer steps for each block, adding up the blocks' sums would take longer."""
        share = 1
        while share * (share + 1) * self.step < steps * self.peer:
            share += 1
        return share


class Schedule(NamedTuple):
    tile: Tile
    # The blocks that share each tile's K, or 1 for persistent blocks.
    cluster: int = 1


@cache
def usable_tiles(operands: Operands, shared_memory: int, has_groups: bool) -> tuple[Tile, ...]:
    """Groups do without the smallest, or each few more tokens would compile another kernel."""
    return tuple(
        x
        for x in TILES
        if rings(x, operands, shared_memory)
        and x.producer_registers(operands) >= _LEAST_PRODUCER_REGISTERS
        and not (has_groups and (x.rows < 16 or x.columns < 128))
    )


@cache
def costs(tile: Tile, operands: Operands) -> Costs:
    """Decoding overlaps only a part of a wgmma's time, and more warps hide more latency."""
    if operands.has_fp8_rows:
        wgmma = (7.1 + 0.157 * tile.rows) * (1 + 0.81 / tile.warpgroups)
    else:
        decoding = 7.1 + 0.186 * tile.rows + 0.55 * operands.instructions
        wgmma = max(0.259 * tile.rows, decoding) * (1 + 0.68 / tile.warpgroups)
    step = wgmma * (operands.step_depth / 16) * (tile.columns / 64) / 1000
    area = tile.rows * tile.columns / 128**2
    return Costs(step, 1.0 * area, 1.65 + 2.8 * area, 0.05 + 0.57 * area, 0.6 + 1.0 * area)


def tile_count(work: Work, tile: Tile) -> int:
    """For groups, an estimate: the rows' experts are taken to be drawn at random."""
    down = ceil_div(work.m, tile.rows)
    if work.groups:
        mean = work.m / work.groups
        sizes = (max(mean + deviations * mean**0.5, 0) for deviations in (-1, 0, 1))
        down = min(work.m, work.groups * sum(math.ceil(size / tile.rows) for size in sizes) // 3)
    return down * ceil_div(work.n, tile.columns)


def fastest(work: Work, operands: Operands, target: Target, tiles: tuple[Tile, ...]) -> Schedule:
    """The rows are rounded up first, so that a new count of them seldom needs a new choice."""
    rows = _ROW_COUNTS[bisect_left(_ROW_COUNTS, work.m)]
    return _fastest(work._replace(m=rows), operands, target.cores, tiles)


@lru_cache(maxsize=4096)
def _fastest(work: Work, operands: Operands, cores: int, tiles: tuple[Tile, ...]) -> Schedule:
    timed = (x for tile in tiles for x in _timed(work, operands, cores, tile))
    return min(timed, key=itemgetter(1))[0]


def _timed(
    work: Work, operands: Operands, cores: int, tile: Tile
) -> Iterator[tuple[Schedule, float]]:
    own, tiles = costs(tile, operands), tile_count(work, tile)
    matrices = min(work.m, work.groups or 1)
    memory = matrices * work.n * work.steps * STEP_BYTES / _BYTES_PER_MICROSECOND

    def time(steps: int, others: float) -> float:
        """Whichever of computing and reading is the longer hides most of the other."""
        return math.pow((steps * own.step) ** 4 + memory**4, 0.25) + others

    def rounded(steps: int) -> int:
        return round_up(steps, tile.k_slices)

    waves, rest = tiles // cores, tiles % cores
    share, extra = work.steps * (rest > 0), own.epilogue * (waves + (rest > 0))
    if rest:
        split = max(ceil_div(rest * work.steps, cores), own.least_share(work.steps))
        if split + own.split_steps <= work.steps:
            share = split
            extra += own.partial + own.peer * (ceil_div(work.steps, split) - 1)
    yield Schedule(tile), time(waves * work.steps + rounded(share), extra)
    for blocks in _CLUSTERS if not work.groups else ():
        if blocks <= work.steps and tiles * blocks <= cores - _IDLE_CORES * (blocks > 2):
            steps = rounded(ceil_div(work.steps, blocks))
            yield Schedule(tile, blocks), time(steps, own.epilogue + own.cluster)
