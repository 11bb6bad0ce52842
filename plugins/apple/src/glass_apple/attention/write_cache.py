"""`apple.write_cache`: MLX's own operations, since a kernel of ours would copy the whole cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from glasshost.plugin import (
    ATTENTION_FEATURES,
    GENERIC,
    Candidate,
    Device,
    Frame,
    Launcher,
    Recipe,
    Target,
    WriteCacheProblem,
)


@dataclass(frozen=True)
class Scatter:
    """A recipe step that scatters the new tokens. MLX is imported when it is prepared."""

    problem: WriteCacheProblem

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        from glass_apple.attention.write_cache_ops import launcher

        return launcher(self.problem, frame)


class MlxWriteCache(Candidate[WriteCacheProblem]):
    name = "apple.write_cache"
    platform = "metal"
    ops = frozenset({"write_cache"})
    features = ATTENTION_FEATURES | {"value_size", "keys_alone"}
    needs = ("Metal",)
    receipts = files("glass_apple").joinpath("receipts")

    def priority(self, problem: WriteCacheProblem, target: Target) -> int | str:
        return GENERIC

    def recipe(
        self, problem: WriteCacheProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        return Recipe(self.name, problem, (Scatter(problem),), details={"algorithm": "scatter"})
