"""Without a receipt, a kernel must get a known answer right before it gets a user's data."""

import threading
import warnings
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from glasshost.dispatch.plugins import CALLS, registry
from glasshost.dispatch.receipts import has_receipt
from glasshost.dispatch.settings import is_on_trial, on_trial
from glasshost.errors import DeviceError
from glasshost.plugin import Declined, Device, Launch, Recipe, cached

_ADVICE = "`glasshost check --receipt` writes a report that helps to mend it"


@dataclass
class _Record:
    """What this process knows of one candidate's source on one device."""

    switched_off: str | None = None
    has_warned: bool = False
    tried: set[tuple[str, ...]] = field(default_factory=set)


class _Untestable(Exception):
    """The candidate refuses every miniature. That is no verdict, so it is not kept on disk."""


_records: WeakKeyDictionary[Device, dict[tuple[str, str], _Record]] = WeakKeyDictionary()
_testing = threading.RLock()


def _record(name: str, device: Device) -> _Record:
    subject = name, registry().candidates[name].source_hash()
    return _records.setdefault(device, {}).setdefault(subject, _Record())


def switched_off(name: str, device: Device) -> str | None:
    if is_on_trial() or device not in _records:
        return None
    return _record(name, device).switched_off


def establish(recipe: Recipe, device: Device, stream: int) -> None:
    """Test the recipe's kernels, unless they are trusted. Raises `Declined` if they fail."""
    candidate = registry().candidates[recipe.candidate]
    needless = device.trusted or is_on_trial() or recipe.problem.result.size == 0
    if needless or has_receipt(candidate, device.arch):
        return
    record, variant = _record(candidate.name, device), _variant(recipe)
    if variant not in record.tried:
        machine = (device.model, device.arch, device.driver, *map(device.version, candidate.needs))
        key = ("known answer", *machine, candidate.name, candidate.source_hash(), *variant)
        try:
            with _testing:
                fault = cached(key, lambda: _test(recipe, device, stream)).decode()
        except _Untestable:
            fault = ""
        if fault:
            record.switched_off = (
                f"switched off on {device.name}: a known answer was wrong ({fault})"
            )
            CALLS.clear()
            _warn_once(record, f"{candidate.name} is {record.switched_off}")
        record.tried.add(variant)
    if record.switched_off:
        raise Declined(record.switched_off)


def rejected(recipe: Recipe, device: Device, error: DeviceError) -> Declined:
    """One kernel did not compile, or did not run. On trial that is a failure, and stays one."""
    if is_on_trial():
        raise error
    _warn_once(_record(recipe.candidate, device), f"{recipe.candidate} is passed over: {error}")
    return Declined(str(error))


def _variant(recipe: Recipe) -> tuple[str, ...]:
    """Equal for recipes that run the same code."""
    kernels = [step.kernel.source for step in recipe.steps if isinstance(step, Launch)]
    return (recipe.problem.kind, str(dict(recipe.details)), *kernels)


def _test(recipe: Recipe, device: Device, stream: int) -> bytes:
    # Imported here because it runs ops itself, and most processes never need it.
    from glasshost.verify.known_answers import first_use_fault

    if device.is_capturing(stream):
        raise DeviceError(
            f"warm up first: {recipe.candidate} cannot test itself in a graph capture"
        )
    with on_trial():
        fault = first_use_fault(recipe, device)
    if fault is None:
        raise _Untestable
    return fault.encode()


def _warn_once(record: _Record, message: str) -> None:
    if not record.has_warned:
        record.has_warned = True
        warnings.warn(f"{message}\n{_ADVICE}", RuntimeWarning, stacklevel=2)
