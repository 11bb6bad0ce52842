"""`nvidia.attention_wgmma`: launches of wgmma_attention.h, and of the kernels before and after."""

import math
from collections.abc import Mapping
from dataclasses import replace

from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import HOPPER, MAPPED
from glass_nvidia.hopper.tensor_maps import (
    ELEMENT_BYTES,
    SWIZZLE_WIDTH,
    Axis,
    TensorMap,
    first_refusal,
)
from glasshost.kit.candidate import choose_tile
from glasshost.kit.sizes import ceil_div, round_up
from glasshost.kit.source import Config
from glasshost.ops.attention.kernels.candidates import AttentionCandidate, Cohort
from glasshost.ops.attention.kernels.launch import (
    LENGTHS,
    SCRATCH_RECORDS,
    attention_arguments,
    most_keys,
    partial_record_bytes,
    result_config,
    scan_launch,
    tile_config,
)
from glasshost.ops.attention.kernels.tiles import AttentionTile, Geometry, has_vector_rows
from glasshost.plugin import (
    GENERIC,
    SPECIALISED,
    AttentionProblem,
    Launch,
    Recipe,
    Target,
)

# By head size, rounded up to 64. The registers limit the tiles' sizes. With three warpgroups, two
# keep the tensor cores busy while the third starts or ends a work tile.
_TILES = {
    64: (AttentionTile(192, 128, 16, stages=4), AttentionTile(128, 128, 16, stages=4)),
    128: (AttentionTile(192, 80, 16, stages=3), AttentionTile(128, 128, 16, stages=2)),
    192: (AttentionTile(128, 80, 16, stages=2),),
    256: (AttentionTile(128, 80, 16, stages=2),),
}
# By the sizes of the keys and of the values, where narrower values leave registers for more keys.
_TILES_BY_WIDTHS: dict[tuple[int, ...], tuple[AttentionTile, ...]] = {
    (192, 128): (AttentionTile(128, 128, 16, stages=2),),
}
# A TMA box of keys spans whole 8-row swizzle periods, and lies in one page.
_PAGE_MULTIPLE = 8
# A long query tile is split into parts of at least this many KV tiles, and the whole call into at
# most this many parts for each SM. Each part needs a record in scratch.
_LEAST_PART, _PARTS_PER_SM = 8, 3.5
# More scratch than this would not be kept from call to call.
_MOST_PARTIAL_BYTES = 30 << 20
_MANY_TILES_PER_SM = 4
_FEW_ROWS, _FEW_KEYS = 16, 128
_WORK_TILE_BYTES, _TALLY_BYTES, _HELPER_THREADS = 64, 512, 512
_MAX_TICKETS = 2**30


class _Geometry(Geometry):
    @property
    def width(self) -> int:
        return round_up(self.problem.head_size, SWIZZLE_WIDTH)

    @property
    def value_width(self) -> int:
        return round_up(self.problem.value_size, SWIZZLE_WIDTH)

    @property
    def scans_mask(self) -> bool:
        """The loader of V learns from it which keys no row sees."""
        return "mask" in self.problem.uses

    @property
    def threads(self) -> int:
        return dialect.threads_for(self.tile.rows)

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
        if longest < 2 * _LEAST_PART:
            return 0
        records = min(_PARTS_PER_SM * self.target.cores, _MOST_PARTIAL_BYTES / self.record_bytes)
        return min(int(records / p.kv_heads), self.q_tiles * longest // _LEAST_PART)

    @property
    def record_bytes(self) -> int:
        """Of one part of a query tile, for one KV head."""
        return self.tile.rows * partial_record_bytes(self.problem)

    @property
    def box_rows(self) -> int:
        return math.gcd(self.problem.page_size or 0, self.tile.keys)

    def _bytes(self, query_stages: int) -> int:
        queries = query_stages * self.tile.rows * self.width
        rings = self.tile.stages * self.tile.keys * (self.width + self.value_width)
        return ELEMENT_BYTES * (queries + rings) + dialect.CONTROL_BYTES


def _cache_maps(p: AttentionProblem, box_rows: int = 0) -> list[TensorMap]:
    maps = []
    for name in ("k", "v"):
        x = p.layouts[name]
        *page, token, head, element = map(Axis, x.shape, (n * ELEMENT_BYTES for n in x.strides))
        maps.append(TensorMap(name, x.alignment, (element, token, head, *page), box_rows))
    return maps


def _unsupported(p: AttentionProblem) -> str | None:
    if not p.result.size:
        return "there is nothing to compute"
    if (size := max(p.head_size, p.value_size)) > max(_TILES):
        return f"takes heads of up to {max(_TILES)} elements, not {size}"
    if (p.page_size or 0) % _PAGE_MULTIPLE:
        return f"takes pages of a multiple of {_PAGE_MULTIPLE} tokens, not {p.page_size}"
    if not has_vector_rows(p, "q"):
        return "takes queries whose heads are whole, aligned vectors of 16 bytes"
    # The scan has one bit for each query tile and key, whatever the KV head or the request.
    if (mask := p.layouts.get("mask")) and "packed" in p.uses:
        return "takes no mask over packed requests"
    if mask and mask.strides[1] and p.kv_heads > 1:
        return "takes a mask that is the same for each KV head"
    if (p.tokens * p.group + p.requests) * p.kv_heads > _MAX_TICKETS:
        return "has too many query tiles to count in 32 bits"
    return first_refusal(_cache_maps(p))


_COHORT = Cohort(
    (dialect.ARCHITECTURE,),
    dialect.TYPES,
    features=frozenset({"strided", "mixed_types", "cache_scales", "lse", "value_size", "packed"})
    | {"causal", "window", "softcap", "sinks", "alibi", "mask"},
    unsupported=_unsupported,
)


class WgmmaAttention(AttentionCandidate):
    def __init__(self) -> None:
        super().__init__(HOPPER, lambda *_: "2d", "2d", algorithm="wgmma", cohort=_COHORT)
        self.needs = (dialect.UNITS, *self.needs)
        # No case of the suite has the many work tiles that these are chosen for.
        self.variants = tuple(f"tile={x[0]}" for x in _TILES.values() if len(x) > 1)

    def priority_under(
        self, problem: AttentionProblem, target: Target, settings: Mapping[str, str]
    ) -> int | str:
        verdict = super().priority_under(problem, target, settings)
        return GENERIC + 1 if verdict == SPECIALISED and not _pays(problem, target) else verdict

    def geometry(self, problem: AttentionProblem, target: Target, tile: str | None) -> _Geometry:
        atom = self.dialect.atom(target, problem.dtype)
        assert atom
        widths = tuple(round_up(x, SWIZZLE_WIDTH) for x in (problem.head_size, problem.value_size))
        tiles = _TILES_BY_WIDTHS.get(widths) or _TILES[max(widths)]
        if problem.uses & {"alibi", "mask"}:  # Three warpgroups have too few registers for these.
            tiles = tiles[-1:]
        # When there are few work tiles, smaller ones balance better over the SMs.
        are_many = (
            problem.tokens * problem.heads >= _MANY_TILES_PER_SM * target.cores * tiles[0].rows
        )
        chosen = choose_tile(tiles if are_many else tiles[::-1], tile)
        return _Geometry(problem, target, chosen, (atom, atom), problem.dtype, alternatives=tiles)

    def recipe(
        self, problem: AttentionProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        p, g = problem, self.geometry(problem, target, settings.get("tile"))
        scan, summaries = scan_launch(self.dialect, g, marks_keys=True)
        scratch = summaries | {
            "plan": _WORK_TILE_BYTES * (1 + 2 * g.q_tiles + 2 * g.segments),
            "partials": g.segments * p.kv_heads * g.record_bytes,
        }
        steps = (*scan, _schedule(g), _attend(g), *([_merge(g)] if g.segments else []))
        knobs = {"tile": str(g.tile), "threads": g.threads, "stages": g.tile.stages}
        others = {"tile": g.alternatives}
        return Recipe(self.name, p, steps, scratch, self.details(p), knobs, alternatives=others)


def _pays(p: AttentionProblem, target: Target) -> bool:
    """The kit's kernels are faster for decodes, and for work tiles that are mostly overhead."""
    rows = p.tokens * p.group
    if p.max_kv_len <= _FEW_KEYS:
        is_filled = rows >= dialect.WARPGROUP_ROWS * p.requests and p.head_size >= SWIZZLE_WIDTH
        return is_filled and rows * p.kv_heads >= dialect.WARPGROUP_ROWS * target.cores
    # A few padding tokens among decodes look like a short chunk.
    return rows > _FEW_ROWS * p.requests or p.max_q_len * p.group > 2 * dialect.WARPGROUP_ROWS


def _schedule(g: _Geometry) -> Launch:
    reads = g.problem.layouts.keys() & {*LENGTHS, "k_scale", "v_scale"} | {"plan"}
    return HOPPER.launch(
        "attention_schedule",
        {**SCRATCH_RECORDS, "BM": g.tile.rows, "BN": g.tile.keys, "kLeastPart": _LEAST_PART}
        | {"kWorkTileBytes": _WORK_TILE_BYTES, "kSharedBytes": _TALLY_BYTES, "kResident": 1}
        | {"is_mask_scanned": g.scans_mask},
        *attention_arguments(g, reads, "plan", g.segments),
        blocks=1,
        threads=_HELPER_THREADS,
        shared_memory=_TALLY_BYTES,
    )


def _attend(g: _Geometry) -> Launch:
    p = g.problem
    own = {"kBox": g.box_rows, "kQueryStages": g.query_stages, "kSharedBytes": g.shared_memory}
    launch = MAPPED.launch(
        "wgmma_attention",
        {
            **SCRATCH_RECORDS,
            **tile_config(g),
            **result_config(g),
            **own,
            "is_packed": "packed" in p.uses,
        },
        *attention_arguments(g, {*p.layouts, "plan", "partials"}, "out", g.segments),
        blocks=min((g.q_tiles + g.segments) * p.kv_heads, g.target.cores),
        threads=g.threads,
        shared_memory=g.shared_memory,
    )
    return dialect.with_maps(launch, _cache_maps(p, g.box_rows), starts_early=True)


def _merge(g: _Geometry) -> Launch:
    p = g.problem
    reads = p.layouts.keys() & {"sinks", "k_scale", "v_scale"} | {"plan", "partials"}
    config: Config = {"BM": g.tile.rows, "kValueSize": p.value_size, "has_mask": "mask" in p.uses}
    launch = HOPPER.launch(
        "attention_merge",
        {**SCRATCH_RECORDS, **config, **result_config(g), "kTeam": 1, "kBatch": 4},
        *attention_arguments(g, reads, "out", g.segments),
        blocks=2 * g.target.cores,
        threads=_HELPER_THREADS,
    )
    return replace(launch, starts_early=True)
