"""`<plugin>.tiled`: launches of fused_gemm.h, for any `Gemm` at any strides, with no copy."""

from collections.abc import Callable, Mapping

from glasshost.kit.candidate import KitCandidate
from glasshost.kit.small_gemm import MAX_SIDE
from glasshost.kit.source import Dialect
from glasshost.kit.tiling import Tiling, depth_refusal
from glasshost.plugin import (
    GENERIC,
    GemmProblem,
    Recipe,
    Target,
)


class Tiled(KitCandidate[GemmProblem]):
    """It ranks just behind the vendor's library, or just ahead where `beats_library` says so."""

    short_name = "tiled"
    ops = frozenset({"gemm"})
    variants: tuple[str, ...] = ("units=plain",)

    def __init__(
        self, dialect: Dialect, beats_library: Callable[[GemmProblem, Target], bool] | None = None
    ) -> None:
        super().__init__(dialect)
        self._beats_library = beats_library

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if problem.has_no_products:
            return "there is nothing to multiply"
        if refusal := depth_refusal(problem):
            return refusal
        ahead = self._beats_library and self._beats_library(problem, target)
        return GENERIC - 1 if ahead else GENERIC + 1

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p = problem.with_row_major_out()
        # With fewer rows the small kernel would run, and only the plain units give its bits.
        like_small = p.numerics.batch_invariant and max(problem.n, problem.k) <= MAX_SIDE
        units = {"units": "plain"} if like_small else {}
        tiling = Tiling.choose(self.dialect, p, target, {**settings, **units})
        # Two such blocks fit on a core anyway. Unless it is told so, NVRTC spills as it adds c.
        resident = 2 if p.c and tiling.tile.is_crowded else 0
        step = tiling.launch("fused_gemm", {"kResident": resident})
        return Recipe(
            self.name, problem, (step,), details=tiling.details("fused"), knobs=tiling.knobs
        )
