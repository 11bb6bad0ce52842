"""Symbolic sizes: numbers that write down, as straight-line Python, all that is done with them.

Arithmetic adds an assignment to the trace. Whatever gives a plain value, such as a comparison, adds
a guard. So the traced code takes the same path for any sizes that pass the guards.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NoReturn, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class NotSymbolic(BaseException):
    """The traced code needs these inputs as plain numbers. No `except Exception` may hide that."""

    def __init__(self, inputs: frozenset[int]) -> None:
        self.inputs = inputs


def traceable_cache(maxsize: int) -> Callable[[F], F]:
    """As `lru_cache`, for a function whose arguments may hold symbols. Those calls are not kept."""

    def decorate(function: F) -> F:
        cached = lru_cache(maxsize)(function)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            try:
                return cached(*arguments)
            except NotSymbolic:
                return function(*arguments)

        vars(call)["cache_clear"] = cached.cache_clear
        return cast(F, call)

    return decorate


class Trace:
    """The body of a function. Where a guard fails, it returns the number of that line."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"ceil": math.ceil, "floor": math.floor}
        self._symbols: dict[str, Symbol] = {}
        self._guards: set[str] = set()

    def symbol(self, expression: str, value: Any, inputs: frozenset[int]) -> "Symbol":
        if (found := self._symbols.get(expression)) is None:
            found = Symbol(self, f"s{len(self.lines)}", value, inputs)
            self._symbols[expression] = found
            self.lines.append(f"{found.name} = {expression}")
        return found

    def guard(self, condition: str, holds: bool = True) -> bool:
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(f"if {'not ' * holds}({condition}): return {len(self.lines)}")
        return holds

    def compiled(self, result: str) -> Callable[[tuple[int, ...]], Any]:
        """A function of `sizes`. A fault, such as a division by zero, is one more failed guard."""
        body = "".join(f"\n        {line}" for line in (*self.lines, f"return {result}"))
        source = f"def replay(sizes):\n    try:{body}\n    except Exception:\n        return -1"
        exec(source, self.namespace)
        replay: Callable[[tuple[int, ...]], Any] = self.namespace.pop("replay")
        return replay

    def name(self, x: Any) -> str:
        """An expression for a symbol or a constant."""
        if type(x) is Symbol:
            return x.name
        if type(x) in (int, bool, str, type(None)):
            return f"({x!r})"
        self.namespace[name := f"c{id(x)}"] = x
        return name


def _binary(template: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method, and its reflected one."""

    def method(self: "Symbol", other: Any) -> Any:
        is_number = isinstance(other, int | float)
        return self.derive(template, function, self, other) if is_number else NotImplemented

    def reflected(self: "Symbol", other: Any) -> Any:
        is_number = isinstance(other, int | float)
        return self.derive(template, function, other, self) if is_number else NotImplemented

    return method, reflected


def _unary(template: str, function: Callable[[Any], Any]) -> Any:
    return lambda self: self.derive(template, function, self)


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        condition = f"{self.name} {sign} {self.trace.name(other)}"
        return self.trace.guard(condition, bool(function(self.value, _value(other))))

    return method


def _value(x: Any) -> Any:
    return x.value if type(x) is Symbol else x


class Symbol:
    """It is no subclass of `int`, whose value C code would read without leaving a guard."""

    __slots__ = ("inputs", "name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any, inputs: frozenset[int]) -> None:
        self.trace, self.name, self.value = trace, name, value
        # The places of the trace's inputs that it is computed from.
        self.inputs = inputs

    def derive(self, template: str, function: Callable[..., Any], *operands: Any) -> "Symbol":
        value = function(*map(_value, operands))
        inputs = self.inputs.union(*(x.inputs for x in operands if type(x) is Symbol))
        return self.trace.symbol(template.format(*map(self.trace.name, operands)), value, inputs)

    def specialised(self) -> Any:
        """Its value, to which the trace is confined from here on."""
        self.trace.guard(f"{self.name} == {self.trace.name(self.value)}")
        return self.value

    __add__, __radd__ = _binary("{} + {}", operator.add)
    __sub__, __rsub__ = _binary("{} - {}", operator.sub)
    __mul__, __rmul__ = _binary("{} * {}", operator.mul)
    __truediv__, __rtruediv__ = _binary("{} / {}", operator.truediv)
    __floordiv__, __rfloordiv__ = _binary("{} // {}", operator.floordiv)
    __mod__, __rmod__ = _binary("{} % {}", operator.mod)
    __pow__, __rpow__ = _binary("{} ** {}", operator.pow)
    __lshift__, __rlshift__ = _binary("{} << {}", operator.lshift)
    __rshift__, __rrshift__ = _binary("{} >> {}", operator.rshift)
    __and__, __rand__ = _binary("{} & {}", operator.and_)
    __or__, __ror__ = _binary("{} | {}", operator.or_)
    __neg__ = _unary("-{}", operator.neg)
    __abs__ = _unary("abs({})", abs)
    __ceil__ = _unary("ceil({})", math.ceil)
    __floor__ = _unary("floor({})", math.floor)
    bit_length = _unary("{}.bit_length()", int.bit_length)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    def __index__(self) -> int:
        return operator.index(self.specialised())

    def __int__(self) -> int:
        return int(self.specialised())

    def __float__(self) -> float:
        return float(self.specialised())

    def __repr__(self) -> str:
        return repr(self.specialised())

    def __format__(self, spec: str) -> str:
        """Refusals state sizes, and nothing reads them. In a result this text voids the trace."""
        return f"<{self.name}>"

    def __hash__(self) -> NoReturn:
        """A cache would keep the symbol, and hand it to a later call."""
        raise NotSymbolic(self.inputs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.value)
