"""Calls on a device whose kernels return new arrays."""

from collections.abc import Callable, Sequence
from typing import cast

from glasshost.arrays import DEFAULT_STREAM, Array, Buffer, View
from glasshost.dispatch.call import Call, known_library
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector
from glasshost.plugin import Device, FunctionalDevice, Launch, Recipe, Slot, Values


class FunctionalCall(Call):
    """A lazy result is handed over as it is. Any other is waited for, and copied into `out`."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        super().__init__(operands, device, selector)
        self.compute = self._compute
        self._device, self._is_lazy = cast(FunctionalDevice, device), operands.is_lazy
        self._layouts = [operands.layouts.get(name) for name in operands.op.operands]

    def bind(self, operands: Operands, scratch: Buffer) -> Callable[[int], object]:
        aliases = {name: known_library(x).alias(x) for name, x in operands.arrays.items()}
        arrays, values = operands.op.replacing(aliases).unpack()[0], operands.values()
        return lambda stream: self._compute(arrays, values)

    def _compute(self, arrays: Sequence[Array], values: Values) -> Array:
        *inputs, out = arrays
        if self.guard:
            self.guard.check(values)
        slots = [
            Slot() if x is None else self._device.lend(*self._placed(x, index))
            for index, x in enumerate(inputs)
        ]
        result = Slot()
        self.execute((*slots, result, *values[len(arrays) :]), DEFAULT_STREAM)
        if self._is_lazy and result.array is not None:
            return result.array
        if out is None:
            out = self.new_result()
        if result.array is not None:  # An empty result takes no steps.
            self._device.write(result, *self._placed(out, -1))
        return out

    def _placed(self, array: Array, index: int) -> tuple[Array, View, object]:
        library, layout = known_library(array), self._layouts[index] or self.problem.result
        view = View(layout, self.device.place, library.address(array))
        return array, view, library.storage(array)


def functional_copies(operands: Operands, recipe: Recipe) -> list[str]:
    if not operands.is_lazy:
        return ["out: computed in a new array, then copied"]
    if any(isinstance(step, Launch) for step in recipe.steps):
        return ["inputs: MLX copies any that turns out not to be row-contiguous"]
    return []
