"""`nvidia.attention_wgmma`: launches of wgmma_attention.h, and of the kernels before and after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from glass_nvidia.attention.cache import cache_maps, is_gathered, loader_config, operands_refusal
from glass_nvidia.attention.cache_copy import (
    can_copy,
    copy_config,
    copy_launch,
    copy_pays,
    on_copy,
    reading_copy,
)
from glass_nvidia.attention.wgmma_tiles import (
    LEAST_PART,
    WORK_TILE_BYTES,
    WgmmaGeometry,
    ranked_tiles,
)
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import HOPPER, MAPPED
from glass_nvidia.hopper.tensor_maps import MappedLaunch
from glasshost.kit.candidate import choose_tile
from glasshost.kit.source import Config
from glasshost.ops.attention.kernels.candidates import AttentionCandidate, Cohort
from glasshost.ops.attention.kernels.launch import (
    LENGTHS,
    SCRATCH_RECORDS,
    Steps,
    attention_arguments,
    result_config,
    scan_launch,
    tile_config,
)
from glasshost.ops.attention.kernels.tiles import LATENT_SIZE
from glasshost.ops.attention.problem import GPU_FEATURES
from glasshost.plugin import (
    AttentionProblem,
    Declined,
    Launch,
    Recipe,
    Target,
)

# With no more rows than this in each request, or twice as many over few keys, a work tile is mostly
# overhead.
_FEW_ROWS, _FEW_KEYS = 16, 128
_TALLY_BYTES, _HELPER_THREADS = 512, 512
_MAX_TICKETS = 2**30


def _unsupported(p: AttentionProblem) -> str | None:
    if (size := max(p.head_size, p.value_size)) > LATENT_SIZE:
        return f"takes heads of up to {LATENT_SIZE} elements, not {size}"
    # The scan has one bit for each query tile and key, whatever the KV head or the request.
    if (mask := p.layouts.get("mask")) and "packed" in p.uses:
        return "takes no mask over packed requests"
    if mask and mask.strides[1] and p.kv_heads > 1:
        return "takes a mask that is the same for each KV head"
    if (p.tokens * p.group + p.requests) * p.kv_heads > _MAX_TICKETS:
        return "has too many query tiles to count in 32 bits"
    return operands_refusal(p)


_COHORT = Cohort(
    (dialect.ARCHITECTURE,),
    dialect.TYPES,
    features=GPU_FEATURES - {"batch_invariant"},
    unsupported=_unsupported,
)


class WgmmaAttention(AttentionCandidate):
    def __init__(self) -> None:
        super().__init__(HOPPER, lambda *_: "2d", "2d", algorithm="wgmma", cohort=_COHORT)
        self.needs = (dialect.UNITS, *self.needs)
        # Few cases of the suite have the many work tiles that these are chosen for.
        self.variants = (
            "tile=192x128",
            "tile=192x80,schedule=queues",
            "tile=128x128",
            "cache=copied",
        )

    def pays(self, problem: AttentionProblem, target: Target) -> bool:
        p = problem
        few = _FEW_ROWS * (2 if p.max_kv_len <= _FEW_KEYS else 1)
        # A few padding tokens among decodes look like a short chunk.
        has_chunk = p.max_q_len * p.group > 2 * dialect.WARPGROUP_ROWS
        return p.tokens * p.group > few * p.requests or has_chunk

    def geometry(
        self, problem: AttentionProblem, target: Target, tile: str | None
    ) -> WgmmaGeometry:
        atom, tiles = self.dialect.atom(target, problem.dtype), ranked_tiles(problem, target)
        assert atom
        chosen = choose_tile(tiles, tile)
        return WgmmaGeometry(
            problem, target, chosen, (atom, atom), problem.dtype, alternatives=tiles
        )

    def recipe(
        self, problem: AttentionProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        p = problem
        caches = ("in_place", "copied") if can_copy(p) else ("in_place",)
        cache = _setting(settings, "cache", caches, caches[-1] if copy_pays(p) else "in_place")
        g = self.geometry(on_copy(p) if cache == "copied" else p, target, settings.get("tile"))
        schedules = ("queues",) if is_gathered(p) else ("static", "queues")
        schedule = _setting(
            settings, "schedule", schedules, "queues" if is_gathered(p) else g.schedule
        )
        steps, scratch = scan_launch(self.dialect, g)
        if cache == "copied":
            steps, scratch = _through_copy(g, self.geometry(p, target, None))
        elif schedule == "static":
            steps += (_attend(g, schedule),)
        else:
            steps += (_schedule(g, g.segments), _attend(g, schedule), *_merge(g))
            scratch |= _queue_scratch(g)
        knobs = {
            "tile": str(g.tile),
            "threads": g.threads,
            "stages": g.tile.stages,
            "schedule": schedule,
            "cache": cache,
        }
        others = {"tile": g.alternatives, "schedule": schedules, "cache": caches}
        return Recipe(self.name, p, steps, scratch, self.details(p), knobs, alternatives=others)


def _setting(settings: Mapping[str, str], name: str, choices: Sequence[str], default: str) -> str:
    if (chosen := settings.get(name, default)) not in choices:
        raise Declined(f"has no {name} {chosen} for it; it has {', '.join(choices)}")
    return chosen


def _queue_scratch(g: WgmmaGeometry) -> dict[str, int]:
    return {
        "plan": WORK_TILE_BYTES * (1 + 2 * g.q_tiles + 2 * g.segments),
        "partials": g.segments * g.problem.kv_heads * g.record_bytes,
    }


def _through_copy(copied: WgmmaGeometry, rest: WgmmaGeometry) -> Steps:
    """The requests that are copied, and then all others. The two take turns with the scratch."""
    copy, scratch = copy_launch(rest)
    config: Config = {"has_copy": True, **copy_config()}
    # The lengths are checked against the real block table.
    lengths = replace(copied, problem=rest.problem)
    steps = (
        _schedule(lengths, copied.segments, {**config, "reads_copy": True}),
        *copy,
        reading_copy(_attend(copied, "queues")),
        *_merge(copied),
        _schedule(rest, rest.segments, {**config, "reads_copy": False}),
        _attend(rest, "queues"),
        *_merge(rest),
    )
    first, second = _queue_scratch(copied), _queue_scratch(rest)
    return steps, scratch | {name: max(first[name], second[name]) for name in first}


def _schedule(g: WgmmaGeometry, segments: int, copy: Config | None = None) -> Launch:
    reads = g.problem.layouts.keys() & {*LENGTHS, "k_scale", "v_scale"} | {"plan"}
    launch = HOPPER.launch(
        "attention_schedule",
        {**SCRATCH_RECORDS, "BM": g.tile.rows, "BN": g.tile.keys, "kLeastPart": LEAST_PART}
        | {"kWorkTileBytes": WORK_TILE_BYTES, "kSharedBytes": _TALLY_BYTES, "kResident": 1}
        | {"is_mask_scanned": g.scans_mask, **(copy or {"has_copy": False})},
        *attention_arguments(g, reads, "plan", segments),
        blocks=1,
        threads=_HELPER_THREADS,
        shared_memory=_TALLY_BYTES,
    )
    return replace(launch, starts_early=True)


def _attend(g: WgmmaGeometry, schedule: str) -> MappedLaunch:
    p, has_queues = g.problem, schedule == "queues"
    own: Config = {
        "kQueryStages": g.query_stages,
        "kWorkStages": g.work_stages(schedule),
        "kSharedBytes": g.shared_memory,
        "has_queues": has_queues,
    }
    reads, segments = {*p.layouts, *("plan", "partials") * has_queues}, g.segments * has_queues
    launch = MAPPED.launch(
        "wgmma_attention",
        {**tile_config(g), **result_config(g), **loader_config(p, g.tile), **own},
        *attention_arguments(g, reads, "out", segments),
        blocks=min((g.q_tiles + segments) * p.kv_heads, g.target.cores * g.resident),
        threads=g.threads,
        shared_memory=g.shared_memory,
    )
    return dialect.with_maps(launch, cache_maps(p, g.tile.keys), starts_early=True)


def _merge(g: WgmmaGeometry) -> tuple[Launch, ...]:
    if not g.segments:
        return ()
    p = g.problem
    reads = p.layouts.keys() & {"sinks", "k_scale", "v_scale"} | {"plan", "partials"}
    config: Config = {"BM": g.tile.rows, "kValueSize": p.value_size}
    launch = HOPPER.launch(
        "attention_merge",
        {
            **SCRATCH_RECORDS,
            **config,
            **result_config(g),
            "kTeam": 1,
            "kBatch": 4,
            "kQuads": 1,
            "is_batch_invariant": False,
        },
        *attention_arguments(g, reads, "out", g.segments),
        blocks=2 * g.target.cores,
        threads=_HELPER_THREADS,
    )
    return (replace(launch, starts_early=True),)
