"""The three tiers: a thread, a group of lanes, or a block for each problem.

All do the same arithmetic in the same order, so they give the same values.
"""

from collections.abc import Mapping

from glasshost.core.candidate import GENERIC, SPECIALISED
from glasshost.core.frame import Declined
from glasshost.core.recipe import Recipe
from glasshost.core.symbols import traceable_cache
from glasshost.core.target import Target
from glasshost.kit.candidate import KitCandidate, count_setting
from glasshost.kit.source import Dialect
from glasshost.ops.linalg.formulas import FORMULAS
from glasshost.ops.linalg.kernels.forms import Form, staged_bytes
from glasshost.ops.linalg.problem import FEATURES, SmallProblems

# A warp of the thread tier may stage this share of a core's shared memory, or else so many bytes.
_CROWDED_SHARE, _UNCROWDED_BYTES = 0.2, 20 << 10
# A warp that stores more at once has too few others beside it that load meanwhile.
_MOST_RESULT_BYTES = 16 << 10


class _Tier(KitCandidate[SmallProblems]):
    ops = frozenset({*FORMULAS, "fused"})
    features = FEATURES
    tier: str
    # The setting that gives `Request.size`.
    knob: str | None = None

    def excludes(self, problem: SmallProblems, target: Target) -> str | None:  # type: ignore[override]
        return super().excludes(problem, target) or problem.past_limit

    def sizes(self, target: Target) -> list[int]:
        """The values that its knob may have."""
        return []

    def recipe(self, problem: SmallProblems, target: Target, settings: Mapping[str, str]) -> Recipe:
        # Every program lists the candidates, and only some need the generator.
        from glasshost.ops.linalg.kernels.index_checks import with_index_checks
        from glasshost.ops.linalg.kernels.launches import launches
        from glasshost.ops.linalg.kernels.tiers import Request, details_of, kernels_for

        if problem.is_empty:
            return Recipe(self.name, problem, (), details={"tier": self.tier})
        size, sizes = count_setting(settings, self.knob or ""), self.sizes(target)
        if size and size not in sizes:
            raise Declined(f"takes {', '.join(map(str, sizes))} {self.knob}, not {size}")
        registers = self.dialect.registers_per_thread
        gathered = tuple(map(problem.argument_names.index, problem.pools))
        graph = with_index_checks(problem.graph, gathered)
        request = Request(self.tier, graph, problem.dtype, _forms(problem), target, registers, size)
        if isinstance(kernels := kernels_for(request), str):
            raise Declined(kernels)
        steps, scratch = launches(self.dialect, problem, kernels, is_widest=self.tier == "block")
        details = details_of(request, kernels, len(problem.argument_names))
        knobs, alternatives = {}, {}
        if self.knob:
            knobs[self.knob] = used = max(getattr(x.arrangement, self.knob) for _, x in kernels)
            alternatives[self.knob] = [x for x in sizes if x in (used // 2, 2 * used)]
        return Recipe(self.name, problem, steps, scratch, details, knobs, alternatives=alternatives)


class ThreadTier(_Tier):
    short_name, tier, knob = "linalg_thread", "thread", "threads"

    def priority(self, problem: SmallProblems, target: Target) -> int | str:
        return GENERIC + 1 if _is_crowded(problem, target) else SPECIALISED

    def remark(self, problem: SmallProblems, target: Target) -> str | None:
        if _is_crowded(problem, target):
            return "with a thread for each problem, too few warps would fit in shared memory"
        return None

    def sizes(self, target: Target) -> list[int]:
        return [x for x in (32, 64, 128, 256) if x >= target.warp_size]


class LanesTier(_Tier):
    short_name, tier, knob = "linalg_lanes", "lanes", "lanes"

    def priority(self, problem: SmallProblems, target: Target) -> int | str:
        return GENERIC

    def sizes(self, target: Target) -> list[int]:
        return [x for x in (2, 4, 8, 16, 32, 64) if x <= target.warp_size]


class BlockTier(_Tier):
    short_name, tier = "linalg_block", "block"

    def priority(self, problem: SmallProblems, target: Target) -> int | str:
        return GENERIC + 2


def portable(dialect: Dialect) -> list[_Tier]:
    return [ThreadTier(dialect), LanesTier(dialect), BlockTier(dialect)]


# The priority and the recipe both ask.
@traceable_cache(maxsize=1)
def _forms(p: SmallProblems) -> tuple[Form | None, ...]:
    """Of the arguments, the indices and the results."""
    batch, operands = p.merged
    forms = {name: Form.of(x, batch) for name, x in operands.items()}
    for number, (name, pool) in enumerate(p.pools.items()):
        forms[name] = Form.of_pool(pool.matrices, number)
        forms[pool.index_name] = forms[pool.index_name]._replace(gather=number)
    each = map(forms.get, (*p.argument_names, *p.index_layouts, *p.outputs))
    return tuple(x if x and x.rows * x.columns else None for x in each)


def _is_crowded(p: SmallProblems, target: Target) -> bool:
    inputs = len(p.argument_names) + len(p.pools)
    staged = target.warp_size * staged_bytes(forms := _forms(p), inputs, lanes=1)
    results = target.warp_size * staged_bytes(forms[inputs:], 0, lanes=1)
    limit = max(_CROWDED_SHARE * target.shared_memory, _UNCROWDED_BYTES)
    return staged > limit or results > _MOST_RESULT_BYTES
