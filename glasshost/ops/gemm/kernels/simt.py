"""`<plugin>.simt`: batches of small and medium GEMMs, tall ones with two tiny sides, and GEMV."""

from collections.abc import Callable, Mapping

from glasshost.core.candidate import GENERIC, SPECIALISED
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.elementwise import finish
from glasshost.ops.gemm.kernels.gemv import fills_device, gemv_recipe
from glasshost.ops.gemm.kernels.panels import LARGEST_SIDE, has_panels, panels_pay, panels_recipe
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE, TINY_SIDE, small_gemm_recipe
from glasshost.ops.gemm.kernels.tall import tall_recipe, with_long_rows
from glasshost.ops.gemm.problem import GemmProblem


class Simt(GemmCandidate[GemmProblem]):
    """A large GEMV ranks ahead of the vendor's library, unless `trails_library` says otherwise."""

    short_name = "simt"
    variants = ("tier=thread", "tier=warp", "tier=block")

    def __init__(
        self, dialect: Dialect, trails_library: Callable[[GemmProblem, Target], bool] | None = None
    ) -> None:
        super().__init__(dialect)
        self._trails_library = trails_library

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if is_small(problem) or problem.has_no_products or with_long_rows(problem):
            return SPECIALISED
        if problem.op == "gemv":
            trails = self._trails_library and self._trails_library(problem, target)
            return SPECIALISED if fills_device(problem, target) and not trails else GENERIC + 1
        if has_panels(problem):
            return SPECIALISED if panels_pay(self.dialect, problem, target) else GENERIC + 3
        return size_refusal(
            problem, f", or in a batch up to {LARGEST_SIDE} with m and n over {TINY_SIDE}"
        )

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        if problem.has_no_products:
            step = finish(self.dialect, problem, None)
            details = {"algorithm": "epilogue", "tier": "thread"}
            return Recipe(self.name, problem, (step,), details=details)
        staged = is_small(problem) and (problem.op == "gemm" or bool(problem.batch))
        larger = tall_recipe if with_long_rows(problem) else panels_recipe
        other = gemv_recipe if problem.op == "gemv" else larger
        build = small_gemm_recipe if staged else other
        return build(self.name, self.dialect, problem, target, settings)


def is_small(problem: GemmProblem) -> bool:
    return max(problem.m, problem.n, problem.k) <= MAX_SIDE


def size_refusal(problem: GemmProblem, exceptions: str = "") -> str:
    return f"takes sides up to {MAX_SIDE}{exceptions}; this is {problem.m}x{problem.n}x{problem.k}"
