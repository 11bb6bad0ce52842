"""Calls of ops that have no `out`, and change some of their operands instead."""

import copy
from collections.abc import Sequence

from glasshost.arrays import DEFAULT_STREAM, Array
from glasshost.dispatch.call import Call, known_library
from glasshost.dispatch.functional import FunctionalCall
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector
from glasshost.plugin import Device, Values


class UpdatingCall(Call):
    """Its result is the tuple of the operands that it wrote."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        super().__init__(operands, device, selector)
        self.compute, self.mark_written = self._compute, _mark_each
        self._written = [operands.op.operands.index(name) for name in operands.op.written]

    def _compute(self, arrays: Sequence[Array], values: Values) -> tuple[Array, ...]:
        written = tuple(arrays[index] for index in self._written)
        if self.guard:
            self.guard.check(values)
        _mark_each(written)
        self.execute(values, self.current_stream())
        return written


class FunctionalUpdatingCall(FunctionalCall):
    """Lazy operands stay as they are, and it gives new ones. Any others are written."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        super().__init__(operands, device, selector)
        self.mark_written = _mark_each
        self._written = [operands.op.operands.index(name) for name in operands.op.written]

    def _compute(self, arrays: Sequence[Array], values: Values) -> tuple[Array, ...]:
        if self.guard:
            self.guard.check(values)
        # Lending can mean copying, which a whole cache is too large for.
        unlent = () if self._is_lazy else self._written
        slots = self._lent([None if i in unlent else x for i, x in enumerate(arrays)])
        self.execute((*slots, *values[len(arrays) :]), DEFAULT_STREAM)
        if self._is_lazy:  # Other objects even if nothing changed, since MLX's can be assigned to.
            return tuple(copy.copy(slots[index].array) for index in self._written)
        written = tuple(arrays[index] for index in self._written)
        _mark_each(written)
        for index in self._written:
            if slots[index].array is not None:  # An empty result takes no steps.
                self._device.write(slots[index], *self._placed(arrays[index], index))
        return written


def _mark_each(arrays: tuple[Array, ...]) -> None:
    for array in arrays:
        if mark_written := known_library(array).mark_written:
            mark_written((array,))
