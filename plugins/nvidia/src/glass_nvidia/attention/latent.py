"""`nvidia.attention_latent`: launches of wgmma_latent.h and latent_merge.h."""

from collections.abc import Mapping
from dataclasses import replace

from glass_nvidia.attention.cache import cache_maps, is_gathered, loader_config, operands_refusal
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import HOPPER, MAPPED
from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES
from glasshost.kit.candidate import choose_tile, count_setting
from glasshost.ops.attention.kernels.candidates import AttentionCandidate, Cohort
from glasshost.ops.attention.kernels.launch import (
    SCRATCH_RECORDS,
    Steps,
    attention_arguments,
    partial_record_bytes,
    result_config,
    tile_config,
)
from glasshost.ops.attention.kernels.tiles import LATENT_SIZE, AttentionTile, Geometry
from glasshost.ops.attention.problem import GPU_FEATURES
from glasshost.plugin import AttentionProblem, Launch, Target

_TILE = AttentionTile(64, 64, 16, column_warps=2, stages=2)
# Smaller heads are padded to these.
_WIDTH, _VALUE_WIDTH = 576, 512
# Each thread of the first warpgroup passes on its part of P, and four statistics.
_MESSAGE_BYTES = _TILE.rows * _TILE.keys * ELEMENT_BYTES + 16 * dialect.WARPGROUP_THREADS
# As in latent_segments.h.
_SPLIT_TILE_BYTES, _SPLITS_PER_BLOCK = 48, 2
_MERGE_THREADS = 512


class _Geometry(Geometry):
    @property
    def width(self) -> int:
        return _WIDTH

    @property
    def value_width(self) -> int:
        return _VALUE_WIDTH

    @property
    def threads(self) -> int:
        return dialect.threads_for(2 * _TILE.rows)

    @property
    def shared_memory(self) -> int:
        tiles = ELEMENT_BYTES * _WIDTH * (_TILE.rows + _TILE.stages * _TILE.keys)
        return tiles + _MESSAGE_BYTES + dialect.CONTROL_BYTES


_COHORT = Cohort(
    (dialect.ARCHITECTURE,),
    dialect.TYPES,
    lambda p: max(p.head_size, p.value_size) > LATENT_SIZE,
    f"heads of over {LATENT_SIZE} elements",
    GPU_FEATURES - {"mask", "batch_invariant"},
    operands_refusal,
)


class LatentAttention(AttentionCandidate):
    def __init__(self) -> None:
        super().__init__(HOPPER, lambda *_: "3d", "3d", algorithm="latent", cohort=_COHORT)
        self.needs = (dialect.UNITS, *self.needs)

    def pays(self, problem: AttentionProblem, target: Target) -> bool:
        """With few rows only the loads count, and the kit's kernel gathers small pages faster."""
        has_few_rows = problem.tokens * problem.group <= _TILE.warp_rows * problem.requests
        return not (has_few_rows and is_gathered(problem) and problem.dtypes["k"] == problem.dtype)

    def geometry(self, problem: AttentionProblem, target: Target, tile: str | None) -> Geometry:
        atom, p = self.dialect.atom(target, problem.dtype), _with_more_kv_heads(problem)
        assert atom
        return _Geometry(
            p, target, choose_tile([_TILE], tile), (atom, atom), p.dtype, alternatives=(_TILE,)
        )

    def division(self, g: Geometry, settings: Mapping[str, str]) -> tuple[str, int]:
        return "segments", count_setting(settings, "segments") or g.segments

    def divided(self, g: Geometry, knob: str, count: int) -> Steps:
        p, blocks = g.problem, count * g.problem.kv_heads
        records = (count * g.tile.rows + p.tokens * p.group) * p.kv_heads
        scratch = {
            "plan": blocks * _SPLITS_PER_BLOCK * _SPLIT_TILE_BYTES,
            "partials": records * partial_record_bytes(p),
        }
        return (_attend(g, count), _merge(g, count)), scratch


def _attend(g: Geometry, segments: int) -> Launch:
    p = g.problem
    launch = MAPPED.launch(
        "wgmma_latent",
        {
            **tile_config(g),
            **result_config(g),
            **loader_config(p, g.tile),
            "kSharedBytes": g.shared_memory,
        },
        *attention_arguments(g, {*p.layouts, "plan", "partials"}, "out", segments),
        blocks=segments * p.kv_heads,
        threads=g.threads,
        shared_memory=g.shared_memory,
        outputs=tuple(p.outputs),
    )
    return dialect.with_maps(launch, cache_maps(p, g.tile.keys))


def _merge(g: Geometry, segments: int) -> Launch:
    p = g.problem
    reads = p.layouts.keys() & {"sinks", "k_scale", "v_scale"} | {"plan", "partials"}
    # Few requests have many parts each, which teams of lanes then share.
    parts, rows = segments // max(p.requests, 1), p.tokens * p.group // max(p.requests, 1)
    team, batch, quads = (4, 6, 1) if parts > min(rows, 32) else (1, 2 if rows > 32 else 3, 2)
    launch = HOPPER.launch(
        "latent_merge",
        {
            **SCRATCH_RECORDS,
            **result_config(g),
            "kValueSize": p.value_size,
            "kSplitTileBytes": _SPLIT_TILE_BYTES,
            "kResident": 2,
            "kTeam": team,
            "kBatch": batch,
            "kQuads": quads,
            "is_batch_invariant": False,
        },
        *attention_arguments(g, reads, "out", segments),
        blocks=segments * p.kv_heads * _SPLITS_PER_BLOCK,
        threads=_MERGE_THREADS,
        outputs=tuple(p.outputs),
    )
    return replace(launch, starts_early=True)


def _with_more_kv_heads(p: AttentionProblem) -> AttentionProblem:
    """A lone KV head is broadcast to one for each tile's worth of query heads.

    The blocks of a segment's KV heads run side by side, so all but one find the keys in L2.
    """
    copies = next(
        n for n in range(1, p.heads + 1) if p.heads % n == 0 and p.heads <= n * _TILE.rows
    )
    if p.kv_heads > 1 or copies == 1 or p.heads // copies < _TILE.rows // 2:
        return p
    given = dict(p.given)
    for name in ("k", "v"):
        x = given[name]
        shape, strides = (*x.shape[:-2], copies, x.shape[-1]), (*x.strides[:-2], 0, x.strides[-1])
        given[name] = replace(x, shape=shape, strides=strides)
    return replace(p, given=tuple(given.items()))
