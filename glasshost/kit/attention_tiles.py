"""The attention kernels' tuning knobs: their tiles, and the number of segments."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.kit.operand_arguments import strides_of
from glasshost.kit.product import VECTOR_BYTES, ceil_div, next_power_of_two, round_up
from glasshost.kit.source import Atom, Dialect, Type
from glasshost.plugin import AttentionProblem, Declined, Layout, Target

# Rows are padded to this, which every atom's sides divide.
_WIDTH_MULTIPLE = 32
# A core holds this many warps, however many registers they use.
_RESIDENT_WARPS = 8
# The shared memory that a driver may take for each block.
_RESERVED_BYTES = 1024
_PLAIN_ATOM = Type("PlainAtom")


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warp_rows: int
    # The warps that share rows, and divide the result's columns.
    column_warps: int = 1
    stages: int = 1
    # The warps that a core should hold. More than the default leaves each fewer registers.
    resident_warps: int = _RESIDENT_WARPS

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys}"


# Each table is in order of preference, as measured on an H200. The later ones are for large
# heads, and for devices with less shared memory or fewer registers.
_TALL = (
    AttentionTile(128, 64, 32),
    AttentionTile(64, 64, 16),
    AttentionTile(64, 32, 16),
    AttentionTile(32, 32, 16, 2),
    AttentionTile(32, 16, 8),
)
_SHORT = (
    AttentionTile(16, 64, 16, 2),
    AttentionTile(16, 32, 16, 2),
    AttentionTile(16, 32, 16),
    AttentionTile(16, 16, 16, 2),
    AttentionTile(16, 16, 8, 2),
    AttentionTile(8, 8, 8, 2),
)
# A warp on its own computes no score twice, and many such blocks fit on a core.
_LONE_WARP = AttentionTile(16, 32, 16, resident_warps=12)
_PLAIN_TALL = (AttentionTile(64, 16, 16), AttentionTile(32, 16, 16, 2))
_PLAIN_SHORT = (AttentionTile(8, 16, 8, 2), AttentionTile(16, 16, 16, 2))


@dataclass(frozen=True)
class Geometry:
    """A tile, as it comes out for one problem on one device."""

    problem: AttentionProblem
    target: Target
    tile: AttentionTile
    # For the scores, and for the sums of values.
    atoms: tuple[Atom, Atom]
    # The type of the keys and values in shared memory.
    tiled_dtype: str
    has_async_copies: bool = False

    @property
    def width(self) -> int:
        return round_up(self.problem.head_size, _WIDTH_MULTIPLE)

    @property
    def warps(self) -> int:
        return self.tile.rows // self.tile.warp_rows * self.tile.column_warps

    @property
    def threads(self) -> int:
        return self.warps * self.target.warp_size

    @property
    def is_swizzled(self) -> bool:
        """Asynchronous copies into padded rows are split, which costs 7% of the bandwidth."""
        return self.has_async_copies and self.atoms[0].type != _PLAIN_ATOM

    def row_bytes(self, dtype: str) -> int:
        nbytes = self.width * ITEMSIZE[dtype]
        return next_power_of_two(nbytes) if self.is_swizzled else nbytes + VECTOR_BYTES

    @property
    def shared_memory(self) -> int:
        """As key_loop.h lays it out: the tiles, the rows' offsets, and a flag for each key."""
        rows, keys = self.tile.rows, self.tile.keys
        rings = 2 * self.tile.stages * keys * self.row_bytes(self.tiled_dtype)
        return rows * self.row_bytes(self.problem.dtype) + rings + 8 * (rows + 2 * keys) + 4 * keys

    @property
    def strips(self) -> int:
        """As attention_call.h numbers them."""
        return (
            self.problem.tokens * self.problem.group // self.tile.rows + self.problem.requests + 2
        )

    @property
    def resident(self) -> int:
        """The blocks that a core holds."""
        by_memory = self.target.shared_memory // (self.shared_memory + _RESERVED_BYTES)
        return max(min(self.tile.resident_warps // self.warps, by_memory), 1)

    @property
    def segments(self) -> int:
        """As many as the device can work on at once."""
        return max(self.target.cores * self.resident // self.problem.kv_heads, 1)

    def fits(self, dialect: Dialect) -> bool:
        tile, (scores, values), cache = self.tile, self.atoms, self.problem.layouts["k"]
        if tile.warp_rows % scores.m or tile.keys % max(scores.n, values.k):
            return False
        if self.width % (values.n * tile.column_warps) or tile.keys > self.threads:
            return False
        columns = self.width // tile.column_warps + tile.keys
        register_bytes = 4 * tile.warp_rows * columns // self.target.warp_size
        if not self.has_async_copies or cache.dtype != self.tiled_dtype:
            register_bytes += ceil_div(tile.keys * self.width * cache.itemsize, self.threads)
        if self.problem.uses & {"mask", "alibi", "softcap"}:
            register_bytes += 4 * tile.warp_rows * tile.keys // self.target.warp_size
        budget = dialect.sum_bytes_per_thread * 3 // 2 * _RESIDENT_WARPS // tile.resident_warps
        has_registers = register_bytes <= budget
        return has_registers and self.shared_memory <= self.target.shared_memory


def head_run(x: Layout) -> int:
    """The elements in the widest aligned vector that never leaves a head."""
    *outer, step = strides_of(x, 4)
    return math.gcd(x.alignment // x.itemsize, x.shape[-1], *outer) if step == 1 else 1


def has_vector_rows(p: AttentionProblem, *names: str) -> bool:
    return all(head_run(p.layouts[x]) * p.layouts[x].itemsize == VECTOR_BYTES for x in names)


def choose_geometry(
    problem: AttentionProblem, target: Target, dialect: Dialect, is_split: bool, wanted: str | None
) -> Geometry:
    """The best tile for the rows that a request has on average, or the one named `wanted`."""
    atom = dialect.attention_atom(target, problem.dtype)
    tables = (_TALL, _SHORT) if atom else (_PLAIN_TALL, _PLAIN_SHORT)
    atom = atom or Atom(_PLAIN_ATOM, m=target.warp_size // 4, n=16, k=4, pitches=(4, 4))

    fp8_atoms, cache = None, problem.dtypes["k"]
    # They sum in another order than the tall tiles' atoms do.
    if cache != problem.dtype and not problem.numerics.batch_invariant:
        fp8_atoms = dialect.fp8_atoms(target, problem.dtype, cache)

    is_async = dialect.stages(target) > 2

    def fitting(tiles: Iterable[AttentionTile]) -> Iterator[Geometry]:
        for tile in tiles:
            # Where several warps read a tile, decoding it once is the cheaper.
            if fp8_atoms and tile.rows == tile.warp_rows:
                geometry = Geometry(problem, target, tile, fp8_atoms, cache, is_async)
            else:
                geometry = Geometry(problem, target, tile, (atom, atom), problem.dtype, is_async)
            if geometry.fits(dialect):
                yield geometry

    tall = list(fitting(tables[0]))
    # One block on a core would leave the memory idle while it computes.
    short = sorted(fitting(tables[1]), key=lambda x: x.resident < 2)
    if problem.numerics.batch_invariant:  # A row's bits depend on where its tiles of keys end.
        keys = short[0].tile.keys
        tall, short = ([x for x in each if x.tile.keys == keys] for each in (tall, short))
    elif atom.type != _PLAIN_ATOM:
        lone = list(fitting([_LONE_WARP]))
        fills_device = problem.requests * problem.kv_heads >= _RESIDENT_WARPS * target.cores
        has_short_rows = problem.head_size * ITEMSIZE[cache] <= 128
        is_better = has_short_rows if is_split else fills_device
        short = lone + short if is_better else short + lone
    rows = problem.tokens * problem.group / max(problem.requests, 1)
    ranked = short + tall if rows <= 32 else tall + short
    if named := [x for x in ranked if wanted in (None, str(x.tile))]:
        return named[0]
    names = dict.fromkeys(str(x.tile) for x in ranked)
    raise Declined(f"has no tile {wanted} for it; it has {', '.join(names) or 'none'}")
