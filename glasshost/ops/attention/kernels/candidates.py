"""The attention dispatcher. It decides the path, the candidate, the algorithm and the identity.

Tiles and segments are tuning knobs, which tiles.py decides.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from glasshost.core.candidate import GENERIC, SPECIALISED
from glasshost.core.kernel import Launch
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.candidate import KitCandidate, count_setting, counts_around
from glasshost.kit.sizes import ceil_div
from glasshost.kit.source import Dialect
from glasshost.ops.attention.kernels.launch import (
    INVARIANT_SPLIT,
    MAX_COUNT,
    MOST_PARTIAL_BYTES,
    Steps,
    most_keys,
    partial_record_bytes,
    planned_launches,
    scan_launch,
    split_launches,
    whole_launch,
    whole_scratch,
)
from glasshost.ops.attention.kernels.splits import even_splits, visible_keys
from glasshost.ops.attention.kernels.tiles import Geometry, choose_geometry, with_stages
from glasshost.ops.attention.problem import GPU_FEATURES, AttentionProblem

# "2d": a block sees all of its keys. "3d": the keys are split among blocks, then combined.
Path = Literal["2d", "3d"]
PathRule = Callable[[AttentionProblem, Target], Path]

_MAX_HEAD_SIZE, _MAX_VALUE_SIZE = 576, 512
# Pages, tokens and requests are counted in 32 bits, with a spare query tile for each request.
_MAX_REQUESTS = 2**29


@dataclass(frozen=True)
class Cohort:
    """The problems that a specialised candidate is for."""

    architectures: tuple[str, ...]
    dtypes: tuple[str, ...]
    # A pure predicate, and the same in words.
    has: Callable[[AttentionProblem], bool] = lambda problem: True
    description: str = "any problem"
    # What its kernels handle, beside its types; and why else they cannot take a problem at all.
    features: frozenset[str] = frozenset({"causal", "strided"})
    unsupported: Callable[[AttentionProblem], str | None] = lambda problem: None


class AttentionCandidate(KitCandidate[AttentionProblem]):
    """Generic, or with a cohort specialised: then override `geometry`, or `whole` too."""

    ops = frozenset({"attention", "paged_attention"})
    features = GPU_FEATURES

    def __init__(
        self,
        dialect: Dialect,
        rule: PathRule,
        path: Path,
        *,
        algorithm: str | None = None,
        spec_id: str | None = None,
        cohort: Cohort | None = None,
    ) -> None:
        self.rule, self.path, self.cohort = rule, path, cohort
        self.algorithm = algorithm or f"unified_{path}"
        self.spec_id = spec_id or self.algorithm
        self.short_name = f"attention_{self.spec_id}"
        self.variants: tuple[str, ...] = (f"path={path}",)
        if path == "3d" and not cohort:  # Few cases of the suite are long enough for a plan.
            self.variants += ("path=3d,segments=5",)
        super().__init__(dialect)

    def priority(self, problem: AttentionProblem, target: Target) -> int | str:
        return self.priority_under(problem, target, {})

    def priority_under(
        self, problem: AttentionProblem, target: Target, settings: Mapping[str, str]
    ) -> int | str:
        """The gates, in their order. A request's own errors were raised before any of them."""
        cohort = self.cohort
        if cohort and target.arch not in cohort.architectures:
            return f"runs on {' or '.join(cohort.architectures)}, not on {target.arch}"
        if cohort and problem.dtype not in cohort.dtypes:
            return f"takes {' or '.join(cohort.dtypes)}, not {problem.dtype}"
        for key, own in (("algorithm", self.algorithm), ("spec_id", self.spec_id)):
            if settings.get(key, own) != own:
                return f"has {key}={own}, not {settings[key]}"
        if reason := _beyond_the_kit(problem) or (cohort and cohort.unsupported(problem)):
            return reason
        if cohort and (unknown := problem.features - cohort.features - {problem.dtype}):
            return f"does not handle {', '.join(sorted(unknown))}"
        if cohort and not cohort.has(problem):
            return f"is for its cohort: {cohort.description}"
        if (path := self._path_for(problem, target, settings)) != self.path:
            return f"is on the {self.path} path, and this problem is on the {path} path"
        if not cohort:
            return GENERIC
        return SPECIALISED if self.pays(problem, target) else GENERIC + 1

    def pays(self, problem: AttentionProblem, target: Target) -> bool:
        """If not, a specialised candidate ranks behind the generic ones. It can be forced."""
        return True

    def _path_for(
        self, problem: AttentionProblem, target: Target, settings: Mapping[str, str]
    ) -> str:
        return settings.get("path") or (self.rule(problem, target) if problem.result.size else "2d")

    def geometry(self, problem: AttentionProblem, target: Target, tile: str | None) -> Geometry:
        return choose_geometry(problem, target, self.dialect, self.path == "3d", tile)

    def whole(self, geometry: Geometry) -> Launch:
        """The launch of the 2d path."""
        return whole_launch(self.dialect, geometry)

    def division(self, g: Geometry, settings: Mapping[str, str]) -> tuple[str, int]:
        """On the 3d path: the "segments" of a plan, or the "splits" of each query tile."""
        p, segments = g.problem, count_setting(settings, "segments")
        if splits := count_setting(settings, "splits"):
            return "splits", splits
        if p.numerics.batch_invariant:  # Where a plan's segments end depends on the whole batch.
            fitting = MOST_PARTIAL_BYTES // (p.tokens * p.heads * partial_record_bytes(p))
            wanted = ceil_div(min(visible_keys(p), most_keys(p)), INVARIANT_SPLIT) + bool(p.window)
            return "splits", max(min(wanted, fitting), 1)
        if not segments and (splits := even_splits(p, g.target)):
            return "splits", splits
        return "segments", segments or g.segments

    def divided(self, g: Geometry, knob: str, count: int) -> Steps:
        """The launches of the 3d path."""
        return (split_launches if knob == "splits" else planned_launches)(self.dialect, g, count)

    def details(self, problem: AttentionProblem) -> dict[str, object]:
        return {
            "path": self.path,
            "algorithm": self.algorithm,
            "spec_id": self.spec_id,
            "identity": (self.path, problem.head_size, problem.page_size),
        }

    def recipe(
        self, problem: AttentionProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        details = self.details(problem)
        if not problem.result.size:
            return Recipe(self.name, problem, (), details=details)
        g = self.geometry(problem, target, settings.get("tile"))
        knob, count = ("splits", 1) if self.path == "2d" else self.division(g, settings)
        g = with_stages(g, count if knob == "splits" else None, count_setting(settings, "stages"))
        knobs = {"tile": str(g.tile), "threads": g.threads, "stages": g.tile.stages}
        others: dict[str, Sequence[object]] = {"tile": g.alternatives}
        steps: tuple[Launch, ...]
        if self.path == "2d":
            steps, scratch = (self.whole(g),), whole_scratch(problem)
        else:
            knobs[knob], others[knob] = count, counts_around(count)
            steps, scratch = self.divided(g, knob, count)
        scan, summaries = scan_launch(self.dialect, g)
        steps, scratch = (*scan, *steps), {**summaries, **scratch}
        return Recipe(self.name, problem, steps, scratch, details, knobs, alternatives=others)


def unified_attention(dialect: Dialect, rule: PathRule) -> list[AttentionCandidate]:
    """The two generic candidates. `rule` says which of them takes a problem."""
    return [AttentionCandidate(dialect, rule, "2d"), AttentionCandidate(dialect, rule, "3d")]


def _beyond_the_kit(p: AttentionProblem) -> str | None:
    if p.head_size > _MAX_HEAD_SIZE:
        return f"takes heads of up to {_MAX_HEAD_SIZE} elements, not {p.head_size}"
    if p.value_size > _MAX_VALUE_SIZE:
        return f"takes values of up to {_MAX_VALUE_SIZE} elements, not {p.value_size}"
    counts = p.tokens * p.heads, most_keys(p), *p.layouts["k"].shape[:2]
    if max(counts) > MAX_COUNT or p.requests > _MAX_REQUESTS:
        return "has too many rows, keys, pages or requests to count in 32 bits"
    return None
