"""A dispatched call: what is kept so that the next one like it only has to launch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from glasshost.arrays import HOST, Array, Buffer
from glasshost.arrays.library import ArrayLibrary
from glasshost.arrays.lookup import library_of, matcher_for
from glasshost.dispatch import trust
from glasshost.dispatch.index_checks import with_index_checks
from glasshost.dispatch.joining import Joined
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.plugins import DECLINED, registry
from glasshost.dispatch.resolve import resolve, with_reasons
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import is_checked, is_on_trial
from glasshost.errors import CompileError, DeviceError, UnsupportedError
from glasshost.ops import Problem
from glasshost.plugin import Declined, Device, Launcher, Recipe, Runner, Values


class Call:
    """It holds no array, and serves every op with the same traits whose operands `match`."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        self.problem, self.device = operands.problem_on(device.target), device
        # Set where addresses are not enough. It takes the arrays too, and returns the result.
        self.compute: Callable[[Sequence[Array], Values], Array] | None = None
        self.match = matcher_for(operands.op.unpack()[0])
        self.guard = operands.guard
        # The addresses that last passed the guard. Loops mostly reuse their buffers.
        self.guarded: Values = ()
        self._is_checked = is_checked()

        libraries = {name: known_library(array) for name, array in operands.arrays.items()}
        lead = libraries[operands.op.operands[0]]
        self.allocators = {
            name: lead.allocator(layout, device) for name, layout in self.problem.outputs.items()
        }
        self.new_result = next(iter(self.allocators.values()))
        self.address_of = lead.address
        self.mark_written = libraries["out"].mark_written if "out" in libraries else None
        self.current_stream = lead.stream_getter(device.place)

        prepared = _prepare(self.problem, device, selector, self.current_stream())
        self.source, self.recipe, self.runner = prepared
        self.execute = self._executor(self.runner)
        self.libraries = list(dict.fromkeys(libraries.values()))
        if device.place != HOST and len(self.libraries) > 1:
            self.execute = partial(_execute_joined, self.execute, Joined(device, self.libraries))

    def bind(self, operands: Operands, scratch: Buffer) -> Callable[[int], object]:
        """The launch on these very operands, results included, as a function of the stream."""
        return partial(self._executor(self.runner.owning(scratch)), operands.values())

    def note_declined(self, declined: Declined) -> None:
        _note_declined(self.problem, self.device, self.recipe.candidate, declined)

    def _executor(self, runner: Runner) -> Launcher:
        execute = registry().executor(self.recipe, runner)
        if self._is_checked:
            return with_index_checks(execute, self.problem, self.device)
        return execute


def known_library(array: Array) -> ArrayLibrary:
    library = library_of(array)
    assert library, "DLPack operands are borrowed before a Call is made"
    return library


def mark_each_written(arrays: tuple[Array, ...]) -> None:
    for array in arrays:
        if mark_written := known_library(array).mark_written:
            mark_written((array,))


def _prepare(
    problem: Problem, device: Device, selector: Selector, stream: int
) -> tuple[str, Recipe, Runner]:
    while True:
        decision = resolve(problem, device.target, device, selector)
        recipe = decision.recipe or _refuse(problem, device, selector, decision.refused)
        while True:
            try:
                return decision.source, recipe, _runner(recipe, device, stream)
            except Declined as declined:
                if recipe.fallback is None or selector.mismatch(recipe.fallback):
                    _note_declined(problem, device, recipe.candidate, declined)
                    break
                recipe = recipe.fallback


def _runner(recipe: Recipe, device: Device, stream: int) -> Runner:
    try:
        trust.establish(recipe, device, stream)
        return Runner(recipe, device, stream)
    except DeviceError as error:
        # Elsewhere a kernel's fault lasts, and the next candidate would fare no better.
        if not isinstance(error, CompileError) and not device.target.is_functional:
            raise
        raise trust.rejected(recipe, device, error) from None


def _note_declined(problem: Problem, device: Device, candidate: str, declined: Declined) -> None:
    DECLINED.remember((problem, device, candidate, is_on_trial()), f"declined: {declined}")


def _refuse(
    problem: Problem, device: Device, selector: Selector, refused: dict[str, str]
) -> NoReturn:
    who = f"{selector.prefix} does not take" if selector.prefix else "no candidate takes"
    reasons = {name: reason for name, reason in refused.items() if selector.names(name)}
    raise UnsupportedError(with_reasons(f"{who} {problem} on {device.name}:", reasons))


def _execute_joined(execute: Launcher, joined: Joined, values: Values, stream: int) -> None:
    joined(partial(execute, values))
