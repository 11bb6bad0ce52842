"""The tile and the schedule of `nvidia.attention_wgmma`, by a model of its time on an H100."""

from typing import NamedTuple

from glass_nvidia.attention.cache import is_gathered
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES, SWIZZLE_WIDTH
from glasshost.kit.sizes import ceil_div, round_up
from glasshost.ops.attention.kernels.launch import (
    MOST_PARTIAL_BYTES,
    most_keys,
    partial_record_bytes,
)
from glasshost.ops.attention.kernels.splits import visible_keys
from glasshost.ops.attention.kernels.tiles import AttentionTile, Geometry
from glasshost.plugin import AttentionProblem, Target


class _Timed(NamedTuple):
    tile: AttentionTile
    # Microseconds on a full SM: for each work tile, and for each of its KV tiles.
    start: float
    step: float


def _timed(rows: int, keys: int, stages: int, start: float = 0, step: float = 1) -> _Timed:
    return _Timed(AttentionTile(rows, keys, 16, stages=stages), start, step)


# By the sizes of the keys and of the values, rounded up to 64; other pairs take the tiles of their
# larger size. The registers limit the tiles' sizes. With three consumer warpgroups on an SM, two
# keep the tensor cores busy while the third starts or ends a work tile.
_TILES: dict[tuple[int, ...], tuple[_Timed, ...]] = {
    (64, 64): (
        _timed(192, 128, 4, 2.4, 1.35),
        _timed(192, 80, 4, 2.1, 0.92),
        _timed(128, 128, 4, 2.0, 1.03),
        _timed(128, 64, 4, 2.0, 0.66),
        _timed(64, 64, 3, 2.7, 0.9),
    ),
    (128, 128): (
        _timed(192, 80, 3, 3.7, 1.2),
        _timed(128, 128, 2, 3.0, 1.45),
        _timed(128, 64, 4, 2.8, 0.8),
    ),
    (192, 128): (_timed(128, 128, 2, 3.0, 1.7), _timed(128, 64, 4, 2.8, 1.0)),
    (192, 192): (_timed(128, 80, 2),),
    (256, 256): (_timed(128, 80, 2),),
}
# gather_loader.h takes 64 keys at a time. These are by the larger of the two sizes.
_GATHERED = {
    64: (_timed(192, 64, 4, 2.1, 0.8), _timed(128, 64, 4, 2.0, 0.7)),
    128: (_timed(192, 64, 3, 3.7, 1.05), _timed(128, 64, 4, 2.8, 0.9)),
    192: (_timed(128, 64, 3),),
    256: (_timed(128, 64, 2),),
}
# A long query tile is split into parts of at least this many KV tiles, and the whole call into at
# most this many parts for each SM. Each part needs a record in scratch.
LEAST_PART, _PARTS_PER_SM = 8, 3.5
# Up to so many keys, a work tile is over before the next one's data could arrive on demand.
_FEW_KEYS = 256
# Without queues nothing is split or balanced, which costs little up to so many keys and waves.
_STATIC_KEYS, _STATIC_WAVES, _STATIC_HEADS = 2048, 3, 4
# A static scheduler's lanes each keep a work tile in shared memory.
WORK_TILE_BYTES, _LANES = 64, 32


class WgmmaGeometry(Geometry):
    @property
    def width(self) -> int:
        return round_up(self.problem.head_size, SWIZZLE_WIDTH)

    @property
    def value_width(self) -> int:
        return round_up(self.problem.value_size, SWIZZLE_WIDTH)

    @property
    def scans_mask(self) -> bool:
        return "mask" in self.problem.uses

    @property
    def marks_keys(self) -> bool:
        """The loader of V must know which keys no row sees."""
        return self.scans_mask

    @property
    def threads(self) -> int:
        return dialect.threads_for(self.tile.rows)

    @property
    def resident(self) -> int:
        return _resident(self.tile)

    @property
    def query_stages(self) -> int:
        """With two, the next work tile's queries arrive during this one."""
        return 2 if self._bytes(2) <= self.target.shared_memory else 1

    @property
    def shared_memory(self) -> int:
        return self._bytes(self.query_stages)

    @property
    def segments(self) -> int:
        """The number of partial records. It is 0 if no query tile can be long enough to split."""
        p, longest = self.problem, ceil_div(most_keys(self.problem), self.tile.keys)
        if longest < 2 * LEAST_PART:
            return 0
        records = min(_PARTS_PER_SM * self.target.cores, MOST_PARTIAL_BYTES / self.record_bytes)
        return min(int(records / p.kv_heads), self.q_tiles * longest // LEAST_PART)

    @property
    def record_bytes(self) -> int:
        """Of one part of a query tile, for one KV head."""
        return self.tile.rows * partial_record_bytes(self.problem)

    @property
    def schedule(self) -> str:
        """A static one saves a launch, and queues balance the blocks by the real lengths."""
        p, keys = self.problem, visible_keys(self.problem)
        waves = _work_tiles(p, self.tile) / (self.target.cores * self.resident)
        are_lengths_known = "cu_seqlens_q" not in p.layouts
        # Every block of a static schedule searches for every query tile's request.
        can_keep_up = are_lengths_known or p.kv_heads >= _STATIC_HEADS
        are_alike = keys <= _FEW_KEYS or (are_lengths_known and not p.uses & {"causal", "mask"})
        # One request's tiles come longest first.
        are_few = waves <= (_STATIC_WAVES if p.requests == 1 or keys <= 2 * _FEW_KEYS else 1)
        is_worth_splitting = keys >= 2 * LEAST_PART * self.tile.keys and waves < 0.5
        if keys > _STATIC_KEYS or is_worth_splitting or is_gathered(p):
            return "queues"
        return "static" if are_few or (are_alike and can_keep_up) else "queues"

    def work_stages(self, schedule: str) -> int:
        """A block that takes work tiles far ahead could take them away from an idle one."""
        return 3 if schedule == "static" or visible_keys(self.problem) <= _FEW_KEYS else 1

    def _bytes(self, query_stages: int) -> int:
        queries = query_stages * self.tile.rows * self.width
        rings = self.tile.stages * self.tile.keys * (self.width + self.value_width)
        return ELEMENT_BYTES * (queries + rings) + dialect.CONTROL_BYTES + _LANES * WORK_TILE_BYTES


def ranked_tiles(p: AttentionProblem, target: Target) -> tuple[AttentionTile, ...]:
    widths = tuple(round_up(x, SWIZZLE_WIDTH) for x in (p.head_size, p.value_size))
    own = _TILES.get(widths) or _TILES[max(widths), max(widths)]
    if is_gathered(p):
        own = _GATHERED[max(widths)]
    if p.uses & {"alibi", "mask"}:  # These need more registers than the other tiles leave.
        lean = (x for x in own if x.tile.rows == 128 and x.tile.keys + widths[1] <= 192)
        own = tuple(lean) or own
    return tuple(x.tile for x in sorted(own, key=lambda x: _time(p, target, x)))


def _resident(tile: AttentionTile) -> int:
    return 3 if tile.rows == dialect.WARPGROUP_ROWS else 1


def _work_tiles(p: AttentionProblem, tile: AttentionTile) -> int:
    requests = max(p.requests, 1)
    return requests * ceil_div(p.tokens * p.group, requests * tile.rows) * p.kv_heads


def _time(p: AttentionProblem, target: Target, timed: _Timed) -> float:
    tile, keys = timed.tile, max(min(visible_keys(p), most_keys(p)), 1)
    most_steps = ceil_div(keys, tile.keys)
    mean_steps: float = most_steps
    if "causal" in p.uses:
        hidden = max(min(p.max_q_len, keys) - tile.rows / p.group, 0) / 2
        mean_steps = max(most_steps - hidden / tile.keys, 1)
    # A mask is read in about one KV tile of each work tile.
    start = timed.start + tile.keys / 64 * ("mask" in p.uses)
    waves = max(ceil_div(_work_tiles(p, tile), target.cores) / _resident(tile), 0.6)
    return max(
        waves * (start + mean_steps * timed.step), min(waves, 1) * (start + most_steps * timed.step)
    )
