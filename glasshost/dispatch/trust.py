"""Without a receipt, a kernel must get a known answer right before it gets a user's data."""

import math
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from glasshost.arrays import Layout
from glasshost.core.cache import cached
from glasshost.core.device import Device
from glasshost.core.error_flags import errors_deferred
from glasshost.core.fields import Setting
from glasshost.core.frame import Declined
from glasshost.core.kernel import Launch
from glasshost.core.op import Op
from glasshost.core.recipe import Recipe
from glasshost.core.runner import Dispatch, Runner
from glasshost.core.subproblem import Subproblem
from glasshost.dispatch.plugins import CALLS, registry
from glasshost.dispatch.receipts import has_receipt
from glasshost.dispatch.settings import is_under_test, under_test
from glasshost.errors import DeviceError

_ADVICE = "`glasshost check --receipt` writes a report that helps to mend it"
# A test's verdict is one of these, or else says what was wrong.
_PASSED, _REFUSED, _RAN_OTHER_CODE = "", "refused", "ran other code"
# Libraries choose by a size itself up to here, and by whether it divides by these powers of two.
_SMALL_SIZE, _DIVISORS = 32, range(8, 129)


class NoRoom(Declined):
    """Memory is too short for a test. That is no verdict, so it is not kept."""


@dataclass
class _Record:
    """What this process knows of one candidate's source on one device."""

    switched_off: str | None = None
    warned_of: set[str] = field(default_factory=set)
    verdicts: dict[tuple[str, ...], str] = field(default_factory=dict)


_records: WeakKeyDictionary[Device, dict[tuple[str, str], _Record]] = WeakKeyDictionary()
_testing = threading.RLock()
# During a small self-test: the recipes that were made ready for it.
_self_test_recipes: ContextVar[list[Recipe] | None] = ContextVar("glasshost.recipes", default=None)


def _record(name: str, device: Device) -> _Record:
    subject = name, registry().candidates[name].source_hash()
    records = _records.get(device) or _records.setdefault(device, {})
    return records.get(subject) or records.setdefault(subject, _Record())


def switched_off(name: str, device: Device) -> str | None:
    if is_under_test() or device not in _records:
        return None
    return _record(name, device).switched_off


def tested_runner(
    on_specs: Callable[[], Op], recipe: Recipe, device: Device, stream: int, dispatch: Dispatch
) -> Runner:
    """The recipe's runner, once it is trusted or has passed. Otherwise it raises `Declined`.

    `on_specs` makes the user's op on specs.
    """
    candidate, problem = registry().candidates[recipe.candidate], recipe.problem
    is_trusted = device.trusted and not candidate.is_always_tested
    if is_trusted or is_under_test() or problem.is_empty or has_receipt(candidate, device.arch):
        runner = Runner(recipe, device, stream, dispatch)
        if (recipes := _self_test_recipes.get()) is not None:
            recipes.append(recipe)
        return runner

    variant = (problem.kind, problem.numerics.precision, *_code(recipe))
    small = _verdict(recipe, device, stream, variant, lambda: _test_small(recipe, device))
    runner = Runner(recipe, device, stream, dispatch)
    if small == _PASSED and not candidate.is_vendor_code:
        return runner

    # A library's choice of code follows the sizes, so they stand in for it where it is not told.
    is_told = bool(runner.algorithms) and all(runner.algorithms)
    by_size = not is_told and (candidate.is_vendor_code or small == _REFUSED)
    choice = _size_classes(on_specs()) if by_size else runner.algorithms
    subject = ("at the real size", *variant, str(problem.dtypes), *choice)
    _verdict(
        recipe, device, stream, subject, lambda: _test_real_size(on_specs(), recipe, runner, device)
    )
    return runner


def rejected(recipe: Recipe, device: Device, error: DeviceError) -> Declined:
    """One kernel did not compile, or did not run. Under test that is a failure, and stays one."""
    if is_under_test():
        raise error
    message = f"{recipe.candidate} is passed over: {error}\n{_ADVICE}"
    _warn_once(_record(recipe.candidate, device), "a fault", message)
    return Declined(str(error))


def _verdict(
    recipe: Recipe, device: Device, stream: int, subject: tuple[str, ...], test: Callable[[], str]
) -> str:
    """From memory, from the disk or from `test`. A wrong answer raises `Declined`."""
    candidate = registry().candidates[recipe.candidate]
    record = _record(candidate.name, device)

    def run_test() -> bytes:
        if device.is_capturing(stream):
            raise DeviceError(
                f"warm up first: {candidate.name} cannot test itself in a graph capture"
            )
        with under_test(), errors_deferred():
            return test().encode()

    if subject not in record.verdicts and not record.switched_off:
        machine = (device.model, device.arch, device.driver, *map(device.version, candidate.needs))
        key = ("first use", *machine, candidate.name, candidate.source_hash(), *subject)
        with _testing:
            verdict = cached(key, run_test).decode()
        if verdict not in (_PASSED, _REFUSED, _RAN_OTHER_CODE):
            reason = f"switched off on {device.name}: a known answer was wrong ({verdict})"
            record.switched_off = reason
            CALLS.clear()
            _warn_once(record, "a fault", f"{candidate.name} is {reason}\n{_ADVICE}")
        record.verdicts[subject] = verdict
    if record.switched_off:
        raise Declined(record.switched_off)
    return record.verdicts[subject]


def _code(recipe: Recipe) -> tuple[str, ...]:
    """Equal for recipes that run the same code."""
    kernels = [step.kernel for step in recipe.steps if isinstance(step, Launch)]
    parts = (_wiring(step) for step in recipe.steps if isinstance(step, Subproblem))
    # A source is not joined to other text, since a new string would have to be hashed anew.
    texts = [text for x in kernels for text in (x.entry, x.source)]
    return (str(dict(recipe.details)), *texts, *parts)


def _wiring(step: Subproblem) -> str:
    """A subproblem without its sizes."""
    op = step.op
    settings = {x: getattr(op, x) for x, kind in op.kinds.items() if isinstance(kind, Setting)}
    specs = {name: (x.dtype, x.axis_order) for name, x in op.arrays().items()}
    return f"{op.name} {dict(step.names)} {settings} {specs}"


def _size_classes(op: Op) -> list[str]:
    """Equal for ops whose operands have the same order and alignment, and much the same sizes."""

    def size_class(n: int) -> tuple[int, int]:
        """Its two leading bits, and the power of two that divides it."""
        dropped = n.bit_length() - 2 if n > _SMALL_SIZE else 0
        divisor = math.gcd(n, _DIVISORS[-1])
        return n >> dropped << dropped, divisor if divisor in _DIVISORS else 1

    def layout_class(x: Layout) -> object:
        steps = [min(max(stride, -1), 2) for stride in x.strides]
        return list(map(size_class, x.shape)), x.axis_order, steps, x.is_contiguous, x.alignment

    return [f"{name} {layout_class(x)}" for name, x in op.arrays().items()]


def _test_small(recipe: Recipe, device: Device) -> str:
    ran: list[Recipe] = []
    token = _self_test_recipes.set(ran)
    try:
        fault = registry().self_tests.small(recipe, device)
    finally:
        _self_test_recipes.reset(token)
    if fault is None:
        return _REFUSED
    return fault or (_PASSED if ran and _code(ran[-1]) == _code(recipe) else _RAN_OTHER_CODE)


def _test_real_size(op: Op, recipe: Recipe, runner: Runner, device: Device) -> str:
    try:
        return registry().self_tests.real_size(op, recipe, runner, device)
    except MemoryError as error:
        reason = f"there is no room to test it at this size before its first use ({error})"
    message = f"{recipe.candidate} is passed over for {recipe.problem}: {reason}"
    _warn_once(_record(recipe.candidate, device), "memory", message)
    raise NoRoom(reason)


def _warn_once(record: _Record, topic: str, message: str) -> None:
    if topic not in record.warned_of:
        record.warned_of.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
