"""`<plugin>.simt`: batches of small products, and GEMV at any size."""

from collections.abc import Mapping

from glasshost.kit.candidate import KitCandidate
from glasshost.kit.elementwise import finish
from glasshost.kit.gemv import fills_device, gemv_recipe
from glasshost.kit.small_gemm import MAX_SIDE, small_gemm_recipe
from glasshost.plugin import (
    GENERIC,
    SPECIALISED,
    GemmProblem,
    Recipe,
    Target,
)


class Simt(KitCandidate[GemmProblem]):
    short_name = "simt"
    variants = ("tier=thread", "tier=warp", "tier=block")

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if is_small(problem) or problem.has_no_products:
            return SPECIALISED
        if problem.op == "gemv":
            return SPECIALISED if fills_device(problem, target) else GENERIC + 1
        return size_refusal(problem)

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        if problem.has_no_products:
            step = finish(self.dialect, problem, None)
            details = {"algorithm": "epilogue", "tier": "thread"}
            return Recipe(self.name, problem, (step,), details=details)
        staged = is_small(problem) and (problem.op == "gemm" or bool(problem.batch))
        build = small_gemm_recipe if staged else gemv_recipe
        return build(self.name, self.dialect, problem, target, settings)


def is_small(problem: GemmProblem) -> bool:
    return max(problem.m, problem.n, problem.k) <= MAX_SIDE


def size_refusal(problem: GemmProblem) -> str:
    return f"takes sides up to {MAX_SIDE}; this is {problem.m}x{problem.n}x{problem.k}"
