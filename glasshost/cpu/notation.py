"""Operators, loops and arrays that write LLVM IR, so that a kernel reads as it would in Python.

The body of a `for` over `span`, `chunks` or `repeat` runs once, and writes the loop's code.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from glasshost.cpu.vectors import INDEX, WORD, Vectors

Index: TypeAlias = "Number | int"

# ln 2 in two parts, of which the first has few enough bits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
# Adding it rounds a float32 to an integer, and leaves that as a biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


class Number:
    """An integer, a truth value, a real or a vector of reals. Beside a vector, a real is spread."""

    def __init__(self, code: "Writer", value: Any) -> None:
        self.code, self._value = code, value

    @property
    def value(self) -> Any:
        return self._value

    def _beside(self, other: Any) -> list[Any]:
        x = self.value
        y = other.value if isinstance(other, Number) else x.type(other)
        if x.type == y.type:
            return [x, y]
        return [z if z.type == self.code.reals else self.code.splat(z) for z in (x, y)]

    def _arithmetic(self, on_integers: str, on_reals: str, other: Any) -> "Number":
        x, y = self._beside(other)
        if x.type in (self.code.real, self.code.reals):
            return Number(self.code, getattr(self.code, on_reals)(x, y, flags=["contract"]))
        return Number(self.code, getattr(self.code, on_integers)(x, y))

    def _compared(self, relation: str, other: Any) -> "Number":
        x, y = self._beside(other)
        compare = self.code.icmp_signed if x.type == INDEX else self.code.fcmp_ordered
        return Number(self.code, compare(relation, x, y))

    __add__ = partialmethod(_arithmetic, "add", "fadd")
    __sub__ = partialmethod(_arithmetic, "sub", "fsub")
    __mul__ = partialmethod(_arithmetic, "mul", "fmul")
    __truediv__ = partialmethod(_arithmetic, "", "fdiv")
    __floordiv__ = partialmethod(_arithmetic, "udiv", "")
    __mod__ = partialmethod(_arithmetic, "urem", "")
    __and__ = partialmethod(_arithmetic, "and_", "")
    __lt__ = partialmethod(_compared, "<")
    __le__ = partialmethod(_compared, "<=")
    __gt__ = partialmethod(_compared, ">")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's number has no value yet; use `when` or `where`")

    def __invert__(self) -> "Number":
        return Number(self.code, self.code.not_(self.value))

    def __abs__(self) -> "Number":
        return self._call("fabs", self.value)

    def sqrt(self) -> "Number":
        return self._call("sqrt", self.value)

    def exp(self) -> "Number":
        """Of a float32 that is not positive. It gives 0 in place of a subnormal."""
        code, rounded = self.code, self * (1 / math.log(2)) + _ROUNDER
        n = rounded - _ROUNDER
        rest = self - n * _LN2_HIGH - n * _LN2_LOW
        series = rest * (1 / math.factorial(7)) + 1 / math.factorial(6)
        for power in reversed(range(6)):
            series = series * rest + 1 / math.factorial(power)
        bits = code.bitcast(rounded.value, code.like(rounded.value, WORD))
        scale = Number(code, code.bitcast(code.shl(bits, bits.type(23)), rounded.value.type))
        value: Number = series * scale
        return value.where(~(self < math.log(code.least_normal)), 0.0)

    def with_sign_of(self, other: "Number") -> "Number":
        return self._call("copysign", *self._beside(other))

    def where(self, condition: "Number", otherwise: Any) -> "Number":
        return Number(self.code, self.code.select(condition.value, *self._beside(otherwise)))

    def at_least(self, other: Any) -> "Number":
        return self.where(self > other, other)

    def at_most(self, other: Any) -> "Number":
        return self.where(self < other, other)

    def sum(self) -> "Number":
        """Of a vector's lanes."""
        return Number(self.code, self.code.total(self.value))

    def max(self) -> "Number":
        """Of a vector's lanes, of which none is NaN."""
        greatest = self.code.intrinsic("vector.reduce.fmax", self.value, flags=["nnan"])
        return Number(self.code, greatest)

    def _call(self, name: str, *operands: Any) -> "Number":
        return Number(self.code, self.code.intrinsic(name, *operands))


class Variable(Number):
    """A number that a loop or a branch can change."""

    def __init__(self, first: Number) -> None:
        super().__init__(first.code, first.code.local(first.value.type))
        self.set(first)

    @property
    def value(self) -> Any:
        return self.code.load(self._value)

    def set(self, x: Number) -> None:
        self.code.store(x.value, self._value)


class Chunk(Number):
    """As an index into a row, it stands for a vector's worth of elements from there."""

    def from_column(self, first: Number) -> Number:
        """Whether each lane's column is `first` or a later one."""
        code = self.code
        lanes = code.vector(INDEX)(list(range(code.lanes)))
        return Number(code, code.icmp_signed(">=", lanes, code.splat((first - self).value)))


@dataclass(frozen=True)
class Array:
    """Indexing takes off its first axis. Strides count bytes, and only dense rows have chunks.

    Elements are widened as they are read, and rounded as they are written.
    """

    address: Number
    dtype: str
    shape: Sequence[Number]
    strides: Sequence[Number]

    @property
    def rows(self) -> Number:
        return self.shape[0]

    @property
    def columns(self) -> Number:
        return self.shape[1]

    @property
    def T(self) -> "Array":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def upside_down(self) -> "Array":
        down, along = self.strides
        return replace(self.from_row(self.rows - 1), strides=(down * -1, along))

    def from_row(self, i: Index) -> "Array":
        return replace(self, address=self.address + self.strides[0] * i)

    def prefetch(self, i: Index) -> None:
        self.address.code.prefetch(self.from_row(i).address.value)

    def __getitem__(self, i: Index) -> Any:
        code, address = self.address.code, self.from_row(i).address
        if len(self.shape) > 1:
            return Array(address, self.dtype, self.shape[1:], self.strides[1:])
        x = code.load_widened(address.value, self.dtype, is_vector=isinstance(i, Chunk))
        return Number(code, x)

    def __setitem__(self, i: Index, x: Number) -> None:
        x.code.store_rounded(self.from_row(i).address.value, self.dtype, x.value)


class Writer(Vectors):
    @property
    def roundoff(self) -> float:
        return float(np.finfo(f"f{self.itemsize}").epsneg)

    @property
    def least_normal(self) -> float:
        return float(np.finfo(f"f{self.itemsize}").tiny)

    def constant(self, x: float) -> Number:
        return Number(self, INDEX(x) if isinstance(x, int) else self.real(x))

    def zeros(self) -> Variable:
        return Variable(Number(self, self.reals(0.0)))

    def when(self, condition: Number) -> AbstractContextManager[object]:
        branch: AbstractContextManager[object] = self.if_then(condition.value)
        return branch

    def scratch(self, *shape: int) -> Array:
        """Reals on the stack, which hold anything at first."""
        block = self.local(ir.ArrayType(self.reals, -(-math.prod(shape) // self.lanes)))
        steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        strides = [self.constant(self.itemsize * x) for x in steps]
        address = Number(self, self.ptrtoint(block, INDEX))
        return Array(address, f"float{8 * self.itemsize}", [*map(self.constant, shape)], strides)

    def transposed(self, rows: list[Number]) -> list[Number]:
        return [Number(self, x) for x in self.transpose([x.value for x in rows], self.lanes)]

    def span(self, first: Index, end: Index, step: int = 1) -> Iterator[Number]:
        start, stop = (x.value if isinstance(x, Number) else INDEX(x) for x in (first, end))
        with self.counting(start, stop, step) as i:
            yield Number(self, i)

    def backwards(self, end: Number) -> Iterator[Number]:
        return (end - 1 - i for i in self.span(0, end))

    def chunk_with(self, column: Number) -> Chunk:
        return Chunk(self, (column & -self.lanes).value)

    def chunks(self, first: Index, end: Index) -> Iterator[Chunk]:
        """Aligned ones that cover those columns, and so may reach beyond them on both sides."""
        return (Chunk(self, i.value) for i in self.span(first & -self.lanes, end, self.lanes))

    def exactly(self, first: Number, end: Number) -> Iterator[Number]:
        """Chunks as far as they fit, and then single columns. The body is written for each."""
        middle = first + ((end - first) & -self.lanes)
        yield from (Chunk(self, j.value) for j in self.span(first, middle, self.lanes))
        yield from self.span(middle, end)

    def repeat(self, condition: Callable[[], Number]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition().value, body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)
