"""What the candidates that a plugin makes with the kit have in common."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TypeVar

from glasshost.core.candidate import Candidate
from glasshost.core.frame import Declined
from glasshost.core.problem import Problem
from glasshost.core.target import Target
from glasshost.kit.source import Dialect

P = TypeVar("P", bound=Problem)
T = TypeVar("T")


class KitCandidate(Candidate[P]):
    # Its name after the plugin's.
    short_name: str
    is_traceable = True

    def __init__(self, dialect: Dialect, *libraries: str) -> None:
        self.dialect = dialect
        self.name = f"{dialect.plugin}.{self.short_name}"
        self.platform = dialect.platform
        self.needs = (*libraries, dialect.compiler)
        self.receipts = _shipped(dialect.package, "receipts")
        self.table = _shipped(dialect.package, "tuning.json")
        self.is_vendor_code = bool(libraries)

    def excludes(self, problem: Problem, target: Target) -> str | None:
        return super().excludes(problem, target) or self.dialect.refusal(problem)


@cache
def _shipped(package: str, name: str) -> Traversable:
    return files(package).joinpath(name)


def choose_tile(ranked: Sequence[T], wanted: str | None) -> T:
    """The tile that a selector names, or else the first."""
    if not ranked:
        raise Declined("has no tile that fits")
    if named := [tile for tile in ranked if wanted in (None, str(tile))]:
        return named[0]
    raise Declined(f"has no tile {wanted} for it; it has {', '.join(map(str, ranked))}")


def count_setting(settings: Mapping[str, str], key: str) -> int | None:
    """A selector's number of parts, if it gives one."""
    if (text := settings.get(key)) is None:
        return None
    if not re.fullmatch("[1-9][0-9]{0,3}", text):
        raise Declined(f"takes from 1 to 9999 {key}, not {text}")
    return int(text)


def counts_around(count: int) -> list[int]:
    """Numbers of parts for the tuner to try."""
    return [max(count // 2, 1), 2 * count]
