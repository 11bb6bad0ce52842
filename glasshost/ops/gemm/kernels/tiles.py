"""Choosing a tiled kernel's tile, by shape and device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from glasshost.core.target import Target
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, round_up, run_of
from glasshost.kit.source import Atom, Dialect, MxOperands, TileShape
from glasshost.ops.gemm.kernels.encoded import encoded_operands, has_gains
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.quantize.formats import BLOCK
from glasshost.ops.quantize.kernels.codes import has_blocks_of, has_vector_codes

# What a thread can have in flight: asynchronous copies, or bytes of registers for the others.
# A narrow copy counts as 8, since its address and its bounds check need registers too.
_MAX_COPIES, _MAX_STAGED_BYTES = 32, 128

# The speeds are an H100's. Each table ends with tiles for few rows, which are deep instead.
_ON_MATRIX_UNITS = (
    TileShape(128, 128, 128, 64, 64, 1.00),
    TileShape(128, 128, 64, 64, 64, 0.96),
    TileShape(128, 64, 128, 64, 32, 0.85),
    TileShape(64, 64, 128, 32, 32, 0.70),
    TileShape(64, 64, 64, 32, 32, 0.60),
    TileShape(32, 32, 128, 16, 16, 0.35),
    TileShape(32, 32, 64, 16, 16, 0.30),
    TileShape(16, 64, 256, 16, 16, 0.22),
    TileShape(16, 32, 512, 16, 16, 0.21),
)
_ON_FLOAT64_UNITS = (
    TileShape(64, 64, 128, 32, 32, 1.00),
    TileShape(32, 32, 128, 16, 16, 0.80),
    TileShape(16, 32, 512, 16, 8, 0.50),
)
_ON_PLAIN_UNITS = (
    TileShape(128, 64, 64, 8, 4, 1.00),
    TileShape(64, 64, 64, 4, 4, 0.83),
    TileShape(32, 32, 64, 2, 2, 0.45),
    TileShape(16, 32, 128, 2, 2, 0.40),
)


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    part_m: int
    part_n: int
    threads: int
    stages: int
    shared_memory: int
    speed: float
    atom: Atom | None
    # The MX operands that the atom reads as they are stored.
    raw: str = ""
    k_slices: int = 1
    # Whether the atom multiplies both operands' codes on FP8 units.
    is_fp8: bool = False

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + "raw" * bool(self.raw) + "fp8" * self.is_fp8

    @property
    def is_crowded(self) -> bool:
        """Its sums take half of the registers that a thread can have."""
        return self.m * self.n >= 128 * self.threads

    def blocks(self, p: GemmProblem) -> int:
        return p.count * ceil_div(p.m, self.m) * ceil_div(p.n, self.n)

    def work(self, depth: int) -> float:
        """One block's time, in no particular unit."""
        return self.m * self.n * round_up(depth, self.k) / self.speed


def usable_tiles(
    p: GemmProblem,
    target: Target,
    dialect: Dialect,
    atom: Atom | None,
    time: Callable[[Tile], float],
) -> list[Tile]:
    every = [
        *_possible_tiles(p, target, dialect, atom),
        *(_raw_tiles(p, target, dialect) if atom else ()),
        *(_fp8_tiles(p, target, dialect) if atom else ()),
    ]
    possible = (x for x in every if time(x) < math.inf)
    # Those whose copies a thread can keep in flight, or else those that come nearest.
    loads = {tile: _copy_load(p, tile) for tile in possible}
    bearable = max(1, min(loads.values(), default=1))
    return [tile for tile, load in loads.items() if load <= bearable]


def _possible_tiles(
    p: GemmProblem, target: Target, dialect: Dialect, atom: Atom | None
) -> Iterator[Tile]:
    size, stages = p.a.itemsize, dialect.stages(target)
    shapes: tuple[TileShape, ...]
    if atom:
        usual = _ON_FLOAT64_UNITS if atom.sum_bytes == 8 else _ON_MATRIX_UNITS
        shapes = dialect.matrix_tiles(target, p.dtype) or usual
        lanes, sum_bytes, depth_unit = target.warp_size, atom.sum_bytes, size
    else:
        # 16-bit operands are widened as they are read, so they take float32's registers.
        shapes, lanes = _ON_PLAIN_UNITS, 1
        sum_bytes = depth_unit = max(size, 4)
    for m, n, depth_bytes, part_m, part_n, speed, _ in shapes:
        k, threads = depth_bytes // depth_unit, m // part_m * (n // part_n) * lanes
        if atom and (part_m % atom.m or part_n % atom.n or k % (2 * atom.k)):
            continue
        if not atom and size == 2 and part_m * part_n > 16:
            continue  # It would spill registers.
        shared_memory = stages * (m + n) * k * size + _gain_bytes(p, m, n)
        needs_more = p.encoded or (p.c and not dialect.has_registers_for_c(target))
        spare = dialect.sum_bytes_per_thread - 128 * bool(needs_more and atom)
        has_registers = part_m * part_n * sum_bytes <= lanes * spare
        if has_registers and shared_memory <= target.shared_memory:
            yield Tile(m, n, k, part_m, part_n, threads, stages, shared_memory, speed, atom)


def _raw_tiles(p: GemmProblem, target: Target, dialect: Dialect) -> Iterator[Tile]:
    # They sum in another order than the other tiles do.
    a_format, b_format = (x.format if x else None for x in (p.a_encoded, p.b_encoded))
    operands = MxOperands(p.dtype, a_format, b_format, p.a.column_major)
    if not all(x.is_mx for x in p.encoded):
        return
    if p.numerics.batch_invariant or not (found := dialect.raw_tiles(target, operands)):
        return
    atom, raw, shapes, stages = found
    codes = {name: x for name, x in encoded_operands(p).items() if name in raw}
    if not all(map(has_vector_codes, codes.values())):
        return
    for m, n, depth_bytes, part_m, part_n, speed, k_slices in shapes:
        k, warps = depth_bytes // p.a.itemsize, m // part_m * (n // part_n) * k_slices
        a_bytes, b_bytes = (
            k * codes[name].bits // 8 + k // BLOCK if name in codes else depth_bytes
            for name in "ab"
        )
        threads, nbytes = warps * target.warp_size, stages * (m * a_bytes + n * b_bytes)
        nbytes += _gain_bytes(p, m, n)
        if nbytes <= target.shared_memory:
            yield Tile(m, n, k, part_m, part_n, threads, stages, nbytes, speed, atom, raw, k_slices)


def _fp8_tiles(p: GemmProblem, target: Target, dialect: Dialect) -> Iterator[Tile]:
    is_allowed = p.numerics.precision == "fast" and not p.numerics.batch_invariant
    if not (is_allowed and len(p.encoded) == 2 and (found := dialect.fp8_tiles(target))):
        return
    atom, recoders, shapes = found
    for x in encoded_operands(p).values():
        has_terms = x.zeros or x.zeros_scalar or x.biases
        if x.format not in recoders or has_terms or x.is_mx or not has_blocks_of(x, atom.k):
            return
    stages = dialect.stages(target)
    for m, n, k, part_m, part_n, speed, _ in shapes:
        threads, nbytes = m // part_m * (n // part_n) * target.warp_size, stages * (m + n) * (k + 4)
        if nbytes <= target.shared_memory:
            yield Tile(m, n, k, part_m, part_n, threads, stages, nbytes, speed, atom, is_fp8=True)


def _gain_bytes(p: GemmProblem, m: int, n: int) -> int:
    return 4 * (m if p.a_encoded else n) if has_gains(p) else 0


def _copy_load(p: GemmProblem, tile: Tile) -> float:
    """How much of what a thread can have in flight the tile would take."""
    copies, staged_bytes, codes = 0, 0, encoded_operands(p)
    for name, x, side in (("a", p.a, tile.m), ("b", p.b, tile.n)):
        run, run_bytes, is_staged = run_of(x), run_of(x) * x.itemsize, tile.stages == 2
        if name in tile.raw:
            run, run_bytes = 8 * VECTOR_BYTES // codes[name].bits, VECTOR_BYTES
        elif name in codes:  # A piece and its scale; or each of its bytes on its own.
            run, is_staged = 16, True
            run_bytes = 2 * codes[name].bits * (1 if has_vector_codes(codes[name]) else 4) + 4
            if not (codes[name].is_mx or tile.is_fp8):  # It has more terms, and their addresses.
                run_bytes = max(run_bytes, 24)
        count = ceil_div(side * tile.k, run * tile.threads)
        copies += count
        if is_staged or run_bytes < 4:
            staged_bytes += count * max(run_bytes, 8)
    return max(copies / _MAX_COPIES, staged_bytes / _MAX_STAGED_BYTES)
