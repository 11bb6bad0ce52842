"""Checks that read arrays back: of indices before a launch, and for failures after it.

They are for `checked=True`. Indices are also checked so if they come from the host, or if the
device has no error flags.
"""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from glasshost.arrays import Layout
from glasshost.arrays.device_array import read_back
from glasshost.core.device import Device
from glasshost.core.frame import Launcher, Values
from glasshost.core.problem import Problem
from glasshost.core.unified import FunctionalDevice
from glasshost.errors import DeviceError


def with_index_checks(execute: Launcher, problem: Problem, device: Device) -> Launcher:
    if not problem.index_layouts or problem.is_empty:
        return execute
    read = _reader(problem.index_layouts, problem, device)

    def checked(values: Values, stream: int) -> object:
        _refuse_capture(f"the index arrays of {problem.op}", device, stream)
        problem.check_indices(read(values, stream))
        return execute(values, stream)

    return checked


def with_failure_checks(execute: Launcher, problem: Problem, device: Device) -> Launcher:
    if not problem.failure_layouts:
        return execute
    read = _reader(problem.failure_layouts, problem, device)

    def checked(values: Values, stream: int) -> None:
        _refuse_capture(f"the results of {problem.op}", device, stream)
        execute(values, stream)
        problem.check_failures(read(values, stream))

    return checked


def _reader(
    layouts: Mapping[str, Layout], problem: Problem, device: Device
) -> Callable[[Values, int], dict[str, NDArray[Any]]]:
    def read(values: Values, stream: int) -> dict[str, NDArray[Any]]:
        named: dict[str, Any] = dict(zip(problem.operands, values, strict=False))
        if isinstance(device, FunctionalDevice):
            return {name: device.read(named[name]) for name in layouts}
        return {name: read_back(device, x, named[name], stream) for name, x in layouts.items()}

    return read


def _refuse_capture(what: str, device: Device, stream: int) -> None:
    if device.is_capturing(stream):
        raise DeviceError(
            f"checked=True cannot read {what} in a graph capture; "
            "run it, or make its plan, with checked=False"
        )
