"""An op's arrays, inspected: where they are, what problem they make, and whether `out` is safe."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from glasshost.arrays import HOST, DeviceArray, Layout, Place, View
from glasshost.arrays.lookup import is_mlx, library_of, view_of
from glasshost.arrays.overlap import overlaps_itself, share_elements
from glasshost.core.device import Device
from glasshost.core.frame import Values
from glasshost.core.op import Op
from glasshost.core.problem import Problem
from glasshost.core.target import Target
from glasshost.dispatch.discovery import device_at, find_device
from glasshost.dispatch.plugins import definition_of
from glasshost.dispatch.settings import current_numerics
from glasshost.errors import OpError, UnsupportedError
from glasshost.records import record


@record
class OverlapGuard:
    """Checks what is written against the other operands. It needs only their addresses, so it
    serves cached calls too.
    """

    layouts: Mapping[str, Layout]
    # By written operand: the inputs that it may be, exactly.
    may_be: Mapping[str, tuple[str, ...]]
    # The places of a written operand and of another; the distances strictly between which the
    # other must start for their spans to meet; and their names.
    pairs: Sequence[tuple[int, int, int, int, tuple[str, str]]]

    @classmethod
    def of(cls, op: Op, layouts: Mapping[str, Layout], views: Mapping[str, View]) -> Self:
        may_be, index, pairs = {name: op.may_be(name) for name in op.written}, op.operands.index, []
        spans = {name: layouts[name].span for name in views if 0 not in layouts[name].shape}
        for written, (start, end) in spans.items():
            for other, (low, high) in spans.items() if written in may_be else ():
                if other != written and views[other].place == views[written].place:
                    distances = start - high, end - low
                    pairs.append((index(written), index(other), *distances, (written, other)))
        return cls(layouts, may_be, pairs)

    def check(self, values: Values) -> None:
        for written, other, nearest, farthest, names in self.pairs:
            if nearest < values[other] - values[written] < farthest:
                self._check_closely(*names, values[other] - values[written])

    def _check_closely(self, written: str, other: str, distance: int) -> None:
        ours, theirs = self.layouts[written], self.layouts[other]
        updatable = self.may_be[written]
        if other in updatable and distance == 0 and theirs.same_elements(ours):
            return
        if share_elements(ours, theirs, distance):
            allowed = f", or be exactly {' or '.join(updatable)}" if updatable else ""
            raise OpError(
                f"{written}: shares memory with {other}; it must be disjoint from it{allowed}"
            )


class Operands:
    """Everything is validated here, before any device is touched."""

    def __init__(self, op: Op, *, allow_specs: bool = False) -> None:
        if not isinstance(op, Op):
            raise OpError(f"op: expected an op; got {type(op).__name__}")
        self.definition = definition_of(op)
        self.op = op
        self.arrays = op.arrays()
        # Of all its operands, present or not, and of those that it writes.
        self.names, self.written = op.operands, op.written
        # None for an array that is known only through DLPack, and for a spec.
        self.libraries = {name: library_of(x) for name, x in self.arrays.items()}
        self.is_lazy = self._check_laziness()
        self.views: dict[str, View] = {}
        self.owners: dict[str, object] = {}
        self.layouts: dict[str, Layout] = {}
        for name, array in self.arrays.items():
            if allow_specs and isinstance(array, Layout):
                self.layouts[name] = array
            else:
                self.views[name], self.owners[name] = view_of(array, name)
                self.layouts[name] = self.views[name].layout
        self._validate_layouts()
        self.unpacked = op.unpack()
        _require_hashable(self.unpacked[1])
        if self.guard:
            self.guard.check(self.values())

    def resized(self, layouts: dict[str, Layout], settings: Mapping[str, int]) -> Self:
        """As if the op had those, and validated as far as that needs no addresses."""
        other = copy.copy(self)
        other.op, other.layouts = self.op.replacing({**layouts, **settings}), layouts
        other._validate_layouts()
        return other

    def _validate_layouts(self) -> None:
        self.problem = self.op.problem(self.layouts, current_numerics())
        self.guard = None if self.is_lazy else self._guard_written()

    def device(self, wanted: str | Device | None = None) -> Device:
        """Where the op runs. With `wanted`, operands on the host may be copied there."""
        resident = [(name, view.place) for name, view in self.views.items()]
        if wanted is not None:
            resident = [(name, place) for name, place in resident if place != HOST]
        place = _common_place(resident)
        if place and (wanted is None or wanted == "auto"):
            return device_at(place)
        device = find_device("auto" if wanted is None else wanted)
        if wanted in (None, "auto") and not device.target.has_types_of(self.problem):
            return device_at(HOST)
        if place and place != device.place:
            name = resident[0][0]
            raise OpError(f"{name}: is on {place}; expected {device.name}, or the host")
        return device

    def problem_on(self, target: Target, staged: Mapping[str, Layout] = {}) -> Problem:
        """The problem once some operands are `staged`, and as the target can write it."""
        changed = dict(staged)
        for name in self.op.outputs if target.is_functional else ():
            if out := self.layouts.get(name):
                changed[name] = Layout.contiguous(out.shape, out.dtype)
        if not changed:
            return self.problem
        return self.op.problem(self.layouts | changed, self.problem.numerics)

    def on_host(self, device: Device) -> list[str]:
        """The operands that must be copied to `device`."""
        return [name for name, view in self.views.items() if view.place != device.place]

    def borrowed(self, device: Device) -> dict[str, DeviceArray]:
        """As arrays of our own, the operands on `device` that we know only through DLPack."""
        return {
            name: DeviceArray(device, view.layout, view.address, self.owners[name], view.writable)
            for name, view in self.views.items()
            if view.place == device.place and not self.libraries[name]
        }

    @property
    def index_names(self) -> list[str]:
        """The operands whose values can be invalid."""
        aliases = zip(self.names, self.problem.operands, strict=False)
        return [name for name, alias in aliases if alias in self.problem.index_layouts]

    def values(self) -> Values:
        addresses = [self.views[x].address if x in self.views else 0 for x in self.names]
        return (*addresses, *self.unpacked[2])

    def _check_laziness(self) -> bool:
        """A lazy result must not depend on memory that can change before it is evaluated."""
        lazy = [name for name, x in self.libraries.items() if x and x.is_lazy]
        if not lazy and all(self.libraries.values()):
            return False
        written = [name for name in self.written if name in self.arrays]
        gives_new_arrays = lazy and set(written) <= set(self.op.updated)
        if written and not gives_new_arrays and any(map(is_mlx, self.arrays.values())):
            raise UnsupportedError(f"{written[0]}: MLX cannot write in place")
        for name, array in self.arrays.items():
            if lazy and name not in lazy and not isinstance(array, Layout):
                kind = type(array).__name__
                raise OpError(f"{name}: expected an MLX array, as {lazy[0]} is; got {kind}")
        return bool(lazy)

    def _guard_written(self) -> OverlapGuard | None:
        for name in filter(self.layouts.__contains__, self.written):
            if overlaps_itself(layout := self.layouts[name]):
                raise OpError(
                    f"{name}: strides {layout.strides} give two of its elements the same address"
                )
            if name in self.views and not self.views[name].writable:
                raise OpError(f"{name}: is read-only; expected a writable array")
        if self.views.keys().isdisjoint(self.written):
            return None
        return OverlapGuard.of(self.op, self.layouts, self.views)


def _common_place(places: Iterable[tuple[str, Place]]) -> Place | None:
    first, expected = "", None
    for name, place in places:
        if expected is None:
            first, expected = name, place
        elif place != expected:
            raise OpError(f"{name}: is on {place}; expected {expected}, where {first} is")
    return expected


def _require_hashable(key: object) -> None:
    try:
        hash(key)
    except TypeError as error:
        raise OpError(f"op: a setting cannot key the call cache ({error})") from None
