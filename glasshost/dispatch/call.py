"""A dispatched call: what is kept so that the next one like it only has to launch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Self

from glasshost.arrays import HOST, Array, Buffer, Layout
from glasshost.arrays.library import ArrayLibrary
from glasshost.arrays.lookup import library_of, matcher_for
from glasshost.core.device import Device
from glasshost.core.frame import Declined, Launcher, Values
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.runner import Runner
from glasshost.dispatch.checked import with_failure_checks, with_index_checks
from glasshost.dispatch.joining import Joined
from glasshost.dispatch.operands import Operands, OverlapGuard
from glasshost.dispatch.plugins import registry
from glasshost.dispatch.preparing import note_declined, prepare
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import is_checked

# Given an op's operands, their addresses and its scalars, it returns what `run` does.
Compute = Callable[[Sequence[Array], Values, Values], Array]


class Sized(NamedTuple):
    """What dispatch has made of the operands' shapes and strides."""

    layouts: Mapping[str, Layout]
    guard: OverlapGuard | None
    problem: Problem
    source: str
    recipe: Recipe


class Call(ABC):
    """It holds no array, and serves every op with the same key whose operands `match`."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        problem, self.device = operands.problem_on(device.target), device
        self.match = matcher_for(operands.unpacked[0])
        self._checks_failures = is_checked()
        self._checks_indices = self._checks_failures or not _reports_bad_indices(operands, device)

        self.libraries = list(dict.fromkeys(filter(None, operands.libraries.values())))
        self._lead = lead = known_library(operands.arrays[operands.names[0]])
        # What tells the written arrays' libraries of the write, if they care.
        self.mark_written = lead.mark_written if len(self.libraries) == 1 else _mark_each_written
        self.current_stream = lead.stream_getter(device.place)

        on_specs = partial(operands.op.replacing, operands.layouts)
        source, recipe, runner = prepare(on_specs, problem, device, selector, self.current_stream())
        sized = Sized(operands.layouts, operands.guard, problem, source, recipe)
        self._set_size(sized, runner)

    def resized(self, sized: Sized, runner: Runner) -> Self:
        """The call for other shapes and strides. The caller gives it its `match`."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._set_size(sized, runner)
        return other

    def _set_size(self, sized: Sized, runner: Runner) -> None:
        _, _, self.problem, self.source, self.recipe = sized
        self.runner = runner
        self.allocators = {
            name: self._lead.allocator(x, self.device) for name, x in self.problem.outputs.items()
        }
        self.compute = self._computation(sized, self._executor(runner))

    @abstractmethod
    def _computation(self, sized: Sized, execute: Launcher) -> Compute: ...

    @abstractmethod
    def bind(self, operands: Operands, scratch: Buffer) -> Launcher:
        """The launch on these very operands, results included, and on that scratch."""

    def note_declined(self, declined: Declined) -> None:
        note_declined(self.problem, self.device, self.recipe.candidate, declined)

    def _executor(self, runner: Runner) -> Launcher:
        execute = registry().executor(self.recipe, runner)
        if self._checks_failures:
            execute = with_failure_checks(execute, self.problem, self.device)
        if self._checks_indices:
            return with_index_checks(execute, self.problem, self.device)
        return execute


class InPlaceCall(Call):
    """On a device whose kernels write to addresses. It makes the results that are absent."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        op, place = operands.op, operands.names.index
        self._absent = {x: place(x) for x in op.results if x not in operands.arrays}
        given = [place(name) for name in operands.written if name in operands.arrays]
        # A slice, since one index would not give a sequence.
        self._pick_given = itemgetter(*given) if given[1:] else itemgetter(_only(given))
        self._pick_results = itemgetter(*map(place, op.results))
        super().__init__(operands, device, selector)

    def bind(self, operands: Operands, scratch: Buffer) -> Launcher:
        return self._executor(self.runner.owning(scratch))

    def _computation(self, sized: Sized, execute: Launcher) -> Compute:
        """A closure, since each attribute that it looked up would be a per cent of a small call."""
        if len(self.libraries) > 1 and self.device.place != HOST:
            execute = partial(_execute_joined, execute, Joined(self.device, self.libraries))
        guard, current_stream, address_of = sized.guard, self.current_stream, self._lead.address
        mark_written, pick_given, pick_results = (
            self.mark_written,
            self._pick_given,
            self._pick_results,
        )
        absent = [(index, self.allocators[name]) for name, index in self._absent.items()]
        # The addresses that last passed the guard. Loops mostly reuse their buffers.
        guarded: Values = ()

        def compute(arrays: Sequence[Array], addresses: Values, scalars: Values) -> Array:
            nonlocal guarded
            if guard:
                if addresses is not guarded:
                    guard.check(addresses)
                    guarded = addresses
                if mark_written:
                    mark_written(pick_given(arrays))
            if absent:
                arrays, completed = [*arrays], [*addresses]
                for index, allocate in absent:
                    arrays[index] = result = allocate()
                    completed[index] = address_of(result)
                addresses = tuple(completed)
            execute(addresses + scalars, current_stream())
            return pick_results(arrays)

        return compute


def _only(places: list[int]) -> slice:
    return slice(places[0], places[0] + 1) if places else slice(0)


def _reports_bad_indices(operands: Operands, device: Device) -> bool:
    """Whether its candidates do: by an error on the CPU, a flag on a GPU, and NaN if lazy."""
    return device.place == HOST or operands.is_lazy or device.has_error_flags


def known_library(array: Array) -> ArrayLibrary:
    library = library_of(array)
    assert library, "DLPack operands are borrowed before a Call is made"
    return library


def _mark_each_written(arrays: tuple[Array, ...]) -> None:
    for array in arrays:
        if mark_written := known_library(array).mark_written:
            mark_written((array,))


def _execute_joined(execute: Launcher, joined: Joined, values: Values, stream: int) -> None:
    joined(partial(execute, values))
