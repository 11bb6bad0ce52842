"""The attention kernels' tuning knobs: their tiles, and the number of segments."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.arrays.layout import Layout, common_power_of_two
from glasshost.core.problem import Numerics
from glasshost.core.target import Target
from glasshost.kit.arguments import strides_of
from glasshost.kit.candidate import choose_tile
from glasshost.kit.sizes import RESERVED_BYTES, VECTOR_BYTES, ceil_div, next_power_of_two, round_up
from glasshost.kit.source import Atom, Dialect, Type
from glasshost.ops.attention.kernels.splits import (
    decoding_blocks,
    even_splits,
    is_decoding,
)
from glasshost.ops.attention.problem import AttentionProblem
from glasshost.records import record, replace

# Heads are padded to a multiple of this, which every atom's N and K divide.
_WIDTH_MULTIPLE = 32
# An SM holds this many warps, however many registers they use.
_RESIDENT_WARPS = 8
# With so few keys, a first pass over a mask costs more than it can save.
_UNSCANNED_KEYS = 128
# Smaller heads leave room for a tile of each of K and V.
LATENT_SIZE = 256
# Where a stage of all its blocks takes more than this of a core, a second only slows the memory.
_TWO_STAGE_BYTES = 66 << 10
_SIMT_ATOM = Type("SimtAtom")


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warp_rows: int
    # The warps that share rows, and divide the result's columns.
    column_warps: int = 1
    stages: int = 1
    # The warps that an SM should hold. More than the default leaves each fewer registers.
    resident_warps: int = _RESIDENT_WARPS
    # The warps that share rows, and divide the keys.
    key_warps: int = 1

    def __str__(self) -> str:
        keys = f"{self.keys // self.key_warps}" + f"x{self.key_warps}" * (self.key_warps > 1)
        return f"{self.rows}x{keys}" + f"/{self.column_warps}" * (self.column_warps > 1)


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
    AttentionTile(16, 32, 16, 4),
    AttentionTile(16, 16, 8, 2),
    AttentionTile(16, 16, 16, 2),
    AttentionTile(8, 8, 8, 2),
)
# A one-warp block computes no score twice, and many such blocks fit on an SM.
_LONE_WARP = AttentionTile(16, 32, 16, resident_warps=12)
# Where blocks are few, a tile's time is its instructions' latency, which more warps divide.
_KEY_WARPS = (
    AttentionTile(16, 128, 16, resident_warps=12, key_warps=4),
    AttentionTile(16, 64, 16, key_warps=4),
)
_WIDE_TALL = (AttentionTile(64, 32, 16), AttentionTile(32, 32, 16, 2))
_SIMT_TALL = (
    AttentionTile(64, 16, 16),
    AttentionTile(32, 16, 16, 2),
    AttentionTile(32, 16, 8, 2),
    AttentionTile(32, 16, 16, 4),
)
_SIMT_SHORT = (
    AttentionTile(8, 16, 8, 2),
    AttentionTile(16, 16, 8, 2),
    AttentionTile(16, 16, 16, 2),
    AttentionTile(8, 16, 8, 4),
)


@record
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
    # The tiles that it was chosen from.
    alternatives: tuple[AttentionTile, ...] = ()
    # Whether one tile holds the keys and the values, as in attention_latent_mainloop.h.
    is_latent: bool = False

    @property
    def width(self) -> int:
        return round_up(self.problem.head_size, _WIDTH_MULTIPLE)

    @property
    def value_width(self) -> int:
        return round_up(self.problem.value_size, _WIDTH_MULTIPLE)

    @property
    def scans_mask(self) -> bool:
        return "mask" in self.problem.uses and self.problem.max_kv_len > _UNSCANNED_KEYS

    @property
    def marks_keys(self) -> bool:
        """Whether the scan also keeps a bit for each key that a query tile sees."""
        return False

    @property
    def warps(self) -> int:
        return self.tile.rows // self.tile.warp_rows * self.tile.column_warps * self.tile.key_warps

    @property
    def threads(self) -> int:
        return self.warps * self.target.warp_size

    @property
    def is_swizzled(self) -> bool:
        """Asynchronous copies into padded rows are split, which costs 7% of the bandwidth.

        But a swizzle's addresses take registers that float32 lacks, and would double a latent row.
        """
        return self.has_async_copies and self.problem.dtype != "float32" and not self.is_latent

    def row_bytes(self, dtype: str, width: int = 0) -> int:
        """Of a query or a key, unless it has another `width`."""
        nbytes = (width or self.width) * ITEMSIZE[dtype]
        return next_power_of_two(nbytes) if self.is_swizzled else nbytes + VECTOR_BYTES

    @property
    def shared_memory(self) -> int:
        """The mainloop's, and then the statistics of attention_keys.h."""
        own = self.mainloop_bytes + 8 * self.tile.rows * self.problem.numerics.batch_invariant
        # Key warps add up their accumulators and statistics where the tiles were.
        sums = 4 * self.tile.rows * (self.value_width + 32) * self.tile.key_warps
        return max(own, sums) if self.tile.key_warps > 1 else own

    @property
    def mainloop_bytes(self) -> int:
        """The tiles, the rows' offsets and a flag for each key, as in attention_mainloop.h."""
        rows, keys = self.tile.rows, self.tile.keys
        widths = (self.width,) if self.is_latent else (self.width, self.value_width)
        rings = self.tile.stages * keys * sum(self.row_bytes(self.tiled_dtype, x) for x in widths)
        return rows * self.row_bytes(self.problem.dtype) + rings + 8 * (rows + 2 * keys) + 4 * keys

    @property
    def q_tiles(self) -> int:
        """If the lengths are in arrays, with the spare tiles of the numbering in groups.h."""
        p, rows = self.problem, self.tile.rows
        if "cu_seqlens_q" in p.layouts:
            return p.tokens * p.group // rows + p.requests + 2
        return p.requests * ceil_div(p.layouts["q"].shape[1] * p.group, rows)

    @property
    def likely_rows(self) -> int:
        """Those of each request, if the hints say that they fit one tile, or else 0."""
        p = self.problem
        rows = p.max_q_len * p.group
        return rows if rows <= self.tile.rows and p.max_q_len * p.requests <= p.tokens else 0

    @property
    def resident(self) -> int:
        """The blocks that an SM holds."""
        by_memory = self.target.shared_memory // (self.shared_memory + RESERVED_BYTES)
        return max(min(self.tile.resident_warps // self.warps, by_memory), 1)

    @property
    def segments(self) -> int:
        """As many as the device can work on at once."""
        return max(self.target.cores * self.resident // self.problem.kv_heads, 1)

    @property
    def is_possible(self) -> bool:
        tile, (scores, values) = self.tile, self.atoms
        misfits = (
            tile.warp_rows % scores.m,
            tile.keys // tile.key_warps % max(scores.n, values.k),
            self.value_width % (values.n * tile.column_warps),
            tile.keys > self.threads,
        )
        return not any(misfits) and self.shared_memory <= self.target.shared_memory

    def register_load(self, dialect: Dialect, is_split: bool) -> float:
        """How much of what a thread can spare it takes. Above 1 it may spill."""
        tile, cache = self.tile, self.problem.layouts["k"]
        is_shaped = bool(self.problem.uses & {"mask", "alibi", "softcap"})
        columns = self.value_width // tile.column_warps + tile.keys // tile.key_warps * (
            1 + is_shaped
        )
        nbytes = 4 * tile.warp_rows * columns // self.target.warp_size + 32 * is_split
        if not self.has_async_copies or cache.dtype != self.tiled_dtype:
            width = self.width + self.value_width * self.is_latent
            nbytes += ceil_div(
                tile.keys * max(width, self.value_width) * cache.itemsize, self.threads
            )
        if self.atoms[1].type == _SIMT_ATOM and ITEMSIZE[self.tiled_dtype] == 2:
            nbytes += 2 * self.value_width // tile.column_warps  # The values, as they are widened.
        return nbytes / (1.5 * dialect.sum_bytes_per_thread * _RESIDENT_WARPS / tile.resident_warps)


def head_run(x: Layout) -> int:
    """The elements in the widest aligned vector that never leaves a head."""
    *outer, step = strides_of(x, 4)
    return common_power_of_two(x.alignment // x.itemsize, x.shape[-1], *outer) if step == 1 else 1


def has_vector_rows(p: AttentionProblem, *names: str) -> bool:
    return all(head_run(p.layouts[x]) * p.layouts[x].itemsize == VECTOR_BYTES for x in names)


def choose_geometry(
    problem: AttentionProblem, target: Target, dialect: Dialect, is_split: bool, wanted: str | None
) -> Geometry:
    """The best tile for the rows that a request has on average, or the one named `wanted`."""
    kind = (
        (problem.head_size, problem.value_size),
        problem.dtype,
        problem.layouts["k"].dtype,
        problem.uses,
        _may_be_latent(problem, target),
    )
    # Under batch invariance there is no plan, and both paths need the same tiles.
    has_plan = is_split and not problem.numerics.batch_invariant
    ranked = _ranked(
        problem, target, is_split, *_fitting(dialect, target, has_plan, problem.numerics, *kind)
    )
    tiles = tuple([x.tile for x in ranked])
    chosen = ranked[tiles.index(choose_tile(tiles, wanted))]
    return replace(chosen, problem=problem, alternatives=tiles)


def with_stages(g: Geometry, splits: int | None, wanted: int | None) -> Geometry:
    """With two stages, if a decode's blocks are few, and so would wait on each load in turn.

    `splits` is None under a plan.
    """
    doubled, p = replace(g, tile=g.tile._replace(stages=2)), g.problem
    if not g.has_async_copies or g.tile.stages > 1 or not doubled.is_possible:
        return g
    if wanted or not splits or not is_decoding(p):
        return doubled if wanted == 2 else g
    in_flight = decoding_blocks(p) * splits * (doubled.mainloop_bytes - g.mainloop_bytes)
    return doubled if in_flight <= _TWO_STAGE_BYTES * g.target.cores else g


def _may_be_latent(p: AttentionProblem, target: Target) -> bool:
    """Whether V may be a view of large keys. Only a kernel sees addresses, and lazy strides."""
    are_alike = target.is_functional or p.layouts["k"].steps == p.layouts["v"].steps
    is_large = p.head_size > max(LATENT_SIZE, p.value_size)
    return is_large and are_alike and "mask" not in p.uses


@lru_cache(maxsize=256)
def _fitting(
    dialect: Dialect,
    target: Target,
    is_split: bool,
    numerics: Numerics,
    sizes: tuple[int, int],
    dtype: str,
    cache: str,
    uses: frozenset[str],
    is_latent: bool,
) -> tuple[list[Geometry], ...]:
    """The tall, short, one-warp and key-warp tiles that fit, for a problem of one query and key."""
    kinds = zip("qkv", (sizes[0], *sizes), (dtype, cache, cache), strict=True)
    given = tuple((name, Layout.contiguous((1, 1, 1, size), x)) for name, size, x in kinds)
    problem = AttentionProblem("attention", given[0][1], numerics, given, uses, 1, 1, 1, None)
    atom = dialect.attention_atom(target, problem.dtype)
    tables = (
        (_TALL, _SHORT, [_LONE_WARP], _KEY_WARPS) if atom else (_SIMT_TALL, _SIMT_SHORT, [], [])
    )
    atom = atom or Atom(_SIMT_ATOM, m=target.warp_size // 4, n=16, k=4, pitches=(4, 4))

    fp8_atoms = None
    # FP8 atoms accumulate in a different order from the atoms of the tall tiles.
    if cache != problem.dtype and not problem.numerics.batch_invariant:
        fp8_atoms = dialect.fp8_atoms(target, problem.dtype, cache)

    def possible(
        tiles: Iterable[AttentionTile], atoms: tuple[Atom, Atom] = (atom, atom)
    ) -> dict[Geometry, float]:
        loads, is_async = {}, dialect.stages(target) > 2
        for tile in (x._replace(stages=2) if is_latent and is_async else x for x in tiles):
            g = Geometry(problem, target, tile, atoms, problem.dtype, is_async, is_latent=is_latent)
            # Where several warps read a tile, decoding it once is the cheaper.
            if fp8_atoms and tile.rows == tile.warp_rows:
                g = replace(g, atoms=fp8_atoms, tiled_dtype=cache)
            if g.is_possible:
                loads[g] = g.register_load(dialect, is_split)
        return loads

    loads = [*map(possible, tables)]
    # The short tiles, which waste most of a matrix unit's rows, would not give the same bits.
    if dtype == "float32" and not numerics.batch_invariant and (wide := dialect.wide_atoms(target)):
        loads[0] = {g: x for g, x in possible(_WIDE_TALL, wide).items() if x <= 0.5} or loads[0]
    limit = max(1, min(loads[1].values(), default=1))  # By the lightest of the short tiles.
    tall, short, *others = ([g for g in x if x[g] <= limit] for x in loads)
    # One block on an SM would leave the memory idle while it computes.
    return tall, sorted(short, key=lambda x: x.resident < 2), *others


def _ranked(
    p: AttentionProblem,
    target: Target,
    is_split: bool,
    tall: list[Geometry],
    short: list[Geometry],
    lone: list[Geometry],
    key_warps: list[Geometry],
) -> list[Geometry]:
    has_small_rows = p.head_size * p.layouts["k"].itemsize <= 128
    per_core = (
        decoding_blocks(p) * ((even_splits(p, target) or 0) if is_split else 1) / target.cores
    )
    # Widening FP8 takes more warps than that many lone ones.
    are_few = 0 < per_core <= (3 if p.dtypes["k"] == p.dtype else 6)
    if are_few and (resident := [x for x in key_warps if x.resident >= min(per_core, 2)]):
        decoding = resident + short + lone + [x for x in key_warps if x not in resident]
    elif has_small_rows or per_core >= 6:
        decoding = lone + short + key_warps
    else:
        decoding = short + lone + key_warps
    ranked = decoding + tall if is_decoding(p) else tall + decoding
    # A row's bits depend on where its tiles of keys end, and on how many warps divide them.
    if p.numerics.batch_invariant and short:
        return [x for x in ranked if x.tile.keys == short[0].tile.keys and x.tile.key_warps == 1]
    return ranked
