"""`plan`: do everything but the launches ahead of time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from glasshost.arrays import DEFAULT_STREAM, Array, Buffer
from glasshost.arrays.library import Probe
from glasshost.arrays.lookup import is_mlx
from glasshost.arrays.moves import probes_of, require_same_layout
from glasshost.core.error_flags import CLEAR, THREAD, raise_if_set
from glasshost.core.frame import Declined, Launcher, Request, Values
from glasshost.core.op import Op
from glasshost.dispatch.call_kinds import call_for
from glasshost.dispatch.joining import Joined
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector
from glasshost.errors import OpError, UnsupportedError

# A program may make streams without end.
_KEPT_STREAMS = 64


def plan(*ops: Op, candidate: str | None = None) -> Callable[[], Array]:
    """Choose, compile and reserve scratch now; the callable returned only launches.

    It runs the ops in order on the same arrays, on the stream that is current at each call,
    and returns the last result. Scalars and options are fixed here. It follows an array that
    moves to other memory, and raises `OpError` for one whose shape, strides or type change.
    """
    raise_if_set(THREAD.flags)
    if not ops:
        raise OpError("plan: expected at least one op")
    return _Plan(ops, Selector.parse(candidate)).launcher()


# One op: its launcher, the values with the addresses that its arrays had, what tells their library
# of the write, and the arrays written.
_Launch = tuple[Launcher, Values, Callable[[tuple[Array, ...]], object] | None, tuple[Array, ...]]
# It launches all the ops and returns True, unless it finds that an array has moved. Given False,
# it launches whatever it finds.
_Start = Callable[..., bool]


class _Plan:
    def __init__(self, ops: Sequence[Op], selector: Selector) -> None:
        inspected = [_resident(Operands(op)) for op in ops]
        device = inspected[0].device()
        for number, operands in enumerate(inspected[1:], 2):
            if (other := operands.device()) is not device:
                raise OpError(f"op {number}: is on {other.name}; expected {device.name}, as op 1")
        self._calls = [call_for(operands, device, selector) for operands in inspected]
        # The ops follow each other on one stream, so they can all use the same scratch.
        self._scratch = Buffer(device, max(x.runner.scratch_bytes for x in self._calls))

        # These are copies, so the caller is free to change the originals.
        self._ops = [
            op.replacing({x: each.allocators[x]() for x in op.results if x not in op.arrays()})
            for op, each in zip(ops, self._calls, strict=True)
        ]
        last = self._ops[-1]
        self._result = last.joined([last.operand(name) for name in last.results])
        self._planned_views = [Operands(op).views for op in self._ops]
        libraries = dict.fromkeys(x for each in self._calls for x in each.libraries)
        self._joined = Joined(device, libraries) if len(libraries) > 1 else None

    def launcher(self) -> Callable[[], Array]:
        """A closure, since each attribute that it looked up would be a per cent of a small call."""
        result, start = self._result, self._bind()
        # The error flags of the thread that ran it last.
        latest_flags = THREAD.flags

        def run() -> Array:
            nonlocal start, latest_flags
            if (flags := THREAD.flags) is not latest_flags:
                raise_if_set(latest_flags)
                latest_flags = flags
            for flag in flags:
                if flag.raw != CLEAR:
                    raise_if_set(flags)
            try:
                if not start():
                    start = fresh = self._bind()
                    fresh(False)
            except Declined as declined:
                raise UnsupportedError(f"a planned candidate declined: {declined}") from None
            return result

        return run

    def _bind(self) -> _Start:
        """To the addresses that the arrays have now."""
        launches: list[_Launch] = []
        held = []
        for op, each, views in zip(self._ops, self._calls, self._planned_views, strict=True):
            for name, array in op.arrays().items():
                require_same_layout(array, name, views[name])
            held.append(operands := _resident(Operands(op)))
            written = tuple(operands.arrays[name] for name in op.written)
            launches.append(
                (each.bind(operands, self._scratch), operands.values(), each.mark_written, written)
            )
        if self._joined:
            launches = [(partial(_start_joined, self._joined, launches), (), None, ())]
        probes = probes_of(x for op in self._ops for x in op.arrays().values())
        return _unrolled(probes, launches, self._calls[0].current_stream, held)


class _Requests(dict[int, Request]):
    """One op's, by stream. Each is made when it is first asked for."""

    def __init__(self, make: Callable[[int], Request]) -> None:
        self._make = make

    def __missing__(self, stream: int) -> Request:
        if len(self) >= _KEPT_STREAMS:
            self.clear()
        self[stream] = request = self._make(stream)
        return request


def _unrolled(
    probes: Sequence[Probe], launches: Sequence[_Launch], stream: Callable[[], int], held: object
) -> _Start:
    """Straight-line code, since loops over the two lists would be a tenth of a small call.

    It refers to `held`, which keeps the arrays' memory alive.
    """
    names: dict[str, Any] = {"stream": stream, "held": held}
    lines = []
    for i, probe in enumerate(probes):
        names |= {f"probe{i}": probe, f"answer{i}": probe()}
        lines.append(f"if probe{i}() != answer{i} and may_refuse: return False")
    for i, (execute, values, mark_written, written) in enumerate(launches):
        if request_for := getattr(execute, "request_for", None):
            names[f"requests{i}"] = _Requests(partial(request_for, values))
            lines.append(f"request = requests{i}[stream()]")
            lines.append("if status := request.send(): request.recover(status)")
        else:
            names |= {f"execute{i}": execute, f"values{i}": values}
            lines.append(f"execute{i}(values{i}, stream())")
        if mark_written:
            names |= {f"mark_written{i}": mark_written, f"written{i}": written}
            lines.append(f"mark_written{i}(written{i})")
    exec("\n    ".join(["def start(may_refuse=True):", *lines, "return True"]), names)
    # Left among its own globals it would be in a cycle, and the memory would be freed late.
    start: _Start = names.pop("start")
    return start


def _start_joined(joined: Joined, launches: Sequence[_Launch], *_: object) -> None:
    """All the ops as one, so that the libraries' streams wait for each other only once."""

    def start_all(stream: int) -> None:
        for execute, values, mark_written, written in launches:
            execute(values, stream)
            if mark_written:
                mark_written(written)

    joined(start_all)


def _resident(operands: Operands) -> Operands:
    if any(map(is_mlx, operands.arrays.values())):
        raise UnsupportedError("plan: MLX cannot write in place; use run() under mx.compile")
    device = operands.device()
    if borrowed := operands.borrowed(device):
        device.synchronize(DEFAULT_STREAM)  # They are ready there, but we may run elsewhere.
        return Operands(operands.op.replacing(borrowed))
    return operands
