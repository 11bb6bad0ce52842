"""Every case against every candidate that claims it."""

import importlib
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

from glasshost.core.definition import distinct_parts
from glasshost.core.device import Device
from glasshost.dispatch import candidates, find_device, options
from glasshost.dispatch.plugins import registry
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import under_test
from glasshost.errors import Error, OpError, UnsupportedError
from glasshost.verify.oracle import Reference
from glasshost.verify.trial import FUNCTIONAL_LIBRARIES, LIBRARIES, Case, Inexpressible, Trial

AUTOMATIC = "automatic"


@dataclass
class Tally:
    """How one candidate, or automatic dispatch, fared."""

    passed: int = 0
    refused: int = 0
    # What was wrong, by case.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def claimed(self) -> int:
        return self.passed + len(self.failed)


@dataclass
class Report:
    device: str
    model: str
    arch: str
    arrays: str
    cases: int
    tallies: dict[str, Tally]
    # Why a case could not be set up, by case.
    skipped: dict[str, str] = field(default_factory=dict)
    # Each candidate's hash as the run began, so that an edit meanwhile earns no receipt.
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Nothing failed, and something was checked."""
        tallies = self.tallies.values()
        return any(x.passed for x in tallies) and not any(x.failed for x in tallies)

    def add(self, other: "Report") -> None:
        """Take in the results of other cases, from the same device and candidates."""
        if other.sources != self.sources:
            raise Error("a candidate's source changed during the check; run it again")
        self.cases += other.cases
        self.skipped |= other.skipped
        for name, tally in other.tallies.items():
            self.tallies[name].passed += tally.passed
            self.tallies[name].refused += tally.refused
            self.tallies[name].failed |= tally.failed

    def to_dict(self) -> dict[str, Any]:
        report = asdict(self)
        for name, tally in self.tallies.items():
            report["tallies"][name]["claimed"] = tally.claimed
        return {**report, "ok": self.ok}


def cases(*, huge: bool = True) -> list[Case]:
    """Those of every op that is installed."""
    definitions, found = registry().definitions.values(), []
    for source in distinct_parts(definitions, "cases"):
        first, *others = (x.name for x in definitions if x.cases == source)
        found += [x if x.op else x._replace(op=first, other_ops=tuple(others)) for x in source()]
    return [case for case in found if huge or not case.huge]


def check(
    device: str | Device = "auto",
    *,
    candidate: str | None = None,
    arrays: str = "glasshost",
    only: Sequence[Case] | None = None,
    variants: bool = True,
    progress: Callable[[], object] = lambda: None,
) -> Report:
    """Run the conformance suite, or `only` some cases, on one device.

    By default that is automatic dispatch, which may refuse nothing, and then every candidate in
    each of its `variants`. `candidate` narrows it to a plugin, a candidate or a selector.
    """
    found = find_device(device)
    _require_library(arrays, found)
    chosen = cases() if only is None else only
    tallies = {name: Tally() for name in _selectors(found, candidate, variants)}
    report = Report(found.name, found.model, found.arch, arrays, len(chosen), tallies)
    report.sources = {x.name: x.source_hash() for x in candidates() if x.name in tallies}

    def attempt(case: Case) -> dict[str, Exception | None]:
        outcomes: dict[str, Exception | None] = {}
        references: dict[Hashable, Reference] = {}
        winner = None
        for name in tallies:
            if name == winner:  # Forcing it would repeat the launches that have just passed.
                outcomes[name] = None
                continue
            trial = Trial(case, found, None if name == AUTOMATIC else name, arrays, references)
            outcomes[name] = _attempt(case, trial, name)
            if name == AUTOMATIC and outcomes[name] is None:
                winner = trial.sole_winner
        return outcomes

    # Most of the time goes on compiling, which releases the GIL.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        for case, outcomes in zip(chosen, pool.map(attempt, chosen), strict=True):
            for name, outcome in outcomes.items():
                _record(report, case, name, outcome)
            progress()
    finally:
        pool.shutdown(cancel_futures=True)
    return report


def _require_library(arrays: str, device: Device) -> None:
    known = FUNCTIONAL_LIBRARIES if device.target.is_functional else LIBRARIES
    if arrays not in known:
        raise OpError(f"arrays: expected one of {', '.join(known)}; got {arrays!r}")
    try:
        importlib.import_module(arrays)
    except ImportError as error:
        raise OpError(f"arrays: {arrays} cannot be imported ({error})") from None


def _selectors(device: Device, candidate: str | None, variants: bool) -> list[str]:
    selector = Selector.parse(candidate)
    here = [x for x in candidates() if x.platform == device.place.platform]
    if not (named := [x for x in here if selector.names(x.name)]):
        known = ", ".join(x.name for x in here)
        raise OpError(f"candidate: {device.name} has none named {candidate!r}; it has {known}")
    if candidate and selector.settings:
        return [candidate]
    forced = [
        name for x in named for name in (x.name, *(f"{x.name}:{v}" for v in x.variants if variants))
    ]
    return forced if candidate else [AUTOMATIC, *forced]


def _attempt(case: Case, trial: Trial, selector: str) -> Exception | None:
    device, ops = trial.device, {case.op, *case.other_ops}
    here = (x for x in candidates() if x.platform == device.place.platform)
    able = [x.name for x in here if ops & x.ops or not case.op]
    if not able:
        return Inexpressible(f"no candidate computes {case.op} on {device.name}")
    if selector != AUTOMATIC and not any(map(Selector.parse(selector).names, able)):
        return UnsupportedError(f"does not compute {case.op}")  # Before any array is made.
    try:
        with options(precision="exact", batch_invariant=False, checked=False), under_test():
            case.check(trial)
    except Exception as error:
        return error.with_traceback(None)  # The traceback would keep the arrays alive.
    return None


def _record(report: Report, case: Case, selector: str, outcome: Exception | None) -> None:
    tally = report.tallies[selector]
    if outcome is None:
        tally.passed += 1
    elif isinstance(outcome, Inexpressible):
        report.skipped[case.name] = str(outcome)
    elif isinstance(outcome, UnsupportedError) and selector != AUTOMATIC:
        tally.refused += 1
    else:
        tally.failed[case.name] = f"{type(outcome).__name__}: {outcome}"
