"""Choosing the candidate for a problem, and keeping the reasons."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from glasshost.core.candidate import Candidate, Choice
from glasshost.core.device import Device
from glasshost.core.frame import Declined
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.dispatch.lookup import Found, table_at, tables_for
from glasshost.dispatch.plugins import DECLINED, HOOK_FAILED, describe, registry, remembered
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import is_under_test
from glasshost.dispatch.trust import switched_off
from glasshost.errors import OpError, UnsupportedError
from glasshost.tables import tuning_key

# By candidate: its priority, or its reason to refuse.
_Verdicts = dict[str, int | str]
# From a candidate's name to what keeps it from running, if anything does.
_Obstacles = Callable[[str], str | None]


@dataclass
class Decision:
    source: str
    recipe: Recipe | None = None
    refused: dict[str, str] = field(default_factory=dict)
    outranked: list[str] = field(default_factory=list)
    # The row that decided, if one did; and why others could not, by their places.
    row: Found | None = None
    skipped: dict[str, str] = field(default_factory=dict)


class _Measured(NamedTuple):
    """A row's winner, which is known to be able to run."""

    recipe: Recipe
    source: str
    found: Found


def resolve(
    problem: Problem,
    target: Target,
    device: Device | None,
    selector: Selector,
    obstacles: _Obstacles | None = None,
) -> Decision:
    """The winner's recipe, if there is one. With no device, every library is taken to be there."""
    plugins, obstacles = registry(), obstacles or partial(obstacle, problem=problem, device=device)
    decision = Decision("forced" if selector.prefix else "priority", refused=dict(plugins.failures))
    if selector.prefix and not any(map(selector.names, plugins.candidates)):
        known = ", ".join(sorted(plugins.candidates))
        summary = f"no candidate is named {selector.prefix!r}; there are {known}"
        raise UnsupportedError(with_reasons(summary, decision.refused))

    verdicts = _verdicts(problem, target, decision.refused)
    names = _ranked(problem, target, selector, verdicts, decision.refused)
    measured: dict[str, _Measured] = {}
    if not selector.prefix and not problem.numerics.batch_invariant:
        measured = _apply_tables(
            problem, target, device, obstacles, verdicts, names, decision.skipped
        )
    for name in names:
        if decision.recipe or not selector.names(name):
            decision.outranked.append(name)
        elif name in measured:
            decision.recipe, decision.source, decision.row = measured[name]
        else:
            try:
                decision.recipe = _dispatch(problem, target, obstacles, name, selector)
            except Declined as declined:
                decision.refused[name] = str(declined)
    for name in measured:  # It may have refused only for want of the row's settings.
        decision.refused.pop(name, None)
    return decision


def obstacle(name: str, problem: Problem, device: Device | None) -> str | None:
    """What keeps a willing candidate from running on this very device.

    Only the winner is asked, since finding out may mean loading a large library.
    """
    if device is None:
        return None
    # Hashing a problem takes microseconds, and mostly nothing has declined.
    declined = DECLINED.get((problem, device, name, is_under_test())) if DECLINED else None
    return lasting_obstacle(name, device) or declined


def lasting_obstacle(name: str, device: Device) -> str | None:
    """One that holds whatever the problem."""
    missing = filter(None, map(device.lacks, registry().candidates[name].needs))
    return switched_off(name, device) or next(missing, None)


def with_reasons(summary: str, reasons: dict[str, str]) -> str:
    return "\n  ".join(
        [summary, *(f"{name}: {reason}" for name, reason in sorted(reasons.items()))]
    )


def _apply_tables(
    problem: Problem,
    target: Target,
    device: Device | None,
    obstacles: _Obstacles,
    verdicts: _Verdicts,
    names: list[str],
    skipped: dict[str, str],
) -> dict[str, _Measured]:
    """Each table moves its winner ahead of those in `names` that it measured, and of no other."""
    measured = {}
    for source, path in tables_for(target):
        if not (table := table_at(source, path, target, skipped)).speaks_of(problem, target):
            continue
        failed: set[str] = set()
        for found in table.rows_for(tuning_key(problem), target, device, skipped):
            # Whether or not its winner can run, what it found wrong is the last resort.
            names.sort(key=found.row.rejected.__contains__)
            if found.row.winner in failed:
                continue
            try:
                recipe = _recipe_of(found.row.winner, problem, target, obstacles, verdicts)
            except Declined as declined:
                failed.add(found.row.winner)
                skipped[found.place] = str(declined)
                continue
            winner = recipe.candidate
            rivals = (i for i, name in enumerate(names) if found.row.decides_for(name))
            first = next(rivals, len(names))
            names[first:] = [winner, *(name for name in names[first:] if name != winner)]
            measured[winner] = _Measured(recipe, source, found)
            break
    return measured


def _recipe_of(
    winner: str, problem: Problem, target: Target, obstacles: _Obstacles, verdicts: _Verdicts
) -> Recipe:
    name, selector = _parsed_winner(winner)
    try:
        if reason := _candidates_for(problem.op, target)[1].get(name):
            raise Declined(reason)
        if isinstance(verdict := _verdict(name, problem, target, selector, verdicts), str):
            raise Declined(verdict)
        return _dispatch(problem, target, obstacles, name, selector)
    except Declined as declined:
        raise Declined(f"its winner, {winner}, refuses: {declined}") from None


@remembered
def _parsed_winner(winner: str) -> tuple[str, Selector]:
    try:
        selector = Selector.parse(winner)
    except OpError:
        raise Declined(f"its winner, {winner!r}, is not a selector") from None
    if not (name := next((x for x in registry().candidates if x.lower() == selector.prefix), None)):
        raise Declined(f"its winner, {selector.prefix}, is no installed candidate")
    return name, selector


def by_priority(
    problem: Problem, target: Target, selector: Selector, refused: dict[str, str]
) -> list[str]:
    """The willing candidates, best first. The others' reasons go into `refused`."""
    return _ranked(problem, target, selector, _verdicts(problem, target, refused), refused)


def _verdicts(problem: Problem, target: Target, failures: dict[str, str]) -> _Verdicts:
    """What the plugins answer, except where a candidate's declarations rule the problem out."""
    answers: dict[str, object] = {}
    for answer in registry().ask_each("supports", failures, problem=problem, target=target):
        answers.update(answer)
    # `Plugin.supports` has asked `excludes` already, but a plugin's own hook may not have.
    is_screened = _has_stock_supports()
    verdicts: _Verdicts = {}
    for name, candidate in _candidates_for(problem.op, target)[0].items():
        verdict = answers.get(name)
        if not (is_screened and verdict):
            verdict = candidate.excludes(problem, target) or verdict
        verdicts[name] = _valid(verdict)
    return verdicts


def _valid(verdict: object) -> int | str:
    if isinstance(verdict, (int, str)) and not isinstance(verdict, bool):
        return verdict
    return "its plugin gave no priority"


def _verdict(
    name: str, problem: Problem, target: Target, selector: Selector, verdicts: _Verdicts
) -> int | str:
    """A selector's settings may change a candidate's mind."""
    if selector.demands and selector.names(name):
        candidate = registry().candidates[name]
        if candidate.excludes(problem, target) is None:
            verdict = candidate.priority_under(problem, target, selector.demands)
            return verdicts[name] if verdict is None else _valid(verdict)
    return verdicts[name]


def _ranked(
    problem: Problem,
    target: Target,
    selector: Selector,
    verdicts: _Verdicts,
    refused: dict[str, str],
) -> list[str]:
    refused |= _candidates_for(problem.op, target)[1]
    if selector.demands:
        verdicts = {x: _verdict(x, problem, target, selector, verdicts) for x in verdicts}
    ranks = []
    for name, verdict in verdicts.items():
        if isinstance(verdict, str):
            refused[name] = verdict
        else:
            ranks.append((verdict, name))
    return [name for _, name in sorted(ranks)]


@remembered
def _has_stock_supports() -> bool:
    return registry().is_stock("supports")


@remembered
def _candidates_for(op: str, target: Target) -> tuple[dict[str, Candidate[Any]], dict[str, str]]:
    """Those of that op and platform; and why each of the many others refuses."""
    offered = registry().candidates
    reasons = {name: why for name, x in offered.items() if (why := x.mismatch(op, target))}
    return {name: x for name, x in offered.items() if name not in reasons}, reasons


def _dispatch(
    problem: Problem, target: Target, obstacles: _Obstacles, name: str, selector: Selector
) -> Recipe:
    if reason := obstacles(name):
        raise Declined(reason)
    choice = Choice(name, selector.demands)
    try:
        recipe = registry().hook.dispatch(problem=problem, target=target, candidate=choice)
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"its dispatch {HOOK_FAILED}: {describe(error)}") from error
    if not isinstance(recipe, Recipe) or recipe.candidate != name:
        raise Declined("its plugin gave no recipe under its name")
    if mismatch := selector.mismatch(recipe):
        raise Declined(mismatch)
    return recipe
