"""`plan`: do everything but the launches ahead of time."""

from collections.abc import Callable

from glasshost.arrays import DEFAULT_STREAM, Array, Buffer
from glasshost.arrays.lookup import is_mlx
from glasshost.dispatch.call_kinds import call_for
from glasshost.dispatch.joining import Joined
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector
from glasshost.errors import OpError, UnsupportedError
from glasshost.ops import Op
from glasshost.plugin import Declined


def plan(*ops: Op, candidate: str | None = None) -> Callable[[], Array]:
    """Choose, compile and reserve scratch now; the callable returned only launches.

    It runs the ops in order on the same arrays, on the stream that is current at each call,
    and returns the last result. Addresses, scalars and options are fixed here.
    """
    if not ops:
        raise OpError("plan: expected at least one op")
    selector = Selector.parse(candidate)
    inspected = [_resident(Operands(op)) for op in ops]
    device = inspected[0].device()
    for number, operands in enumerate(inspected[1:], 2):
        if (other := operands.device()) is not device:
            raise OpError(f"op {number}: is on {other.name}; expected {device.name}, as op 1")
    calls = [call_for(operands, device, selector) for operands in inspected]

    # The ops follow each other on one stream, so they can all use the same scratch.
    scratch = Buffer(device, max(call.runner.scratch_bytes for call in calls))
    launches = []
    for call, operands in zip(calls, inspected, strict=True):
        whole = operands
        if absent := [name for name in operands.op.results if name not in operands.arrays]:
            whole = Operands(operands.op.replacing({x: call.allocators[x]() for x in absent}))
        written = tuple(whole.arrays[name] for name in whole.op.written)
        # `whole` is here to keep the arrays' memory alive.
        launches.append((call.bind(whole, scratch), call.mark_written, written, whole))
    # The caller's own arrays, and not our stand-ins for them.
    result = ops[-1].joined([(whole.arrays | ops[-1].arrays())[x] for x in ops[-1].results])
    checks = [check for operands in inspected for check in operands.rechecks()]

    def launch_all(stream: int) -> None:
        for check in checks:
            check()
        try:
            for launch, mark_written, written, _ in launches:
                launch(stream)
                if mark_written:
                    mark_written(written)
        except Declined as declined:
            raise UnsupportedError(f"a planned candidate declined: {declined}") from None

    libraries = dict.fromkeys(library for call in calls for library in call.libraries)
    joined = Joined(device, libraries) if len(libraries) > 1 else None
    current_stream = calls[0].current_stream

    def relaunch() -> Array:
        if joined:
            joined(launch_all)
        else:
            launch_all(current_stream())
        return result

    return relaunch


def _resident(operands: Operands) -> Operands:
    if any(map(is_mlx, operands.arrays.values())):
        raise UnsupportedError("plan: MLX cannot write in place; use run() under mx.compile")
    device = operands.device()
    if borrowed := operands.borrowed(device):
        device.synchronize(DEFAULT_STREAM)  # They are ready there, but we may run elsewhere.
        return Operands(operands.op.replacing(borrowed))
    return operands
