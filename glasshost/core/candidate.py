"""A candidate is one way to compute some problems."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from importlib.resources.abc import Traversable
from pkgutil import resolve_name
from typing import Generic, NamedTuple, TypeVar

from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target

P = TypeVar("P", bound=Problem)

SPECIALISED = 5
GENERIC = 10


class Choice(NamedTuple):
    """A candidate's name, and what a selector asked of it: `nvidia.simt:tier=warp`."""

    name: str
    settings: Mapping[str, str]


class Candidate(ABC, Generic[P]):
    # "<plugin>.<name>"
    name: str
    platform: str
    ops: frozenset[str]
    # A problem with any other feature is refused, so that a new feature is never ignored.
    features: frozenset[str]
    # Libraries to ask `Device.lacks` about.
    needs: tuple[str, ...] = ()
    # Selector settings, such as "tier=warp", for the conformance suite and the tuner to force.
    variants: tuple[str, ...] = ()
    # The folder of receipts that its plugin ships, if any.
    receipts: Traversable | None = None
    # The tuning table that its plugin ships, if any. The file need not exist yet.
    table: Traversable | None = None
    # A vendor's code must win a measurement by a wider margin, and is tested at the real size.
    is_vendor_code = False
    # It gets a first-use test even on a trusted device, as code that is compiled there must.
    is_always_tested = False
    # Its answers depend on nothing but their arguments, so dispatch may trace it with symbols for
    # the sizes that vary, and replay that for new sizes instead of asking.
    is_traceable = False
    # If it is off by default: the environment variable that turns it on when set to 1.
    enabled_by: str | None = None

    @property
    def is_off(self) -> bool:
        return self.enabled_by is not None and os.environ.get(self.enabled_by) != "1"

    def source_hash(self) -> str:
        """Changes when the code that it runs does, so that old receipts and verdicts lapse."""
        return self._source_hash

    @cached_property
    def _source_hash(self) -> str:
        # Only the registry knows which plugin launches its kernels.
        found: str = resolve_name("glasshost.dispatch.receipts:candidate_fingerprint")(self)
        return found

    def mismatch(self, op: str, target: Target) -> str | None:
        if target.platform != self.platform:
            return f"runs on {self.platform} devices, not on {target.arch}"
        return None if op in self.ops else f"does not compute {op}"

    def excludes(self, problem: Problem, target: Target) -> str | None:
        """Why the declarations above rule the problem out, if they do."""
        if reason := self.mismatch(problem.op, target):
            return reason
        if self.is_off:
            return f"is off by default; set {self.enabled_by}=1 to turn it on"
        if not target.has_types_of(problem):
            return f"{target.platform} devices have no float64; use float32, or the CPU"
        if unknown := problem.features - self.features:
            return f"does not handle {', '.join(sorted(unknown))}"
        return None

    @abstractmethod
    def priority(self, problem: P, target: Target) -> int | str:
        """A priority (the lowest number wins), or the reason to refuse."""

    def priority_under(
        self, problem: P, target: Target, settings: Mapping[str, str]
    ) -> int | str | None:
        """The same when a selector with settings names it, or None if they make no difference."""
        return None

    def remark(self, problem: P, target: Target) -> str | None:
        """For `explain`: why it gave that priority, where a reader would wonder."""
        return None

    @abstractmethod
    def recipe(self, problem: P, target: Target, settings: Mapping[str, str]) -> Recipe:
        """How to compute the problem. It needs no GPU, and may raise `Declined`.

        `settings` is a user's text. Heed what you know and ignore the rest: the host refuses
        a recipe whose `details` and `knobs` do not show every setting.
        """

    def __repr__(self) -> str:
        return f"<Candidate {self.name}>"
