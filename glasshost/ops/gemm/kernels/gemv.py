"""Launches of gemv.h."""

from collections.abc import Mapping
from typing import NamedTuple

from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.arguments import divisor, int64s
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, next_power_of_two
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE
from glasshost.ops.gemm.problem import GemmProblem

_SECTOR_BYTES = 32
# With this many on each SM there are enough loads in flight to keep the memory busy.
_THREADS_PER_SM = 768
# An SM holds at least this many.
_RESIDENT_THREADS = 1024
# With fewer 16-byte loads each, threads spend longer finding their rows than reading them.
_RUNS_PER_THREAD = 12
# A team of several warps needs so many for each thread to pay for its barriers.
_LONG_RUNS = 16
# Below this the launch costs more than the reading, however few threads do it.
_SMALL_BYTES = 4 << 20


class _Geometry(NamedTuple):
    column_major: bool
    # The elements in one load from a, and the rows that one team sums.
    vector: int
    rows: int
    teams: int
    threads: int
    # The most threads that may share a sum.
    largest_team: int


def _vector(x: Matrices) -> int:
    return x.line_alignment // x.itemsize if x.element_stride == 1 else 1


def _geometry(p: GemmProblem) -> _Geometry:
    column_major = p.a.column_major and p.k > 1
    vector = _vector(p.a) if column_major == p.a.column_major else 1
    rows, threads = (vector, 256) if column_major else (1, 128)
    # Down the columns, enough teams must stand side by side to read whole sectors.
    abreast = ceil_div(min(p.m, _SECTOR_BYTES // p.a.itemsize), rows) if column_major else 1
    teams = p.count * ceil_div(p.m, rows)
    return _Geometry(
        column_major, vector, rows, teams, threads, threads // next_power_of_two(abreast)
    )


def fills_device(p: GemmProblem, target: Target) -> bool:
    """A sum stays within one block, so a few very long rows leave most SMs idle."""
    geometry = _geometry(p)
    is_small = p.count * p.m * p.k * p.a.itemsize < _SMALL_BYTES
    return is_small or 2 * geometry.teams * geometry.largest_team >= target.cores * _THREADS_PER_SM


def gemv_recipe(
    name: str, dialect: Dialect, p: GemmProblem, target: Target, settings: Mapping[str, str]
) -> Recipe:
    geometry = _geometry(p)
    sizes = {"thread": 1, "warp": target.warp_size, "block": geometry.threads}
    team = sizes.get(settings.get("tier", "")) or _team(p, target, geometry)
    if p.numerics.batch_invariant:
        team = _invariant_team(p)
    teams = geometry.threads // team
    step = launch(
        dialect,
        f"{__package__}:gemv",
        p,
        {
            "kColumnMajor": geometry.column_major,
            "kVectorA": geometry.vector,
            "kUnroll": _unroll(p, geometry),
            "kVectorX": _vector(p.b),
        },
        blocks=ceil_div(geometry.teams, teams),
        threads=geometry.threads,
        shared_memory=geometry.threads * geometry.rows * max(p.a.itemsize, 4),
        params={
            **int64s(team=team, teams=teams),  # Powers of two.
            "by_across": divisor(teams if geometry.column_major else team),
        },
    )
    tier = next(tier for tier, size in sizes.items() if team <= size)
    return Recipe(
        name, p, (step,), details={"algorithm": "gemv", "tier": tier}, knobs={"team": team}
    )


def _unroll(p: GemmProblem, geometry: _Geometry) -> int:
    """The runs that a thread has in flight. With fewer, an SM holds more threads."""
    if geometry.column_major:
        return 2
    return 8 if p.batch and (p.a.itemsize != 4 or _runs(p) <= 8) else 4


def _runs(p: GemmProblem) -> int:
    return ceil_div(p.k * p.a.itemsize, VECTOR_BYTES)


def _team(p: GemmProblem, target: Target, geometry: _Geometry) -> int:
    """How many threads share one sum."""
    runs = _runs(p)
    if geometry.column_major:
        team = next_power_of_two(ceil_div(target.cores * _THREADS_PER_SM, geometry.teams))
        return min(team, next_power_of_two(runs), geometry.largest_team)
    # Two threads read a whole sector, which is worth it unless the row is very short.
    along_row = next_power_of_two(max(ceil_div(runs, _RUNS_PER_THREAD), 1 if runs <= 4 else 2))
    to_coalesce = min(along_row, target.warp_size)
    in_one_wave = _power_of_two_within(target.cores * _RESIDENT_THREADS // geometry.teams)
    if in_one_wave >= to_coalesce:
        team = min(in_one_wave, next_power_of_two(ceil_div(runs, 2)))
    else:  # The last wave leaves SMs idle, so long rows get larger teams, which end sooner.
        team = _power_of_two_within(runs // _LONG_RUNS)
    return min(max(team, to_coalesce), geometry.largest_team)


def _power_of_two_within(count: int) -> int:
    return next_power_of_two(count // 2 + 1)


def _invariant_team(p: GemmProblem) -> int:
    """From k alone; and one thread where fewer rows would get the small kernel, as it has."""
    return 1 if p.k <= MAX_SIDE else min(next_power_of_two(ceil_div(_runs(p), 4)), 32)
