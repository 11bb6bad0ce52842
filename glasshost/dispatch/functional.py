"""Calls on a device whose kernels return new arrays."""

import copy
from collections.abc import Iterator, Sequence
from typing import cast

from glasshost.arrays import DEFAULT_STREAM, Array, Buffer, View
from glasshost.core.device import Device
from glasshost.core.frame import Launcher, Values
from glasshost.core.kernel import Launch, Stride
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.core.unified import FunctionalDevice, Slot
from glasshost.dispatch.call import Call, Compute, Sized, known_library
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector


class FunctionalCall(Call):
    """Lazy results are handed over as they are. Others are waited for, and copied into place."""

    def __init__(self, operands: Operands, device: Device, selector: Selector) -> None:
        self._device, self._is_lazy = cast(FunctionalDevice, device), operands.is_lazy
        op = operands.op
        self._names, self._result_count = op.operands, len(op.results)
        self._written = [op.operands.index(name) for name in op.written]
        self._outputs = [op.operands.index(name) for name in op.outputs]
        # Lending can mean copying, which an array that is only updated may be too large for.
        self._unlent = self._outputs if self._is_lazy else self._written
        super().__init__(operands, device, selector)

    def _computation(self, sized: Sized, execute: Launcher) -> Compute:
        layouts = {**sized.problem.outputs, **sized.layouts}
        self._layouts = {i: layouts[name] for i, name in enumerate(self._names) if name in layouts}
        self._guard, self._execute = sized.guard, execute
        return self._compute

    def bind(self, operands: Operands, scratch: Buffer) -> Launcher:
        arrays = operands.op.unpack()[0]
        count = len(arrays)
        return lambda values, stream: self._compute(arrays, values[:count], values[count:])

    def _compute(self, arrays: Sequence[Array], addresses: Values, scalars: Values) -> Array:
        if self._guard:
            self._guard.check(addresses)
            if self.mark_written:
                self.mark_written(tuple(arrays[i] for i in self._written if arrays[i] is not None))
        slots = [
            Slot() if x is None or i in self._unlent else self._device.lend(*self._placed(x, i))
            for i, x in enumerate(arrays)
        ]
        self._execute((*slots, *scalars), DEFAULT_STREAM)
        written = [self._delivered(slots[i], arrays[i], i) for i in self._written]
        return written[0] if self._result_count == 1 else tuple(written[: self._result_count])

    def _delivered(self, slot: Slot, given: Array, index: int) -> Array:
        if self._is_lazy and slot.array is not None:
            # Another object even if nothing changed, since a lazy array can be assigned to.
            return slot.array if index in self._outputs else copy.copy(slot.array)
        result = self.allocators[self._names[index]]() if given is None else given
        if slot.array is not None:  # An empty result takes no steps.
            if index in self._outputs:
                slot.dtype = self._layouts[index].dtype
            self._device.write(slot, *self._placed(result, index))
        return result

    def _placed(self, array: Array, index: int) -> tuple[Array, View, object]:
        library, layout = known_library(array), self._layouts[index]
        view = View(layout, self.device.place, library.address(array))
        return array, view, library.storage(array)


def copies_made(operands: Operands, recipe: Recipe, target: Target) -> list[str]:
    """The recipe's own, and those that a functional device adds."""
    return [*recipe.copies, *(_functional_copies(operands, recipe) if target.is_functional else ())]


def _functional_copies(operands: Operands, recipe: Recipe) -> list[str]:
    if operands.op.updated:
        how = "what changes is computed in a new array, then copied"
        if operands.is_lazy:
            how = "MLX copies any that is still referred to, or is not row-contiguous"
        return [f"{', '.join(operands.op.updated)}: {how}"]
    if not operands.is_lazy:
        return [f"{name}: computed in a new array, then copied" for name in operands.op.written]
    launches = [step for step in recipe.steps if isinstance(step, Launch)]
    if not any(isinstance(x, Stride) for launch in launches for x in launch.arguments):
        return ["inputs: MLX copies any that turns out not to be row-contiguous"] * bool(launches)
    if copied := ", ".join(_made_contiguous(operands, launches)):
        return [
            f"{copied}: MLX copies any that is not row-contiguous, or is part of a larger array"
        ]
    return []


def _made_contiguous(operands: Operands, launches: Sequence[Launch]) -> Iterator[str]:
    """The lazy operands that some launch cannot read at their own strides."""
    for name, alias in zip(operands.op.operands, operands.problem.operands, strict=True):
        if (layout := operands.layouts.get(name)) and any(
            alias in x.addresses and x.stride_axes(alias, layout.shape) is None for x in launches
        ):
            yield name
