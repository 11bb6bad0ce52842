"""Where a recipe's steps find a call's operands, scalars and scratch."""

from collections.abc import Callable
from typing import Any, Protocol

from glasshost.core.problem import Problem

# What differs from call to call: operand addresses (0 if absent), scalars, scratch addresses.
# On a functional device each operand and scratch buffer is a `Slot`.
Values = tuple[Any, ...]
# A prepared step. It takes a call's values and a stream, and may run on many threads at once.
Launcher = Callable[[Values, int], object]
SCRATCH_ALIGNMENT = 256


class Request(Protocol):
    """A launch on fixed values and a fixed stream, which any thread may send.

    A launcher that can make one has the attribute `request_for(values, stream)`. A plan then sends
    it without a Python frame. A wrapper hides that attribute, and so is never skipped.
    """

    # It returns the driver's status, which is 0 for success.
    send: Callable[[], int]

    def recover(self, status: int) -> None:
        """After `send` has failed: launches in another way, or raises."""


class Declined(Exception):
    """A candidate backs out, with the reason and before writing anything. The next one runs."""


class Frame:
    """Tells steps where in a call's values to find each name, and lays out the scratch."""

    def __init__(
        self, problem: Problem, capturing: bool, dispatch: Callable[[Any], Any] | None = None
    ) -> None:
        self.problem = problem
        self._dispatch = dispatch
        # Whether the steps are being prepared in the middle of a graph capture.
        self.capturing = capturing
        self.names = (*problem.operands, *problem.scalars)
        # The bytes that were asked for, by name.
        self.scratch: dict[str, int] = {}
        self.scratch_offsets: list[int] = []
        self.scratch_bytes = 0
        # A step that calls a library adds a name for the code chosen, or "" if it is not told.
        self.algorithms: list[str] = []

    def dispatch(self, op: Any) -> Any:
        """The runner of another op, on specs, on the same device and under the same options."""
        if self._dispatch is None:
            raise Declined("has a subproblem, which only the host can dispatch")
        return self._dispatch(op)

    def index(self, name: str) -> int:
        try:
            return self.names.index(name)
        except ValueError:
            raise ValueError(
                f"a step of {self.problem.op} names {name!r}; its operands, scalars and scratch "
                f"are {', '.join(self.names)}"
            ) from None

    def reserve(self, name: str, nbytes: int) -> int:
        """Add a scratch buffer and return its index. It holds garbage when a call begins."""
        self.names += (name,)
        self.scratch[name] = nbytes
        self.scratch_offsets.append(self.scratch_bytes)
        self.scratch_bytes += -(-max(nbytes, 1) // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return len(self.names) - 1
