"""The part of calling cuBLASLt or hipBLASLt that is the same for both.

The libraries are column-major, where our row-major `out` reads as `out.T = b.T @ a.T`. So their
A, B, C and D are our b, a, c and out, and an operand that is column-major is their transposed.
"""

import ctypes
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from operator import add, itemgetter
from typing import Any, ClassVar, TypeVar, cast

from glasshost.core.device import Device
from glasshost.core.frame import Declined, Frame, Launcher, Values
from glasshost.core.gpu import GpuDevice
from glasshost.core.matrices import Matrices
from glasshost.errors import DeviceError
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.records import cached_property, record

Handle = TypeVar("Handle")

# Some of the libraries' kernels put the batch in a grid dimension that ends at 65535.
_MAX_BATCH = 32768


def library_operands(p: GemmProblem) -> tuple[Matrices, Matrices, Matrices, Matrices]:
    return p.b, p.a, p.c or p.out, p.out


def _destroy(owned: list[tuple[Callable[[Any], object], Any]]) -> None:
    for destroy, handle in owned:
        destroy(handle)


class LibraryCall(ABC):
    """The descriptors and the algorithm for `count` GEMMs. Making one may raise `Declined`."""

    # The names of the buffers whose addresses `set_scales` takes.
    scales: ClassVar[tuple[str, ...]] = ()

    def __init__(self, device: GpuDevice, problem: GemmProblem, count: int) -> None:
        self.device, self.problem, self.count = device, problem, count
        # The scalars live here and the bias pointer in the descriptor, so threads take turns.
        self._lock = threading.Lock()
        self._scalars = ((ctypes.c_double if problem.dtype == "float64" else ctypes.c_float) * 2)()
        self._alpha = ctypes.addressof(self._scalars)
        self._beta = self._alpha + ctypes.sizeof(self._scalars) // 2
        self._epilogue: tuple[Any, ...] | None = None
        self._owned: list[tuple[Callable[[Any], object], Any]] = []

        self.descriptor = self.describe()
        if problem.bias:
            # The heuristic wants a pointer, of which it reads only the alignment.
            self.set_epilogue(256 + problem.bias.alignment, 0, 0)
        a, b, out = self.lay_out(problem.b), self.lay_out(problem.a), self.lay_out(problem.out)
        self.layouts = [a, b, self.lay_out(problem.c) if problem.c else out, out]
        self.algorithm, self.workspace_bytes = self.choose_algorithm()

    @classmethod  # noqa: B027 (most libraries need nothing)
    def start(cls, device: GpuDevice, capturing: bool) -> None:
        """Called before any is made, to set up what they share."""

    @abstractmethod
    def describe(self) -> Any: ...

    @abstractmethod
    def lay_out(self, x: Matrices) -> Any: ...

    @abstractmethod
    def choose_algorithm(self) -> tuple[int, int]:
        """The address of the algorithm, and the bytes of workspace that it needs."""

    def algorithm_name(self) -> str:
        """Equal for the calls that run the same code, or "" if the library does not tell."""
        return ""

    @abstractmethod
    def set_epilogue(self, bias: int, low: float, high: float) -> None:
        """Put what the problem uses of these into the descriptor."""

    def set_scales(self, addresses: Sequence[int]) -> None:  # noqa: B027 (most have none)
        """Put them into the descriptor."""

    @abstractmethod
    def matmul(self, arguments: Sequence[Any], stream: int) -> None:
        """Call the library with a handle, `arguments` and the stream."""

    def own(self, handle: Handle, destroy: Callable[[Handle], object]) -> Handle:
        if not self._owned:
            weakref.finalize(self, _destroy, self._owned).atexit = False
        self._owned.append((destroy, handle))
        return handle

    def run(
        self,
        addresses: Iterable[int],
        alpha: float,
        beta: float,
        epilogue: tuple[Any, ...],
        workspace: int,
        stream: int,
    ) -> None:
        a, b, c, d = zip(addresses, self.layouts, strict=True)
        with self._lock:
            self._scalars[0], self._scalars[1] = alpha, beta
            if epilogue != self._epilogue:
                self.set_epilogue(*epilogue[:3])
                self.set_scales(epilogue[3:])
                self._epilogue = epilogue
            operands = (self._alpha, *a, *b, self._beta, *c, *d)
            self.matmul(
                (self.descriptor, *operands, self.algorithm, workspace, self.workspace_bytes),
                stream,
            )


@record
class Matmul:
    """A recipe step: a problem that the library can take as it stands, with a row-major `out`."""

    call: type[LibraryCall]
    problem: GemmProblem
    # The row of the arrays `a`, `c` and `out` at which the problem begins.
    first_row: int = 0

    @cached_property
    def parts(self) -> list[tuple[int, list[int]]]:
        """For each call of the library: its number of products, and its operands' offsets."""
        p, parts, first = self.problem, [], 0
        steps = [(x.flat_stride(p.batch) or 0) * x.itemsize for x in library_operands(p)]
        starts = [0, *(self.first_row * x.row_stride * x.itemsize for x in library_operands(p)[1:])]
        while first < p.count:  # A `range` would confine a trace to this very count.
            offsets = [start + first * step for start, step in zip(starts, steps, strict=True)]
            parts.append((min(p.count - first, _MAX_BATCH), offsets))
            first += _MAX_BATCH
        return parts

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        gpu, p = cast(GpuDevice, device), self.problem
        counts = {count for count, _ in self.parts}
        with gpu.outside_capture():
            self.call.start(gpu, frame.capturing)
            calls = {count: self.call(gpu, p, count) for count in counts}
        frame.algorithms += [call.algorithm_name() for call in calls.values()]
        workspace_bytes = max(call.workspace_bytes for call in calls.values())
        workspace = frame.reserve("workspace", workspace_bytes) if workspace_bytes else None

        addresses = itemgetter(*[frame.index(x.name) for x in library_operands(p)])
        described = (p.bias.name if p.bias else "bias", "low", "high", *self.call.scales)
        epilogue = itemgetter(*map(frame.index, described))
        alpha, beta = frame.index("alpha"), frame.index("beta")
        parts = [(calls[count], offsets) for count, offsets in self.parts]

        def launch_parts(values: Values, stream: int) -> None:
            for call, offsets in parts:
                try:
                    call.run(
                        map(add, addresses(values), offsets),
                        1 if p.alpha == "one" else values[alpha],
                        values[beta] if p.c else 0,
                        epilogue(values),
                        0 if workspace is None else values[workspace],
                        stream,
                    )
                except Declined as declined:
                    if any(offsets):  # Too late to back out: part of the result is written.
                        raise DeviceError(str(declined)) from None
                    raise

        def launch(values: Values, stream: int) -> None:
            if gpu.is_current():
                launch_parts(values, stream)
            else:
                with gpu.current():
                    launch_parts(values, stream)

        return launch
