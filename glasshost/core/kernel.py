"""A kernel's source, and one launch of it."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import field
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from glasshost.arrays import Layout
from glasshost.core.error_flags import first_code
from glasshost.core.frame import Frame, Launcher, Values
from glasshost.records import cached_property, record

# The `struct` code of each type that a kernel can take by value.
_CODES = {"address": "P", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_TRAILER, _WORD_BYTES = struct.Struct("6N"), struct.calcsize("N")
_compiled = lru_cache(maxsize=1024)(struct.Struct)


@record
class Kernel:
    """Source that defines the `extern "C"` kernel `entry`, with the (name, text) it includes."""

    entry: str
    source: str
    # Each new size looks its kernels up, and dozens of headers would be slow to hash.
    headers: tuple[tuple[str, str], ...] = field(default=(), hash=False)


class Value(NamedTuple):
    """An argument that each call supplies: an operand, a scratch buffer or a scalar."""

    name: str
    type: str = "address"


class Constant(NamedTuple):
    """An argument that the recipe fixes."""

    value: int | float
    type: str = "int64"


class Stride(NamedTuple):
    """An operand's stride along one axis, as the problem has it, or 0 for an axis of size 1.

    It is an int64 `Constant`, except that a lazy array's real stride takes its place.
    """

    operand: str
    value: int

    @property
    def type(self) -> str:
        return "int64"


Argument = Value | Constant | Stride
_Picker = Callable[[Values], Sequence[Any]]

_FLAG_ADDRESS = Value("error flag", "int64")


def error_flag(op: str, *operands: str) -> list[Argument]:
    """Two int64 arguments by which a kernel reports a bad value in one of the operands.

    The first is the address of 64 ints, which is 0 on a functional device. The kernel adds the
    operand's place among those named here to the second, and stores that code at `code % 64`.
    """
    return [_FLAG_ADDRESS, Constant(first_code(op, operands))]


@record
class Launch:
    """A recipe step that launches one kernel."""

    kernel: Kernel
    blocks: int
    threads: int
    arguments: tuple[Argument, ...]
    shared_memory: int = 0
    # The grid is `blocks` wide and this high.
    block_rows: int = 1
    # Where the device can, it begins before the step before it ends. The kernel waits by itself.
    starts_early: bool = False
    # The operands and scratch buffers that it writes; if none is named, its last array. A device
    # whose kernels return new arrays makes one for each, so the kernel must write all that is read.
    outputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.outputs and (
            unknown := [x for x in self.outputs if not x or x not in self.addresses]
        ):
            raise ValueError(f"{self.kernel.entry}: the output {unknown[0]!r} is not an argument")

    def prepare(self, device: "Kernels", frame: Frame) -> Launcher:
        return device.launcher(self, ArgumentBlock(self.arguments, frame, device, self.split))

    @cached_property
    def split(self) -> "_Split":
        return _Split.of(self.arguments)

    @property
    def addresses(self) -> list[str]:
        """The names of the operands and the scratch that it takes, in order. A null's is empty."""
        return [
            x.name if isinstance(x, Value) else "" for x in self.arguments if x.type == "address"
        ]

    @property
    def output_indices(self) -> list[int]:
        """Where the outputs are in `addresses`. Of a name that is repeated, only the last is."""
        addresses = self.addresses
        last = {name: index for index, name in enumerate(addresses)}
        return sorted({last[name] for name in self.outputs or addresses[-1:]})

    def stride_axes(self, operand: str, shape: tuple[int, ...]) -> dict[int, int] | None:
        """The axis that each `Stride` of a lazy operand stands for, by its value.

        None unless there is one for every axis longer than 1: the operand must be contiguous.
        """
        given = {x.value for x in self.arguments if isinstance(x, Stride) and x.operand == operand}
        strides = Layout.contiguous(shape, "uint8").strides
        axes = {stride: axis for axis, stride in enumerate(strides) if shape[axis] > 1}
        return axes if given and given >= axes.keys() else None


class _Packing(NamedTuple):
    """How arguments are packed, whatever the values of the constants among them."""

    format: str
    offsets: tuple[int, ...]
    # Neighbouring constants are packed ahead of time, into one field, so that a call packs few.
    # For each such run, from the last to the first: its format, and its place in the arguments.
    runs: tuple[tuple[struct.Struct, slice], ...]
    # For each field: the name of a call's value, or a place in `ArgumentBlock.constants`.
    sources: tuple[str | int, ...]
    # What picks the fields, by a frame's names. Every new size would otherwise make it again.
    pickers: dict[tuple[str, ...], _Picker]


class _Split(NamedTuple):
    """A launch's arguments, with the values of the constants apart from the rest."""

    packing: _Packing
    # One for each argument, where a `Value` has none.
    numbers: tuple[int | float | None, ...]

    @classmethod
    def of(cls, arguments: Sequence[Argument]) -> "_Split":
        signature = tuple([x if type(x) is Value else x.type for x in arguments])
        numbers = [None if isinstance(x, Value) else x.value for x in arguments]
        return cls(_packing(signature), tuple(numbers))


@lru_cache(maxsize=1024)
def _packing(signature: tuple[Value | str, ...]) -> _Packing:
    """`signature` has each `Value`, and the type of each other argument."""
    whole, offsets = "@", list[int]()
    runs: list[tuple[struct.Struct, slice]] = []
    sources: list[str | int] = []
    for _, group in groupby(signature, key=type):
        first, start, run = len(offsets), struct.calcsize(whole), "="
        for x in group:
            if isinstance(x, Value):
                whole += (code := _CODES[x.type])
                offsets.append(struct.calcsize(whole) - struct.calcsize(code))
                sources.append(-1 if x == _FLAG_ADDRESS else x.name)
            else:
                # The run need not start at an aligned offset, so its padding is spelt out.
                end, code = start + struct.calcsize(run), _CODES[x].replace("P", "Q")
                padding = -end % struct.calcsize(code)
                offsets.append(end + padding)
                run += "x" * padding + code
        if run != "=":
            whole += f"{struct.calcsize(run)}s"
            runs.insert(0, (struct.Struct(run), slice(first, len(offsets))))
            sources.append(-1 - len(runs))
    return _Packing(whole, tuple(offsets), tuple(runs), tuple(sources), {})


def _picker(packing: _Packing, frame: Frame) -> _Picker:
    places = [frame.index(x) if isinstance(x, str) else x for x in packing.sources]
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[i] for i in places]


class ArgumentBlock:
    """A launch's arguments as one C struct: `struct.pack(format, *pick(values + constants))`."""

    def __init__(
        self,
        arguments: Sequence[Argument],
        frame: Frame,
        device: "Kernels | None" = None,
        split: _Split | None = None,
    ) -> None:
        self.frame = frame
        packing, numbers = split or _Split.of(arguments)
        self.format = packing.format
        # Where each argument starts, in bytes.
        self.offsets = list(packing.offsets)
        packed = [run.pack(*numbers[place]) for run, place in packing.runs]
        # The last stands for the address of the error flag, which differs from thread to thread.
        self.constants: tuple[bytes | int, ...] = (*packed, 0)
        self._flagged_device = device if -1 in packing.sources else None
        if split is None:
            self.pick = _picker(packing, frame)
        else:
            kept, names = packing.pickers, frame.names
            self.pick = kept.get(names) or kept.setdefault(names, _picker(packing, frame))

    @property
    def differs_by_thread(self) -> bool:
        return self._flagged_device is not None

    def own_constants(self) -> tuple[bytes | int, ...]:
        """`constants`, with the calling thread's error flag."""
        device = self._flagged_device
        return *self.constants[:-1], device.error_flag() if device else 0


class ArgumentBuffer:
    """One thread's packed arguments, and the `extra` array by which CUDA and HIP take them.

    The driver has copied them by the time a launch returns.
    """

    def __init__(self, arguments: ArgumentBlock, end_tag: int) -> None:
        self._arguments, self._layout = arguments, _compiled(arguments.format)
        self._constants, size = arguments.own_constants(), self._layout.size
        # One piece of memory has the arguments, then their size, then `extra`.
        end = size + -size % _WORD_BYTES
        self._block = (ctypes.c_char * (end + _TRAILER.size))()
        block = ctypes.addressof(self._block)
        tags = _BUFFER_POINTER, block, _BUFFER_SIZE, block + end, end_tag
        _TRAILER.pack_into(self._block, end, size, *tags)
        self.extra = block + end + _WORD_BYTES
        # What it holds now. A plan, and most loops, never change that.
        self.values: Values = ()

    def fill(self, values: Values) -> None:
        self.values = ()  # Or an interrupt would leave new arguments under the old values' name.
        self._layout.pack_into(self._block, 0, *self._arguments.pick(values + self._constants))
        self.values = values


class Kernels(Protocol):
    def launcher(self, launch: Launch, arguments: ArgumentBlock) -> Launcher:
        """Compile and load the kernel, unless that was done before."""

    def local_bytes(self, kernel: Kernel) -> int:
        """The memory that each thread keeps outside its registers, or 0 if that is not known."""
        return 0

    def error_flag(self) -> int:
        """The address at which the calling thread's kernels report bad indices, or 0."""
        return 0
