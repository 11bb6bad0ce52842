"""`<plugin>.merge_attention`: launches of merge_attention.h."""

from collections.abc import Mapping

from glasshost.core.candidate import GENERIC
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit import arguments as pack
from glasshost.kit.candidate import KitCandidate
from glasshost.kit.sizes import ceil_div, next_power_of_two
from glasshost.kit.source import TYPES
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.attention.kernels.launch import MAX_COUNT, row_strides
from glasshost.ops.attention.kernels.tiles import head_run
from glasshost.ops.attention.problem import GPU_FEATURES, MergeProblem

_THREADS = 128
_VALUES, _LSES = ("a", "b", "out"), ("a_lse", "b_lse", "lse")


class Merger(KitCandidate[MergeProblem]):
    short_name = "merge_attention"
    ops = frozenset({"merge_attention"})
    features = GPU_FEATURES

    def priority(self, problem: MergeProblem, target: Target) -> int | str:
        fits = max(problem.layouts["lse"].size, problem.result.shape[-1]) <= MAX_COUNT
        return GENERIC if fits else "has too many heads, or too large a one, to count in 32 bits"

    def recipe(self, problem: MergeProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        x, rows = problem.layouts, problem.layouts["lse"].size
        tokens, heads, size = (1, 1, *problem.result.shape)[-3:]
        run = min(head_run(x[name]) for name in _VALUES)
        team = min(next_power_of_two(max(size // run, 1)), _THREADS)
        arrays = {
            name: (pack.writes if name in problem.outputs else pack.reads)(name, layout.dtype)
            for name, layout in problem.given
        }
        params: Fields = {
            **pack.int32s(rows=rows, tokens=tokens, heads=heads, size=size, team=team),
            **{name: pack.head_strides(x[name]) for name in _VALUES},
            **{name: row_strides(x[name]) for name in _LSES},
        }
        step = self.dialect.launch(
            f"{__package__}:merge_attention",
            {"In": TYPES[problem.dtype], "Out": TYPES[problem.result.dtype], "kRun": run},
            Struct("MergeArrays", arrays),
            Struct("MergeParams", params),
            blocks=ceil_div(rows * team, _THREADS),
            threads=_THREADS,
            outputs=tuple(problem.outputs),
        )
        return Recipe(self.name, problem, (step,))
