"""`<plugin>.deep`: products with a tiny result and a long k, batched or not."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.core.candidate import SPECIALISED
from glasshost.core.frame import Declined
from glasshost.core.kernel import Launch
from glasshost.core.matrices import Matrices
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.arguments import int64s
from glasshost.kit.candidate import count_setting, counts_around
from glasshost.kit.sizes import ceil_div, round_up
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE, TINY_SIDE
from glasshost.ops.gemm.kernels.splitk import partial_sums, sum_of_splits
from glasshost.ops.gemm.problem import GEMM_FEATURES, GemmProblem

_THREADS = 128
_TEAMS = 2, 4, 8, 16, 32, 64, _THREADS
# A smaller team reads less than whole sectors, which pays only where this one would have so few
# values of k for each thread.
_USUAL_TEAM, _SHALLOW_DEPTH = 8, 5
# The shared memory in which a block's teams add up their sums.
_SUM_BYTES = 20 << 10
# Adding up a team costs each thread as much as a few values of k.
_LEAST_DEPTH = 16
# With so many on each core there are enough loads in flight to keep the memory busy.
_BLOCKS_PER_CORE = 8


class Teams(NamedTuple):
    """How many threads share one result, in a kernel that is made of outer_products.h."""

    size: int

    @classmethod
    def for_depth(cls, k: int, settings: Mapping[str, str], idle_threads: int = 0) -> "Teams":
        """`idle_threads` is how many each result can have before the device is busy."""
        depths = {x: _LEAST_DEPTH if x > _USUAL_TEAM else _SHALLOW_DEPTH for x in _TEAMS}
        busy = (x for x, depth in depths.items() if x * depth <= k or x <= min(idle_threads, k))
        natural = max(busy, default=_TEAMS[0])
        if (size := count_setting(settings, "team") or natural) not in _TEAMS:
            raise Declined(f"has teams of {', '.join(map(str, _TEAMS))} threads, not of {size}")
        return cls(size)

    def launch(
        self, dialect: Dialect, name: str, p: GemmProblem, splits: int, **more: Any
    ) -> Launch:
        pitch = _THREADS + 2  # An odd number of pairs spreads the reads over the banks.
        row_bytes = p.n * pitch * ITEMSIZE[p.sum_dtype]
        rows = ceil_div(p.m, ceil_div(p.m, _SUM_BYTES // row_bytes))
        config = {
            "kM": p.m,
            "kN": p.n,
            "kPitch": pitch,
            "kRowsAtOnce": rows,
            "kIsSplit": splits > 1,
        }
        return launch(
            dialect,
            name,
            p,
            {**config, "kVectorA": _vector(p.a.T), "kVectorB": _vector(p.b)},
            blocks=ceil_div(p.count * splits * self.size, _THREADS),
            threads=_THREADS,
            shared_memory=rows * row_bytes,
            **more,
        )

    def recipe(self, name: str, problem: Problem, step: Launch) -> Recipe:
        others = {"team": [x for x in counts_around(self.size) if x in _TEAMS]}
        details, knobs = {"algorithm": "outer_products"}, {"team": self.size}
        return Recipe(name, problem, (step,), details=details, knobs=knobs, alternatives=others)


class Deep(GemmCandidate[GemmProblem]):
    short_name = "deep"
    ops = frozenset({"gemm"})
    # The order of the sums follows the sizes.
    features = GEMM_FEATURES - {"batch_invariant"}

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if (
            problem.has_no_products
            or problem.k <= MAX_SIDE
            or max(problem.m, problem.n) > TINY_SIDE
        ):
            return f"takes m and n up to {TINY_SIDE}, with a k over {MAX_SIDE}"
        return SPECIALISED

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, teams = problem, Teams.for_depth(problem.k, settings)
        to_fill = _BLOCKS_PER_CORE * target.cores * _THREADS // (p.count * teams.size)
        natural = max(min(to_fill, p.k // (teams.size * _LEAST_DEPTH)), 1)
        splits = count_setting(settings, "splits") or natural
        own, split_k = (
            partial_sums(p) if splits > 1 else p,
            round_up(ceil_div(p.k, splits), teams.size),
        )
        params = int64s(team=teams.size, splits=splits, split_k=split_k)
        step = teams.launch(
            self.dialect, f"{__package__}:deep_gemm", own, splits, params=params, untyped="sums"
        )
        recipe = teams.recipe(self.name, p, step)
        knobs = {**recipe.knobs, "splits": splits}
        others = {**recipe.alternatives, "splits": counts_around(splits)}
        if splits > 1:
            steps = step, sum_of_splits(self.dialect, p, own.out, splits)
            scratch = {"sums": p.count * splits * p.m * p.n * own.out.itemsize}
            recipe = replace(recipe, steps=steps, scratch=scratch)
        return replace(recipe, knobs=knobs, alternatives=others)


def _vector(x: Matrices) -> int:
    """The elements in the widest load along a row."""
    return math.gcd(x.columns, x.line_alignment // x.itemsize) if x.column_stride == 1 else 1
