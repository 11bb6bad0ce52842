"""Receipts: records of the conformance suite's results on real hardware, which plugins ship."""

import json
import warnings
from functools import cache
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

from glasshost.core.candidate import Candidate
from glasshost.core.plugin import VendorPlugin
from glasshost.core.runner import Runner
from glasshost.dispatch.plugins import registry, remembered

FORMAT = 1
# What `parse_receipt` raises for a file that is not a receipt.
UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class Result(NamedTuple):
    """How one version of a candidate fared on one architecture."""

    arch: str
    candidate: str
    source: str
    passed_any: bool
    failed_any: bool


def candidate_fingerprint(candidate: Candidate[Any]) -> str:
    """The default `Candidate.source_hash`."""
    from glasshost.core.fingerprint import fingerprint

    return fingerprint(*fingerprinted(candidate))


def fingerprinted(candidate: Candidate[Any]) -> tuple[object, object]:
    """The candidate with the ops that make its problems, and the runtime that launches it."""
    from glasshost.core.fingerprint import attributes

    state = {k: x for k, x in attributes(candidate).items() if k not in ("receipts", "table")}
    definitions = registry().definitions
    ops = [definitions[name].op for name in sorted(candidate.ops) if name in definitions]
    vendors = [x for x in registry().get_plugins() if isinstance(x, VendorPlugin)]
    finders = frozenset(x._find_devices for x in vendors if x._platform == candidate.platform)
    return (type(candidate), state, ops), (Runner, finders)


def has_receipt(candidate: Candidate[Any], arch: str) -> bool:
    """Whether this very source of the candidate has passed on that architecture, and not failed."""
    results = current_results(candidate, arch)
    return any(x.passed_any for x in results) and not any(x.failed_any for x in results)


def current_results(candidate: Candidate[Any], arch: str) -> list[Result]:
    """What its plugin's receipts say of the candidate as it is now."""
    own = _results_in(candidate.receipts, arch, candidate.name)
    return [x for x in own if x.source == candidate.source_hash()]


@remembered
def _results_in(folder: Traversable | None, arch: str, candidate: str) -> list[Result]:
    """Dispatch asks at each new size, and listing the folder would be a good part of its time."""
    results = (result for file in _files_in(folder) for result in _read_results(file))
    return [x for x in results if (x.arch, x.candidate) == (arch, candidate)]


def shipped_results(candidate: Candidate[Any]) -> list[Result]:
    """Of all the receipts that its plugin ships, for all of that plugin's candidates."""
    return [result for file in shipped_files(candidate) for result in _read_results(file)]


def shipped_files(candidate: Candidate[Any]) -> list[Any]:
    return _files_in(candidate.receipts)


def _files_in(folder: Traversable | None) -> list[Any]:
    if folder is None or not folder.is_dir():
        return []
    return [x for x in folder.iterdir() if x.name.endswith(".json")]


def read_passes(file: Any) -> frozenset[tuple[str, str, str]]:
    """The (architecture, candidate, source hash) that a receipt's file vouches for."""
    return frozenset(x[:3] for x in _read_results(file) if x.passed_any and not x.failed_any)


def parse_receipt(data: bytes) -> tuple[dict[str, Any], list[Result]]:
    receipt = json.loads(data)  # From bytes, json sees to BOMs and UTF-16.
    if receipt["format"] != FORMAT:
        raise ValueError(f"its format is {receipt['format']!r}, and this glasshost reads {FORMAT}")
    return receipt, [
        Result(str(receipt["arch"]), name, str(x["source"]), x["passed"] > 0, x["failed"] != {})
        for name, x in receipt["candidates"].items()
    ]


@cache
def _read_results(file: Any) -> list[Result]:
    try:
        return parse_receipt(file.read_bytes())[1]
    except UNREADABLE as error:
        message = f"the receipt {file} is not used ({type(error).__name__}: {error})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return []
