"""`<plugin>.moe`: the two grouped products are dispatched as any others, on sorted rows."""

from collections.abc import Mapping

from glasshost.core.candidate import GENERIC
from glasshost.core.recipe import Recipe, Step
from glasshost.core.target import Target
from glasshost.kit.candidate import KitCandidate
from glasshost.kit.source import Dialect
from glasshost.ops.moe.kernels import launches
from glasshost.ops.moe.kernels.launches import PLACES, TOKENS
from glasshost.ops.moe.problem import MOE_FEATURES, MoeProblem
from glasshost.ops.moe.products import product_step, products_scratch


class ComposedMoe(KitCandidate[MoeProblem]):
    short_name = "moe"
    ops = frozenset({"moe"})
    features = MOE_FEATURES
    variants = ("routing=sorted",)

    def priority(self, problem: MoeProblem, target: Target) -> int | str:
        return launches.routing_refusal(problem) or GENERIC

    def recipe(self, problem: MoeProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, dialect = problem, self.dialect
        is_ranked = p.pairs <= launches.THREADS and settings.get("routing") != "sorted"
        scratch = products_scratch(p) | {PLACES: 4 * p.pairs}
        steps: list[Step] = []
        if is_ranked:
            steps.append(launches.rank(dialect, p))
        elif p.pairs:
            steps += launches.sort(dialect, p), launches.gather(dialect, p)
            scratch[TOKENS] = 4 * p.pairs
        if p.pairs and p.experts:
            if p.intermediate:
                steps += product_step(p, "w_in"), launches.activate(dialect, p)
            steps.append(product_step(p, "w_out"))
        total = launches.weighted_sum(dialect, p)
        return Recipe(
            self.name,
            p,
            (*steps, total),
            scratch,
            {"routing": "ranked" if is_ranked else "sorted"},
            copies=("x: gathered in the order of the experts",),
        )


def moe_candidates(dialect: Dialect) -> list[ComposedMoe]:
    return [ComposedMoe(dialect)]
