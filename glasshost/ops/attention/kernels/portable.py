"""The candidates that every platform gets."""

from typing import Any

from glasshost.core.candidate import Candidate
from glasshost.core.target import Target
from glasshost.kit.source import Dialect
from glasshost.ops.attention.kernels.candidates import Path, unified_attention
from glasshost.ops.attention.kernels.merge import Merger
from glasshost.ops.attention.kernels.write_cache import CacheWriter
from glasshost.ops.attention.problem import AttentionProblem

_FEW_KEYS = 512


def _select_path(problem: AttentionProblem, target: Target) -> Path:
    """For a platform with no rule of its own: only long decodes are split along their keys."""
    return "3d" if problem.max_q_len == 1 and problem.max_kv_len > _FEW_KEYS else "2d"


def candidates(dialect: Dialect) -> list[Candidate[Any]]:
    return [*unified_attention(dialect, _select_path), CacheWriter(dialect), Merger(dialect)]
