"""One case against one candidate: its arrays mirrored on the device, and the checks on them."""

import hashlib
import importlib
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from glasshost.arrays import DEFAULT_STREAM, Array, DeviceArray, Layout
from glasshost.arrays.device_array import restrided
from glasshost.arrays.dtypes import E8M0, FP8, numpy_dtype
from glasshost.arrays.layout import layout_of
from glasshost.arrays.lookup import view_of
from glasshost.core.device import Device
from glasshost.core.op import Op
from glasshost.core.target import Target
from glasshost.core.unified import FunctionalDevice
from glasshost.dispatch import explain, options, run, to_device
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.plugins import definition_of
from glasshost.dispatch.settings import current_numerics
from glasshost.errors import OpError, UnsupportedError
from glasshost.verify.layouts import junk
from glasshost.verify.oracle import Mismatch, Reference, Values, compare

# Whose arrays the suite can run on. "numpy" is copied by `device=`; the others live on the device.
LIBRARIES = ("glasshost", "numpy", "torch", "cupy")
# Those on a functional device. The others would take its memory for the host's, and test the CPU.
FUNCTIONAL_LIBRARIES = ("glasshost", "numpy", "mlx")


_GUARD_ELEMENTS = 64
_UNWRITTEN = -4096


class Inexpressible(Exception):
    """This array library or device cannot set the case up, whatever the candidate."""


class Case(NamedTuple):
    name: str
    check: Callable[["Trial"], object]
    # Too slow for an emulator.
    huge: bool = False
    # It is skipped where no candidate computes one of these. By default they are the ops whose
    # definitions offer it.
    op: str = ""
    other_ops: tuple[str, ...] = ()


class Trial:
    def __init__(
        self,
        case: Case,
        device: Device,
        candidate: str | None,
        library: str,
        references: dict[Hashable, Reference] | None = None,
    ) -> None:
        """The trials of one case run the same ops, so they can share their `references`."""
        self.device, self._candidate, self._library = device, candidate, library
        self._references = references
        self._random = np.random.default_rng(zlib.crc32(case.name.encode()))
        # Automatic dispatch's choice for each op so far, or None where that is not known.
        self._winners: list[str | None] = []
        # The target whose matrix units may have run the latest op, and None if they did not.
        self._units: Target | None = None
        self._latest_reference: tuple[Any, Any] = None, None

    @property
    def sole_winner(self) -> str | None:
        """The candidate that automatic dispatch gave every op to, if there is one."""
        return self._winners[0] if len(set(self._winners)) == 1 else None

    def normal(self, shape: tuple[int, ...], dtype: str) -> Values:
        return self._random.standard_normal(shape).astype(numpy_dtype(dtype))

    def positive(self, shape: tuple[int, ...], dtype: str) -> Values:
        return self._random.uniform(0.25, 1, shape).astype(numpy_dtype(dtype))

    def integers(self, shape: tuple[int, ...], dtype: str) -> Values:
        return self._random.integers(-4, 5, shape).astype(numpy_dtype(dtype))

    def choice(self, values: Values, shape: tuple[int, ...]) -> Values:
        return self._random.choice(values, shape)

    def check(self, op: Op, *, exact: bool = False, equals: Any = None) -> Any:
        """Run an op that is written on NumPy arrays, at their strides, and return its results.

        It must pass its reference, and match `equals` if given; repeat bit for bit; and write
        nothing but its results. Where the hardware cannot be `exact`, or equal, the bound applies.
        """
        # Arrays that own their memory, so that a case can make operands of them.
        results = [np.array(x) for x in self._run_mirrored(op)]
        expected = self._reference(op)
        expected(*results)
        if exact or equals is not None:
            self._check_exactly(results[0], expected, exact, equals)
        if not op.outputs:
            return op.joined(results)
        given = op.arrays()
        absent = {x: y for x, y in zip(op.written, results, strict=True) if x not in given}
        again = self._run_mirrored(op.replacing({x: guarded(y) for x, y in absent.items()}))
        if [x.tobytes() for x in again] != [x.tobytes() for x in results]:
            raise Mismatch("the same call gave other bits the second time, into an `out` of NaNs")
        return op.joined(results[: len(op.results)])

    def _reference(self, op: Op) -> Any:
        if self._references is None:
            return reference(op, self._units)
        _, settings, scalars = op.unpack()
        contents = (
            (name, x.dtype, x.shape, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest())
            for name, x in op.arrays().items()
        )
        key = type(op), settings, repr(scalars), current_numerics(), self._units, *contents
        found = self._references.get(key) or reference(op, self._units)
        # Other checks read the op's arrays when they are called, and a case may change those.
        if isinstance(found, Reference) and not found.others:
            self._references[key] = found
        return found

    def _check_exactly(self, result: Values, expected: Reference, exact: bool, equals: Any) -> None:
        compare(result, expected, exact=exact and expected.can_be_exact)
        if equals is not None:
            stated = np.broadcast_to(np.asarray(equals, np.float64), result.shape)
            compare(result, Reference(stated, expected.tolerance), exact=expected.can_be_exact)

    def check_bad_index(
        self, op: Op, operand: str, valid: Any, spoilt: Any, spoils_all: bool = False
    ) -> None:
        """Run an op whose `operand` has a bad value. The caller must come to hear of it.

        If it runs, the part of the result that the index `spoilt` picks must be NaN. The rest must
        be NaN, or right for the `valid` op. Its bits may differ, since the work is divided anew.
        With `spoils_all`, that part of each further result must be NaN too.
        """
        for name in op.outputs[:1]:  # A finite value shows what was left unwritten.
            op = op.replacing({name: guarded(op.arrays()[name])})
            op.arrays()[name][...] = _UNWRITTEN
        with options(checked=True), self.rejects(operand):
            self._run_mirrored(op)
        is_reported_later = self.device.has_error_flags and self._library != "numpy"
        with options(checked=False):
            if self._library == "mlx":
                results = self._run_mirrored(op)
            elif is_reported_later:
                results = self._run_mirrored(op, flagged=operand)
            else:
                with self.rejects(operand):
                    self._run_mirrored(op)
                return
        if not op.outputs:
            return
        result, *others = results
        is_nan = np.isnan(result.astype(np.float64))
        if not is_nan[spoilt].all() or (
            spoils_all and not all(np.isnan(x[spoilt]).all() for x in others)
        ):
            raise Mismatch(f"a result that depends on a bad {operand} is not NaN")
        if (result == _UNWRITTEN).any():
            raise Mismatch(f"with a bad {operand}, a part of the result was not written")
        if self._latest_reference[0] is not valid:
            self._latest_reference = valid, reference(valid, self._units)
        expected = self._latest_reference[1]
        try:
            compare(result, expected._replace(unspecified=expected.unspecified | is_nan))
        except Mismatch as mismatch:
            raise Mismatch(f"with a bad {operand}, {mismatch}") from None

    @contextmanager
    def rejects(self, operand: str) -> Iterator[None]:
        try:
            yield
        except OpError as error:
            if not str(error).startswith(f"{operand}:"):
                raise Mismatch(f"the error does not name {operand}: {error}") from None
        else:
            raise Mismatch(f"a bad {operand} raised no OpError")

    def run(self, op: Op) -> Values:
        """Run an op on arrays from `convert`, with no check."""
        (result,) = self._results(op)
        return result

    def _results(self, op: Op, flagged: str | None = None) -> list[Values]:
        """The values of all that it writes. The next wait must report the operand `flagged`."""
        self._winners.append(None)
        if self._library == "mlx":
            return self._run_lazily(op)
        device = self.device if self._library == "numpy" else None
        try:  # Nothing validates the op before this, or a cached call's checks would go untested.
            result = run(op, device=device, candidate=self._candidate)
        except UnsupportedError:
            self._require_expressible(op)
            raise
        if flagged:
            with self.rejects(flagged):
                self.device.synchronize(DEFAULT_STREAM)
        self._units = self._matrix_units(op, device)
        if self._candidate is None:
            chosen = explain(op, device=device)
            # A table's row may have settings, which the candidate's bare name would not repeat.
            self._winners[-1] = chosen.candidate if chosen.source == "priority" else None
        results, arrays = op.split(result), op.arrays()
        for name, x in results.items():
            if type(x) is not type(arrays[op.operands[0]]) or x is not arrays.get(name, x):
                raise Mismatch(f"run returned another {type(x).__name__} than it should")
        return [to_device((arrays | results)[name], "cpu").numpy() for name in op.written]

    def _matrix_units(self, op: Op, device: Device | None) -> Target | None:
        """The target, if its matrix units need an allowance and the op may have run on them."""
        target = self.device.target
        if target.has_exact_integer_sums and not target.flushed_types:
            return None
        chosen = explain(op, device=device, candidate=self._candidate)
        return None if (chosen.knobs | chosen.details).get("units") == "plain" else target

    @property
    def home(self) -> Device | str:
        """Where the arrays for `convert` must be."""
        return "cpu" if self._library == "numpy" else self.device

    def convert(self, array: DeviceArray) -> Array:
        """The same memory, as an array that `run` takes for the library under test."""
        layout, _, address, _ = view_of(array, "array")[0]
        if self._library in ("glasshost", "mlx"):
            return array
        if self._library == "numpy":
            return layout.view(address, array)
        # Reversed views are not exported, so the library has to make its own.
        flips = tuple(slice(None, None, -1 if step < 0 else 1) for step in layout.strides)
        converted = importlib.import_module(self._library).from_dlpack(array[flips])
        if min(layout.strides, default=0) >= 0:
            return converted
        if self._library == "torch":
            raise Inexpressible("torch has no negative strides")
        return converted[flips]

    def _require_expressible(self, op: Op) -> None:
        if not self.device.target.has_types_of(Operands(op).problem):
            raise Inexpressible(f"{self.device.name} has no float64")

    def _run_lazily(self, op: Any) -> list[Values]:
        """On MLX's views of the arrays. It writes none of them, so that is done here."""
        self._require_expressible(op)  # It also checks `out`, which `run` will not see.
        lend, arrays = cast(FunctionalDevice, self.device).lend, op.arrays()
        if any(x.dtype.name in (*FP8, E8M0) for x in arrays.values()):
            raise Inexpressible("MLX has no FP8 types")
        if op.written != op.results:
            raise Inexpressible("MLX cannot write an array that is not a result")
        lazy = op.replacing({name: lend(x, *view_of(x, name)).array for name, x in arrays.items()})
        lazy = lazy.replacing(dict.fromkeys(op.outputs))
        wanted = {name: arrays[name].dtype.name for name in op.outputs if name in arrays}
        if "out_dtype" in op.kinds and wanted:
            lazy.out_dtype = wanted[op.outputs[0]]
        made = lazy.result_shapes(Operands(lazy).layouts)
        if any(made[name].dtype != dtype for name, dtype in wanted.items()):
            raise Inexpressible("without `out`, the result has another type")
        result = run(lazy, candidate=self._candidate)
        results = [to_device(x, "cpu").numpy() for x in op.split(result).values()]
        for name, values in zip(op.written, results, strict=True):
            if name in arrays:
                arrays[name].copy_from(values)
        return results

    def _run_mirrored(self, op: Op, flagged: str | None = None) -> list[Values]:
        arrays = op.arrays()
        roots = {id(root): root for root in map(_root, arrays.values())}
        mirrors = {key: to_device(root.ravel(order="K"), self.home) for key, root in roots.items()}
        placed = {
            name: self.convert(restrided(mirrors[id(_root(x))], _layout(x), _offset(x)))
            for name, x in arrays.items()
        }
        results: list[Values] = []
        try:
            results = self._results(op.replacing(placed), flagged)
        finally:  # An error must leave everything as it was, too.
            for key, root in roots.items():
                expected = root.ravel(order="K").copy()
                for name, result in zip(op.written, results, strict=False):
                    if name in arrays and _root(x := arrays[name]) is root:
                        _layout(x).view(expected.ctypes.data + _offset(x))[...] = result
                if mirrors[key].numpy().tobytes() != expected.tobytes():
                    near = ", ".join(name for name, x in arrays.items() if _root(x) is root)
                    raise Mismatch(f"memory outside the result was written, in or beside {near}")
        return results


def reference(op: Op, target: Target | None = None, **options: Any) -> Any:
    """The check of an op on NumPy arrays. Most ops' is a `Reference`, which `compare` takes."""
    return definition_of(op).reference(op, target, **options)


def guarded(like: Values) -> Values:
    """An `out` of NaNs, with more on either side."""
    buffer: Values = junk((like.size + 2 * _GUARD_ELEMENTS,), like.dtype)
    return buffer[_GUARD_ELEMENTS : _GUARD_ELEMENTS + like.size].reshape(like.shape)


def _root(array: Any) -> Values:
    """The allocation that a view looks into."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return np.asarray(array)


def _offset(array: Values) -> int:
    return array.ctypes.data - _root(array).ctypes.data if array.size else 0


def _layout(array: Values) -> Layout:
    return layout_of(array, 0, "array")
