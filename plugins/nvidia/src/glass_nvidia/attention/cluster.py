"""`nvidia.attention_cluster`: launches of attention_cluster.h."""

from collections.abc import Mapping
from dataclasses import replace

from glass_nvidia.attention.paths import select_path
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import HOPPER
from glass_nvidia.hopper.tensor_maps import ClusterLaunch
from glasshost.kit.candidate import count_setting
from glasshost.kit.sizes import next_power_of_two, round_up
from glasshost.ops.attention.kernels.candidates import AttentionCandidate, Cohort
from glasshost.ops.attention.kernels.launch import (
    Steps,
    attention_arguments,
    partial_record_bytes,
    result_config,
    tile_config,
)
from glasshost.ops.attention.kernels.splits import even_splits, is_decoding, visible_keys
from glasshost.ops.attention.kernels.tiles import LATENT_SIZE, Geometry
from glasshost.ops.attention.problem import GPU_FEATURES
from glasshost.plugin import AttentionProblem, Declined, Target

# CUDA promises no larger cluster.
_MOST_BLOCKS = 8
# A cluster's blocks must share a part of the chip, so they spread less evenly than others. With
# more keys each, that costs more than a second launch.
_MOST_KEYS = 512


def _blocks(p: AttentionProblem, target: Target) -> int:
    """A power of two, since those pack the chip best."""
    splits = even_splits(p, target) or 2
    return min(next_power_of_two(splits + 1) // 2, _MOST_BLOCKS)


class ClusterAttention(AttentionCandidate):
    def __init__(self) -> None:
        features = GPU_FEATURES - {"batch_invariant"}
        cohort = Cohort((dialect.ARCHITECTURE,), dialect.TYPES, features=features)
        super().__init__(HOPPER, select_path, "3d", algorithm="cluster", cohort=cohort)
        self.needs = (dialect.UNITS, *self.needs)

    def pays(self, problem: AttentionProblem, target: Target) -> bool:
        blocks = _blocks(problem, target)
        # Where a cluster is too small to fill the device, only short splits end soon enough.
        most = _MOST_KEYS if 2 * blocks >= (even_splits(problem, target) or 0) else _MOST_KEYS // 2
        is_short = visible_keys(problem) <= most * blocks
        return is_decoding(problem) and is_short and problem.head_size <= LATENT_SIZE

    def division(self, g: Geometry, settings: Mapping[str, str]) -> tuple[str, int]:
        blocks = count_setting(settings, "splits") or _blocks(g.problem, g.target)
        if blocks > _MOST_BLOCKS:
            raise Declined(f"has clusters of up to {_MOST_BLOCKS} blocks, not {blocks}")
        return "splits", blocks

    def divided(self, g: Geometry, knob: str, count: int) -> Steps:
        p, records = g.problem, round_up(g.tile.rows, count) * partial_record_bytes(g.problem)
        if records > g.target.shared_memory:
            raise Declined(f"has no room for the partial results of the tile {g.tile}")
        own = {"kTeam": 1, "kBatch": _MOST_BLOCKS, "kQuads": 1}
        launch = HOPPER.launch(
            "attention_cluster",
            {**tile_config(g), **result_config(g), **own},
            *attention_arguments(g, p.layouts, "out", count, has_plan=False),
            blocks=g.q_tiles * p.kv_heads * count,
            threads=g.threads,
            shared_memory=max(g.shared_memory, records),
        )
        return (ClusterLaunch(**vars(replace(launch, starts_early=True)), cluster=count),), {}
