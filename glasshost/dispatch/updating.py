"""Calls of ops that have no `out`, and change some of their operands instead."""

from collections.abc import Sequence

from glasshost.arrays import Array
from glasshost.dispatch.call import Call, known_library
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector
from glasshost.errors import UnsupportedError
from glasshost.plugin import Device, Values


class UpdatingCall(Call):
    """Its result is the tuple of the operands that it wrote."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        super().__init__(operands, device, selector)
        if device.target.is_functional:
            raise UnsupportedError(f"{device.name} cannot update an array in place")
        self.compute, self.mark_written = self._compute, _mark_each
        self._written = [operands.op.operands.index(name) for name in operands.op.written]

    def _compute(self, arrays: Sequence[Array], values: Values) -> tuple[Array, ...]:
        written = tuple(arrays[index] for index in self._written)
        if self.guard:
            self.guard.check(values)
        _mark_each(written)
        self.execute(values, self.current_stream())
        return written


def _mark_each(arrays: tuple[Array, ...]) -> None:
    for array in arrays:
        if mark_written := known_library(array).mark_written:
            mark_written((array,))
