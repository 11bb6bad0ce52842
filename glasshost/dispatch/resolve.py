"""Choosing the candidate for a problem, and keeping the reasons."""

from dataclasses import dataclass, field

from glasshost.dispatch.plugins import DECLINED, Registry, describe, registry
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import is_on_trial
from glasshost.dispatch.trust import switched_off
from glasshost.errors import UnsupportedError
from glasshost.ops import Problem
from glasshost.plugin import Choice, Declined, Device, Recipe, Target


@dataclass
class Decision:
    source: str
    recipe: Recipe | None = None
    refused: dict[str, str] = field(default_factory=dict)
    outranked: list[str] = field(default_factory=list)


def resolve(
    problem: Problem, target: Target, device: Device | None, selector: Selector
) -> Decision:
    """The winner's recipe, if there is one. With no device, every library is taken to be there."""
    plugins = registry()
    decision = Decision("forced" if selector.prefix else "priority", refused=dict(plugins.failures))
    if not any(map(selector.names, plugins.candidates)):
        known = ", ".join(sorted(plugins.candidates))
        summary = f"no candidate is named {selector.prefix!r}; there are {known}"
        raise UnsupportedError(with_reasons(summary, decision.refused))

    for name in _by_priority(plugins, problem, target, selector, decision.refused):
        if decision.recipe or not selector.names(name):
            decision.outranked.append(name)
        elif reason := obstacle(name, problem, device):
            decision.refused[name] = reason
        else:
            try:
                decision.recipe = _dispatch(plugins, problem, target, name, selector)
            except Declined as declined:
                decision.refused[name] = str(declined)
    return decision


def obstacle(name: str, problem: Problem, device: Device | None) -> str | None:
    """What keeps a willing candidate from running on this very device.

    Only the winner is asked, since finding out may mean loading a large library.
    """
    if device is None:
        return None
    missing = filter(None, map(device.lacks, registry().candidates[name].needs))
    declined = DECLINED.get((problem, device, name, is_on_trial()))
    return switched_off(name, device) or declined or next(missing, None)


def with_reasons(summary: str, reasons: dict[str, str]) -> str:
    return "\n  ".join(
        [summary, *(f"{name}: {reason}" for name, reason in sorted(reasons.items()))]
    )


def _by_priority(
    plugins: Registry, problem: Problem, target: Target, selector: Selector, refused: dict[str, str]
) -> list[str]:
    verdicts: dict[str, object] = {}
    for answer in plugins.ask_each("supports", refused, problem=problem, target=target):
        verdicts.update(answer)
    ranks = {}
    for name, candidate in plugins.candidates.items():
        verdict: object = candidate.excludes(problem, target)
        if verdict is None and selector.demands and selector.names(name):
            verdict = candidate.priority_under(problem, target, selector.demands)
        if verdict is None:
            verdict = verdicts.get(name)
        if isinstance(verdict, int) and not isinstance(verdict, bool):
            ranks[name] = verdict
        else:
            refused[name] = verdict if isinstance(verdict, str) else "its plugin gave no priority"
    return sorted(ranks, key=lambda name: (ranks[name], name))


def _dispatch(
    plugins: Registry, problem: Problem, target: Target, name: str, selector: Selector
) -> Recipe:
    choice = Choice(name, selector.demands)
    try:
        recipe = plugins.hook.dispatch(problem=problem, target=target, candidate=choice)
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"its dispatch hook failed: {describe(error)}") from error
    if not isinstance(recipe, Recipe) or recipe.candidate != name:
        raise Declined("its plugin gave no recipe under its name")
    if mismatch := selector.mismatch(recipe):
        raise Declined(mismatch)
    return recipe
