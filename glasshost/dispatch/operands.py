"""An op's arrays, inspected: where they are, what problem they make, and whether `out` is safe."""

from collections.abc import Callable, Iterable, Mapping

from glasshost.arrays import HOST, DeviceArray, Layout, Place, View
from glasshost.arrays.lookup import is_mlx, library_of, view_of
from glasshost.arrays.overlap import overlaps_itself, share_elements
from glasshost.dispatch.discovery import device_at, find_device
from glasshost.dispatch.settings import current_numerics
from glasshost.errors import OpError, UnsupportedError
from glasshost.ops import Op, Problem
from glasshost.plugin import Device, Target, Values


class OverlapGuard:
    """Checks `out` against the inputs, given only their addresses, so on cached calls too."""

    def __init__(self, op: Op, layouts: Mapping[str, Layout]) -> None:
        self._out = out = layouts["out"]
        self._out_index = op.operands.index("out")
        self._updatable = op.updatable
        (out_low, out_high), self._inputs = out.span, []
        for name, layout in layouts.items():
            if name != "out" and layout.size and out.size:
                low, high = layout.span
                # The two spans meet if the input starts strictly between these distances.
                nearest, farthest = out_low - high, out_high - low
                self._inputs.append((op.operands.index(name), nearest, farthest, (name, layout)))

    def check(self, values: Values) -> None:
        out = values[self._out_index]
        for index, nearest, farthest, operand in self._inputs:
            if nearest < values[index] - out < farthest:
                self._check_closely(*operand, values[index] - out)

    def _check_closely(self, name: str, layout: Layout, distance: int) -> None:
        if name == self._updatable and distance == 0 and layout.same_elements(self._out):
            return
        if share_elements(self._out, layout, distance):
            allowed = f", or be exactly {self._updatable}" if self._updatable else ""
            raise OpError(f"out: shares memory with {name}; it must be disjoint from it{allowed}")


class Operands:
    """Everything is validated here, before any device is touched."""

    def __init__(self, op: Op, *, allow_specs: bool = False) -> None:
        if not isinstance(op, Op):
            raise OpError(f"op: expected an op such as Gemm(a, b); got {type(op).__name__}")
        self.op = op
        self.arrays = op.arrays()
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
        self.problem = op.problem(self.layouts, current_numerics())
        self.guard = self._guard_out()

    def device(self, wanted: str | Device | None = None) -> Device:
        """Where the op runs. With `wanted`, operands on the host may be copied there."""
        resident = {name: view.place for name, view in self.views.items()}
        if wanted is not None:
            resident = {name: place for name, place in resident.items() if place != HOST}
        place = _common_place(resident.items())
        if place and (wanted is None or wanted == "auto"):
            return device_at(place)
        device = find_device("auto" if wanted is None else wanted)
        if wanted in (None, "auto") and not device.target.has_types_of(self.problem):
            return device_at(HOST)
        if place and place != device.place:
            name = next(iter(resident))
            raise OpError(f"{name}: is on {place}; expected {device.name}, or the host")
        return device

    def problem_on(self, target: Target, staged: Mapping[str, Layout] = {}) -> Problem:
        """The problem once some operands are `staged`, and as the target can write it."""
        changed = dict(staged)
        if target.is_functional and (out := self.layouts.get("out")):
            changed["out"] = Layout.contiguous(out.shape, out.dtype)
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
            if view.place == device.place and not library_of(self.arrays[name])
        }

    def rechecks(self) -> list[Callable[[], None]]:
        """What a plan must check again each time it runs."""
        found = (
            library.recheck(x, name)
            for name, x in self.arrays.items()
            if (library := library_of(x))
        )
        return list(filter(None, found))

    def values(self) -> Values:
        addresses = [self.views[x].address if x in self.views else 0 for x in self.op.operands]
        return (*addresses, *self.op.unpack()[2])

    def _check_laziness(self) -> bool:
        """A lazy result must not depend on memory that can change before it is evaluated."""
        if "out" in self.arrays and any(map(is_mlx, self.arrays.values())):
            raise UnsupportedError("out: MLX cannot write in place; use the result of run()")
        lazy = [name for name, x in self.arrays.items() if (y := library_of(x)) and y.is_lazy]
        for name, array in self.arrays.items():
            if lazy and name not in lazy and not isinstance(array, Layout):
                kind = type(array).__name__
                raise OpError(f"{name}: expected an MLX array, as {lazy[0]} is; got {kind}")
        return bool(lazy)

    def _guard_out(self) -> OverlapGuard | None:
        if "out" in self.layouts and overlaps_itself(out := self.layouts["out"]):
            raise OpError(f"out: strides {out.strides} give two of its elements the same address")
        if "out" not in self.views:
            return None
        if not self.views["out"].writable:
            raise OpError("out: is read-only; expected a writable array")
        place = self.views["out"].place
        beside = {name: view.layout for name, view in self.views.items() if view.place == place}
        guard = OverlapGuard(self.op, beside)
        guard.check(self.values())
        return guard


def _common_place(places: Iterable[tuple[str, Place]]) -> Place | None:
    first, expected = "", None
    for name, place in places:
        if expected is None:
            first, expected = name, place
        elif place != expected:
            raise OpError(f"{name}: is on {place}; expected {expected}, where {first} is")
    return expected
