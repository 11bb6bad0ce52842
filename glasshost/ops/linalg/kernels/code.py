"""The instructions that one thread runs, in static single assignment form.

Integers and truth values that are known as the code is made stay Python's own, so a mask such as
`row > k` costs nothing where a thread has all the rows. Arithmetic applies to each element of a
NumPy array of scalars, with broadcasting.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from math import gcd
from typing import Any, NamedTuple

import numpy as np

REAL, INT, BOOL = "real", "int", "bool"
_FOLDED = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}


def _operator(symbol: str, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Instruction", other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented
        return self.code.binary(symbol, *((other, self) if is_reflected else (self, other)))

    return apply


@dataclass(eq=False, slots=True)
class Instruction:
    """One with a `type` stands for the scalar that it computes."""

    code: "Code"
    op: str
    type: str | None
    operands: tuple[Any, ...]
    # A constant's value, a function's name, or the `Address` or the variable that it uses.
    detail: Any
    number: int
    # The least and the greatest value of an integer, where they are known.
    bounds: tuple[float, float] = (-np.inf, np.inf)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __mod__, __rshift__ = _operator("%"), _operator(">>")

    def __neg__(self) -> Any:
        if self.op == "constant":
            return self.code.real(-self.detail)
        return self.code.pure("negative", self.type, self)

    def __abs__(self) -> Any:
        if self.op == "constant":
            return self.code.real(abs(self.detail))
        return self.code.pure("call", REAL, self, detail="abs")

    def __bool__(self) -> bool:
        raise TypeError("the value is not known until the kernel runs")


@dataclass(eq=False)
class Memory:
    """One problem's matrix in shared memory; or, if it has `strides`, where the caller has it."""

    name: str
    rows: int
    pitch: int
    # The elements in the widest access that its start allows.
    vector: int
    dtype: str
    # Between rows and between columns, as C++ expressions.
    strides: tuple[str, str] | None = None
    # If the team holds it in registers, a row in each lane: those, by slot and column.
    registers: Any = None
    is_written: bool = True


class Address(NamedTuple):
    """An element, which moves `down` rows and `across` columns for each unit of `index`."""

    memory: Memory
    row: int
    column: int
    index: Any = 0
    down: int = 0
    across: int = 0

    @property
    def offset(self) -> int:
        return self.row * self.memory.pitch + self.column

    @property
    def step(self) -> int:
        return self.down * self.memory.pitch + self.across

    @property
    def vector(self) -> int:
        return gcd(self.memory.vector, self.step)


def for_each(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of a `Code` and scalars take arrays too, one element after another."""

    @wraps(method)
    def apply(self: "Code", *operands: Any) -> Any:
        if np.ndarray not in map(type, operands):
            return method(self, *operands)
        return np.frompyfunc(lambda *x: method(self, *x), len(operands), 1)(*operands)

    return apply


class Code:
    """It folds constants, and makes no instruction twice."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.instructions = np.dtype(dtype), list[Instruction]()
        self._constants: dict[str, Instruction] = {}
        self._known: dict[object, Instruction] = {}
        # Loads are shared only until a barrier, so that their registers do not live on.
        self._loads: dict[Memory, dict[object, Instruction]] = {}
        self.zero, self.one = self.real(0), self.real(1)

    def emit(self, op: str, type: str | None, *operands: Any, detail: Any = None) -> Instruction:
        made = Instruction(self, op, type, operands, detail, len(self.instructions))
        self.instructions.append(made)
        return made

    def pure(self, op: str, type: str | None, *operands: Any, detail: Any = None) -> Instruction:
        if (key := (op, type, detail, *operands)) not in self._known:
            self._known[key] = self.emit(op, type, *operands, detail=detail)
        return self._known[key]

    def real(self, x: Any) -> Instruction:
        if isinstance(x, Instruction):
            return x
        value = self.dtype.type(x)
        if (key := float(value).hex()) not in self._constants:
            self._constants[key] = Instruction(self, "constant", REAL, (), value, -1)
        return self._constants[key]

    @for_each
    def binary(self, symbol: str, x: Any, y: Any) -> Any:
        kind = REAL if REAL in (type_of(x), type_of(y)) else type_of(x)
        is_comparison = symbol in ("<", "<=", "==", "!=")
        if kind == REAL:
            x, y = self.real(x), self.real(y)
            if x.op == y.op == "constant":
                value = _FOLDED[symbol](x.detail, y.detail)
                return bool(value) if is_comparison else self.real(value)
        elif not isinstance(x, Instruction) and not isinstance(y, Instruction):
            return _FOLDED[symbol](x, y)
        if (known := self._identity(symbol, kind, x, y)) is not None:
            return known
        if symbol in "+*":
            x, y = sorted((x, y), key=_age)
        made = self.pure("binary", BOOL if is_comparison else kind, x, y, detail=symbol)
        if symbol == "+" and kind == INT:
            (a, b), (c, d) = _bounds(x), _bounds(y)
            made.bounds = a + c, b + d
        return made

    def less(self, x: Any, y: Any) -> Any:
        return self.binary("<", x, y)

    def at_most(self, x: Any, y: Any) -> Any:
        return self.binary("<=", x, y)

    def equal(self, x: Any, y: Any) -> Any:
        return self.binary("==", x, y)

    @for_each
    def fma(self, x: Any, y: Any, z: Any) -> Any:
        """The kernels are compiled not to contract, so this is the only fused multiply-add."""
        x, y = sorted((self.real(x), self.real(y)), key=_age)
        if _is_zero(x) or _is_zero(y) or _is_zero(z) or self.one in (x, y):
            return x * y + z
        return self.pure("call", REAL, x, y, self.real(z), detail="fma")

    @for_each
    def select(self, condition: Any, x: Any, y: Any) -> Any:
        if type_of(x) == REAL:
            x, y = self.real(x), self.real(y)
        if not isinstance(condition, Instruction) or x == y:
            return y if condition is False else x
        return self.pure("select", type_of(x), condition, x, y)

    @for_each
    def call(self, function: str, *operands: Any) -> Any:
        """One of elementary.h's, of reals."""
        kind = INT if function == "high_bits" else REAL
        return self.pure("call", kind, *map(self.real, operands), detail=function)

    @for_each
    def larger(self, x: Any, y: Any) -> Any:
        return self.select(self.less(x, y), y, x)

    @for_each
    def clamp(self, x: Any, low: int, high: int) -> Any:
        x = self.select(self.less(high, x), high, x)
        return self.select(self.less(x, low), low, x) if _bounds(x)[0] < low else x

    @for_each
    def convert(self, op: str, x: Any) -> Any:
        """From an integer to a real: by value with "to_real", or with "with_high_bits"."""
        return self.pure(op, REAL, x)

    def load(self, address: Address) -> Instruction:
        """The whole vector that holds the element is loaded, and serves its neighbours too."""
        place = address.offset % address.vector
        start = address._replace(column=address.column - place)
        loads = self._loads.setdefault(address.memory, {})
        where = address[1:] if address.memory.strides else (start.offset, start.index, start.step)
        if where not in loads:
            loads[where] = self.emit("load", None, address.index, detail=start)
        kind = INT if address.memory.dtype == "int32" else REAL
        return self.pure("element", kind, loads[where], detail=place)

    def store(self, address: Address, values: Sequence[Any], condition: Any = True) -> None:
        """Along a row, in the widest vectors that are aligned."""
        self._loads.pop(address.memory, None)
        while len(values) and condition is not False:
            size = gcd(address.vector, address.offset)
            while size > len(values):
                size //= 2
            self.emit("store", None, address.index, condition, *values[:size], detail=address)
            address, values = address._replace(column=address.column + size), values[size:]

    def barrier(self) -> None:
        self._loads.clear()
        self.emit("barrier", None)

    @for_each
    def variable(self, value: Any) -> Instruction:
        """What a loop carries from one turn to the next."""
        return self.emit("variable", type_of(value), value)

    @for_each
    def read(self, variable: Instruction) -> Instruction:
        return self.emit("read", variable.type, variable)

    @for_each
    def assign(self, variable: Instruction, value: Any) -> None:
        self.emit("assign", None, value, detail=variable)

    @contextmanager
    def loop(self, count: int) -> Iterator[Instruction]:
        outside = dict(self._known)
        self._loads.clear()
        turn = self.emit("loop", INT, detail=count)
        turn.bounds = 0, count - 1
        yield turn
        self.emit("end", None)
        self._known, self._loads = outside, {}

    @contextmanager
    def skipped_unless(self, condition: Any, *, is_rare: bool = False) -> Iterator[None]:
        """The code inside must change nothing where the condition fails, since it may still run."""
        outside = dict(self._known)
        self.emit("if", None, condition, detail=is_rare)
        yield
        self.emit("end_if", None)
        self._known, self._loads = outside, {}

    def _identity(self, symbol: str, kind: str, x: Any, y: Any) -> Any:
        """The result, if it needs no instruction. A product with a constant 0 is 0."""
        if kind == BOOL and bool in (type(x), type(y)):
            known, other = (x, y) if isinstance(x, bool) else (y, x)
            return other if known == (symbol == "&") else known
        if kind == INT and symbol in ("<", "<=", "=="):
            (a, b), (c, d) = _bounds(x), _bounds(y)
            if symbol == "==":
                return False if b < c or d < a else None
            always, never = _FOLDED[symbol](b, c), not _FOLDED[symbol](a, d)
            return True if always else False if never else None
        if symbol in "+-" and _is_zero(y):
            return x
        if symbol == "+" and _is_zero(x):
            return y
        if symbol == "*" and kind == REAL and (_is_zero(x) or _is_zero(y)):
            return self.zero
        if symbol in "*/" and self.one in (x, y):
            return x if y is self.one else y if symbol == "*" else None
        return None


def type_of(x: Any) -> str:
    if isinstance(x, Instruction):
        return x.type or ""
    return BOOL if isinstance(x, bool) else INT if isinstance(x, int) else REAL


def _age(x: Any) -> int:
    return x.number if isinstance(x, Instruction) else -1


def _bounds(x: Any) -> tuple[float, float]:
    return x.bounds if isinstance(x, Instruction) else (x, x)


def _is_zero(x: Any) -> bool:
    return bool(x.op == "constant" and x.detail == 0 if isinstance(x, Instruction) else x == 0)
