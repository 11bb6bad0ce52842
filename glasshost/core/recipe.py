"""A recipe says, as pure data, how a candidate computes one problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from glasshost.core.device import Device
from glasshost.core.frame import Declined, Frame, Launcher
from glasshost.core.problem import Problem


class Step(Protocol):
    """A kernel launch or a library call."""

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        """Compile, or ask the library, but write nothing. It may raise `Declined`."""


@dataclass(frozen=True, eq=False)
class Recipe:
    candidate: str
    problem: Problem
    steps: tuple[Step, ...]
    # Bytes, by the name that steps use.
    scratch: Mapping[str, int] = field(default_factory=dict)
    # What was decided (tier, algorithm), apart from how it is tuned (tile, threads).
    details: Mapping[str, object] = field(default_factory=dict)
    knobs: Mapping[str, object] = field(default_factory=dict)
    # Every copy of an operand or of the result that the steps make, in words.
    copies: tuple[str, ...] = ()
    # The same candidate's next try, should a step decline. Few do, so it may be a function that
    # makes the recipe.
    fallback: "Recipe | Callable[[], Recipe] | None" = None
    # Values that the tuner should try, by knob.
    alternatives: Mapping[str, Sequence[object]] = field(default_factory=dict)

    def next_try(self) -> "Recipe | None":
        """The `fallback`, unless there is none or making it declines."""
        try:
            return self.fallback() if callable(self.fallback) else self.fallback
        except Declined:
            return None
