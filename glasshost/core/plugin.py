"""The hooks, implemented over lists of candidates and of ops."""

from collections.abc import Callable, Iterable
from typing import Any

from glasshost.core.candidate import Candidate, Choice
from glasshost.core.definition import OpDefinition
from glasshost.core.device import Absent, Device
from glasshost.core.frame import Declined, Values
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.runner import Runner
from glasshost.core.target import Target
from glasshost.hookspecs import hookimpl


class Plugin:
    """Point an entry point of the group `glasshost` at an instance.

    Write `interface_version` as a literal: it says what the plugin was written for.
    """

    def __init__(
        self,
        candidates: Iterable[Candidate[Any]] = (),
        *,
        interface_version: int,
        ops: Iterable[OpDefinition] = (),
    ) -> None:
        self.interface_version = interface_version
        self._offer({candidate.name: candidate for candidate in candidates})
        self._definitions = list(ops)

    def _offer(self, candidates: dict[str, Candidate[Any]]) -> None:
        self._candidates = candidates
        self._by_subject: dict[tuple[str, str], list[tuple[str, Candidate[Any]]]] = {}

    def _candidates_for(self, op: str, platform: str) -> list[tuple[str, Candidate[Any]]]:
        if (found := self._by_subject.get((op, platform))) is None:
            offered = self._candidates.items()
            found = [(name, x) for name, x in offered if x.platform == platform and op in x.ops]
            self._by_subject[op, platform] = found
        return found

    @hookimpl
    def ops(self) -> Iterable[OpDefinition]:
        return self._definitions

    @hookimpl
    def candidates(self) -> Iterable[Candidate[Any]]:
        return self._candidates.values()

    @hookimpl
    def supports(self, problem: Problem, target: Target) -> dict[str, int | str]:
        verdicts: dict[str, int | str] = {}
        for name, candidate in self._candidates_for(problem.op, target.platform):
            try:
                verdicts[name] = candidate.excludes(problem, target) or candidate.priority(
                    problem, target
                )
            except Declined as declined:
                verdicts[name] = str(declined)
        return verdicts

    @hookimpl
    def dispatch(self, problem: Problem, target: Target, candidate: Choice) -> Recipe | None:
        if candidate.name not in self._candidates:
            return None
        return self._candidates[candidate.name].recipe(problem, target, candidate.settings)

    @hookimpl
    def execute(self, recipe: Recipe, runner: Runner, values: Values, stream: int) -> bool | None:
        if recipe.candidate not in self._candidates:
            return None
        runner.run(values, stream)
        return True


class VendorPlugin(Plugin):
    """A plugin that also brings a platform: its devices, and the architectures that it knows."""

    def __init__(
        self,
        platform: str,
        find_devices: Callable[[], Iterable[Device | Absent]],
        find_target: Callable[[str], Target | None],
        candidates: Iterable[Candidate[Any]],
        *,
        interface_version: int,
        dialect: Any = None,
    ) -> None:
        """With the kit's `dialect` for its platform, it gets every op's portable kernels."""
        super().__init__(candidates, interface_version=interface_version)
        self.dialect, self._own = dialect, self._candidates
        self._platform, self._find_devices, self._find_target = platform, find_devices, find_target

    def adopt(self, portable: Iterable[Candidate[Any]]) -> None:
        """Where it has a candidate of the same name, that one stays."""
        self._offer({x.name: x for x in portable} | self._own)

    @hookimpl
    def devices(self, platform: str | None) -> list[Device | Absent]:
        return list(self._find_devices()) if platform in (None, self._platform) else []

    @hookimpl
    def target(self, arch: str) -> Target | None:
        return self._find_target(arch)
