"""An op on buffers of the tuner's own, and the check on what a contestant makes of it."""

import numpy as np

from glasshost.arrays import DeviceArray, Layout
from glasshost.arrays.device_array import restrided
from glasshost.arrays.dtypes import FLOATS, ITEMSIZE
from glasshost.arrays.layout import MAX_ALIGNMENT
from glasshost.dispatch import run, to_device
from glasshost.ops import Op, Problem
from glasshost.plugin import Device
from glasshost.tuning.jobs import Job
from glasshost.tuning.made_up import input_values, with_small_caches
from glasshost.verify.oracle import Mismatch, Values

# A NaN in every float type.
_POISON = 0xFF
_GUARD_BYTES = 256
# By the bytes of the narrowest type. These find wrong answers; the miniatures find rough ones.
_TOLERANCES = {8: 2.0**-36, 4: 2.0**-10, 2: 2.0**-5, 1: 2.0**-5}
_FAST_TOLERANCE = 2.0**-3


class _Mirror:
    """Host memory for one operand, at its strides and alignment, with poison all round."""

    def __init__(self, layout: Layout, memory: Values | None = None) -> None:
        low, high = layout.span
        self.layout = layout
        self.offset = _GUARD_BYTES - low + (layout.alignment + low) % MAX_ALIGNMENT
        if memory is None:
            memory = np.full(self.offset + high + _GUARD_BYTES, _POISON, np.uint8)
        self.memory = memory
        self.values = layout.view(memory.ctypes.data + self.offset, memory)

    def upload(self, device: Device) -> tuple[DeviceArray, DeviceArray]:
        """All of the memory, and the operand in it."""
        whole = to_device(self.memory, device)
        return whole, restrided(whole, self.layout, self.offset)


class Scratch:
    """Its inputs are on the device, and its right results, by `cpu.numpy`, are on the host."""

    def __init__(self, job: Job, device: Device) -> None:
        self._device, op = device, with_small_caches(job.op)
        mirrors = {name: _Mirror(layout) for name, layout in op.arrays().items()}
        random, inputs = np.random.default_rng(0), {}
        for name in (x for x in mirrors if x not in op.written):
            mirrors[name].values[...] = input_values(job, op, name, random)
            inputs[name] = mirrors[name].upload(device)[1]
        self._op = op.replacing(inputs)
        run(op.replacing({name: x.values for name, x in mirrors.items()}), candidate="cpu.numpy")
        self._expected = {name: mirrors[name] for name in op.written}
        self._bounds = {x: _bound(mirrors[x], _tolerance(job.problem)) for x in op.written}

    @property
    def result_bytes(self) -> int:
        return sum(x.memory.nbytes for x in self._expected.values())

    def poisoned(self) -> tuple[Op, dict[str, DeviceArray]]:
        """The op with new results, and the whole of the memory that each lies in."""
        placed = {
            name: _Mirror(x.layout).upload(self._device) for name, x in self._expected.items()
        }
        op = self._op.replacing({name: operand for name, (_, operand) in placed.items()})
        return op, {name: whole for name, (whole, _) in placed.items()}

    def check(self, selector: str) -> None:
        """Raises `Mismatch` unless the results are right and nothing round them was written."""
        op, memories = self.poisoned()
        run(op, candidate=selector)
        for name, expected in self._expected.items():
            got = _Mirror(expected.layout, memories[name].numpy())
            _compare(name, got.values, expected.values, self._bounds[name])
            got.values[...] = expected.values
            if not np.array_equal(got.memory, expected.memory):
                raise Mismatch(f"memory outside {name} was written")


def _tolerance(problem: Problem) -> float:
    if problem.numerics.precision == "fast":
        return _FAST_TOLERANCE
    sizes = [ITEMSIZE[x] for x in problem.dtypes.values() if "float" in x]
    return _TOLERANCES[1 if "mx" in problem.features else min(sizes, default=1)]


def _bound(expected: _Mirror, tolerance: float) -> Values | None:
    """A sum may cancel, so an element's error is measured against its neighbours too."""
    if expected.layout.dtype not in FLOATS:
        return None
    bound: Values = np.abs(_widened(expected.values))
    if bound.size:
        bound[~np.isfinite(bound)] = 0  # Such as the poison that is to stay in a cache.
        bound += bound.mean(axis=-1, keepdims=True) + bound.mean()
        bound *= tolerance
    return bound


def _widened(values: Values) -> Values:
    return np.atleast_1d(values.astype(np.float32) if values.itemsize == 2 else values)


def _compare(name: str, got: Values, expected: Values, bound: Values | None) -> None:
    bits = f"u{got.itemsize}"
    is_right = np.atleast_1d(got.view(bits) == expected.view(bits))
    if bound is not None and not is_right.all():
        with np.errstate(all="ignore"):
            is_right |= np.abs(_widened(got) - _widened(expected)) <= bound
    if not is_right.all():
        first = tuple(int(i) for i in np.unravel_index(is_right.argmin(), is_right.shape))
        found, wanted = (float(np.atleast_1d(x)[first]) for x in (got, expected))
        raise Mismatch(
            f"{is_right.size - is_right.sum()} of {is_right.size} elements of {name} are wrong; "
            f"at {first} is {found:g}, expected {wanted:g}"
        )
