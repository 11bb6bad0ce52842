"""Going down the candidates until one is compiled, tested and ready to launch."""

from collections.abc import Callable
from typing import NoReturn

from glasshost.core.device import Device
from glasshost.core.frame import Declined
from glasshost.core.op import Op
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.runner import Dispatch, Runner
from glasshost.dispatch import trust
from glasshost.dispatch.plugins import DECLINED, registry
from glasshost.dispatch.resolve import resolve, with_reasons
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import is_under_test
from glasshost.errors import CompileError, DeviceError, LimitError, UnsupportedError


def prepare(
    on_specs: Callable[[], Op], problem: Problem, device: Device, selector: Selector, stream: int
) -> tuple[str, Recipe, Runner]:
    """What decided, the winner's recipe and its runner.

    `on_specs` makes the problem's op on specs, which only a first-use test needs.
    """
    short_of_memory: list[str] = []
    while True:
        decision = resolve(problem, device.target, device, selector)
        if (recipe := decision.recipe) is None:
            for candidate in short_of_memory:  # The caller may free some, and try again.
                DECLINED.pop((problem, device, candidate, is_under_test()), None)
            _refuse(problem, device, selector, decision.refused)
        while True:
            try:
                return decision.source, recipe, runner_for(on_specs, recipe, device, stream)
            except Declined as declined:
                if (fallback := recipe.next_try()) is None or selector.mismatch(fallback):
                    note_declined(problem, device, recipe.candidate, declined)
                    if isinstance(declined, trust.NoRoom):
                        short_of_memory.append(recipe.candidate)
                    break
                recipe = fallback


def dispatcher(recipe: Recipe, device: Device, stream: int) -> Dispatch:
    """For the recipe's subproblems."""

    def dispatch(op: Op) -> Runner:
        try:
            problem = op.problem(op.arrays(), recipe.problem.numerics)
            return prepare(lambda: op, problem, device, Selector(), stream)[2]
        except UnsupportedError as error:
            raise Declined(str(error)) from None

    return dispatch


def runner_for(on_specs: Callable[[], Op], recipe: Recipe, device: Device, stream: int) -> Runner:
    try:
        return trust.tested_runner(
            on_specs, recipe, device, stream, dispatcher(recipe, device, stream)
        )
    except DeviceError as error:
        # Elsewhere a kernel's fault lasts, and the next candidate would fare no better.
        if not isinstance(error, CompileError) and not device.target.is_functional:
            raise
        raise trust.rejected(recipe, device, error) from None


def note_declined(problem: Problem, device: Device, candidate: str, declined: Declined) -> None:
    DECLINED.remember((problem, device, candidate, is_under_test()), f"declined: {declined}")


def _refuse(
    problem: Problem, device: Device, selector: Selector, refused: dict[str, str]
) -> NoReturn:
    if problem.past_limit and not selector.prefix:
        raise LimitError(problem.past_limit)
    who = f"{selector.prefix} does not take" if selector.prefix else "no candidate takes"
    reasons = {name: reason for name, reason in refused.items() if selector.names(name)}
    # Candidates for other ops and platforms would bury the reasons that matter.
    offered = registry().candidates
    relevant = {
        name: reason
        for name, reason in reasons.items()
        if (x := offered.get(name)) is None
        or (problem.op in x.ops and x.platform == device.target.platform)
    }
    raise UnsupportedError(with_reasons(f"{who} {problem} on {device.name}:", relevant or reasons))
