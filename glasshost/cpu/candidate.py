"""`cpu.numpy`, which takes every op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from glasshost.core.candidate import GENERIC, Candidate
from glasshost.core.fingerprint import fingerprint
from glasshost.core.numpy_step import CPU_CANDIDATE
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.dispatch.plugins import registry, remembered


class Numpy(Candidate[Any]):
    name = CPU_CANDIDATE
    platform = "cpu"
    is_traceable = True

    @property
    def ops(self) -> frozenset[str]:  # type: ignore[override]
        return _ops()

    @property
    def features(self) -> frozenset[str]:  # type: ignore[override]
        return _features()

    def source_hash(self) -> str:
        return _source_hash(type(self))

    def excludes(self, problem: Any, target: Target) -> str | None:
        if reason := super().excludes(problem, target):
            return reason
        unknown = problem.features - registry().definitions[problem.op].features
        return f"does not handle {', '.join(sorted(unknown))}" if unknown else None

    def priority(self, problem: Any, target: Target) -> int | str:
        return GENERIC

    def recipe(self, problem: Any, target: Target, settings: Mapping[str, str]) -> Recipe:
        recipe: Recipe = registry().definitions[problem.op].cpu(problem)
        return recipe if recipe.candidate == self.name else replace(recipe, candidate=self.name)


@remembered
def _source_hash(kind: type) -> str:
    return fingerprint([kind, *((x.op, x.cpu) for x in registry().definitions.values())])


@remembered
def _ops() -> frozenset[str]:
    return frozenset(registry().definitions)


@remembered
def _features() -> frozenset[str]:
    return frozenset().union(*(x.features for x in registry().definitions.values()))
