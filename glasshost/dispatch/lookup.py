"""Finding the rows of the tuning tables that speak of a problem."""

import os
import warnings
from bisect import bisect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from glasshost.core.device import Device
from glasshost.core.problem import Problem, Sizes
from glasshost.core.target import Target
from glasshost.dispatch.discovery import find_target
from glasshost.dispatch.plugins import Memo, registry, remembered
from glasshost.dispatch.settings import local_table
from glasshost.tables import Row, Table, TableError, TuningKey, default_path, read_table
from glasshost.tables.key import Vocabulary, tuning_dtype

LOCAL, SHIPPED = "local table", "shipped table"


class Found(NamedTuple):
    row: Row
    # The file and the row's number, in words.
    place: str
    # Whether it measured this very form and these sides, whatever the batch.
    is_exact: bool


# Rows with their numbers, grouped by their distance from a form and fixed sizes, nearest first.
_Groups = list[tuple[tuple[bool, float], list[tuple[int, Row]]]]


class _Shortlist:
    """The rows that cover a problem's form and fixed sizes."""

    def __init__(self, groups: _Groups, misnamed: dict[str, str], growing: Iterable[str]) -> None:
        self._groups = groups
        # By place: the rows whose sizes have other names than the problem's.
        self.misnamed = misnamed
        # For each growing size: the values at which some row begins or ceases to cover it.
        rows = [row for _, members in groups for _, row in members]
        self._edges = [sorted({x for row in rows for x in row.edges(name)}) for name in growing]
        self._covering = Memo()

    def covering(self, growing: Sizes) -> _Groups:
        """Those that cover the growing sizes too. They are the same between any two edges."""
        cell = tuple(map(bisect, self._edges, growing.values()))
        found: _Groups | None = self._covering.get(cell)
        if found is None:
            found = [
                (distance, covering)
                for distance, rows in self._groups
                if (covering := [x for x in rows if x[1].apart(growing) is not None])
            ]
            self._covering.remember(cell, found)
        return found


def tables_for(target: Target) -> list[tuple[str, Path]]:
    """Each with what kind it is. The one that has the last word is last."""
    shipped = [(SHIPPED, path) for path in shipped_tables(target)]
    return [*shipped, (LOCAL, path)] if (path := local_table()) else shipped


def local_version() -> object:
    """Changes when the local table does."""
    version = _version(path) if (path := local_table()) else None
    return version and (path, version)


@remembered
def shipped_tables(target: Target) -> list[Path]:
    here = (x for x in registry().candidates.values() if x.platform == target.platform)
    return [Path(str(table)) for table in dict.fromkeys(x.table for x in here) if table]


class IndexedTable:
    """One version of a table's file."""

    def __init__(self, path: Path, table: Table) -> None:
        self._path, self._rows = path, table.rows
        self.faults = {self._place(number): fault for number, fault in table.faults.items()}
        self.architectures = {arch for arch, _, _ in table.rows}
        self._shortlists = Memo()

    def speaks_of(self, problem: Problem, target: Target) -> bool:
        """It costs much less than making the problem's key."""
        return bool(self._rows) and (target.arch, problem.op, tuning_dtype(problem)) in self._rows

    def rows_for(
        self, key: TuningKey, target: Target, device: Device | None, skipped: dict[str, str]
    ) -> Iterator[Found]:
        """The nearest first. What cannot be used gets a line in `skipped`."""
        shortlist = self._shortlist(target.arch, key)
        skipped |= shortlist.misnamed
        for distance, rows in shortlist.covering(key.growing):
            for number, row in sorted(rows, key=lambda x: x[1].apart(key.growing) or 0):
                if not (reason := _of_another_machine(row, target, device)):
                    yield Found(row, self._place(number), distance == (False, 0))
                elif reason not in skipped.values():  # A sweep has dozens that cover one problem.
                    skipped[self._place(number)] = reason

    def _shortlist(self, arch: str, key: TuningKey) -> _Shortlist:
        """It is the same for all the growing sizes, which are what changes from call to call."""
        subject = arch, key.op, key.dtype
        memo_key = subject, key.form, *key.fixed.items(), *key.growing
        found: _Shortlist | None = self._shortlists.get(memo_key)
        if found is None:
            names, fixed, misnamed = key.sizes.keys(), key._replace(growing={}), {}
            groups: dict[tuple[bool, float], list[tuple[int, Row]]] = {}
            for number, row in self._rows.get(subject, ()):
                if row.sizes.keys() != names:
                    misnamed[self._place(number)] = f"its sizes should be {', '.join(names)}"
                elif distance := row.distance(fixed):
                    groups.setdefault(distance[:2], []).append((number, row))
            found = _Shortlist(sorted(groups.items()), misnamed, key.growing)
            self._shortlists.remember(memo_key, found)
        return found

    def _place(self, number: int) -> str:
        return f"{self._path}, row {number}"


_EMPTY = IndexedTable(Path(), Table())


def table_at(source: str, path: Path, target: Target, skipped: dict[str, str]) -> IndexedTable:
    """What cannot be used of it gets a line in `skipped`."""
    table = _installed_table(path) if source == SHIPPED else _table(path)
    if isinstance(table, str):
        skipped[str(path)] = table
        return _EMPTY
    skipped |= table.faults
    for arch in table.architectures:
        if arch != target.arch and not find_target(arch, {}):
            skipped[f"{path}, rows for {arch!r}"] = "no installed plugin knows this architecture"
    return table


def _of_another_machine(row: Row, target: Target, device: Device | None) -> str | None:
    if row.cores != target.cores:
        return f"is for {row.cores} cores, and this device has {target.cores}"
    return "was measured on a mock" if row.mocked and not (device and device.mocked) else None


def _table(path: Path) -> IndexedTable | str:
    """Or why the file is not used. It is read again once it has changed."""
    if (version := _version(path)) is not None:
        return _read(path, version, _vocabulary())
    return "does not exist" if default_path() != path == local_table() else _EMPTY


def _version(path: Path) -> tuple[int, ...] | None:
    """None if there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


@remembered
def _installed_table(path: Path) -> IndexedTable | str:
    """A package's file does not change under us, and in a sandbox each look at it is slow."""
    return _table(path)


@remembered
def _vocabulary() -> Vocabulary:
    return Vocabulary.of(registry().definitions.values())


@lru_cache(maxsize=16)
def _read(path: Path, version: tuple[int, ...], vocabulary: Vocabulary) -> IndexedTable | str:
    try:
        table = read_table(path, vocabulary)
    except TableError as error:
        warnings.warn(f"a tuning table is not used: {error}", RuntimeWarning, stacklevel=2)
        return str(error).removeprefix(str(path)).lstrip(",: ")
    for number, fault in list(table.faults.items())[:1]:
        message = f"{path}, row {number} is not used: {fault}; `explain` lists all such rows"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return IndexedTable(path, table)
