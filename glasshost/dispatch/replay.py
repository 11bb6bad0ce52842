"""Replaying a pure function of some sizes from its traces, as a tracing JIT does."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from glasshost.core.symbols import NotSymbolic, Symbol, Trace

T = TypeVar("T")
Sizes = tuple[int, ...]

# A trace costs about as much as this many replays save, so an exit is traced after so many misses.
HOT = 8
# After a trace has failed, the wait for the next try doubles up to this.
_LONGEST_WAIT = 512
_SAMPLES, _MOST_TRACES = 32, 256
_new, _set = object.__new__, object.__setattr__


class _Untraceable(Exception):
    pass


class _Exit:
    """Where the sizes go that have failed one guard. A tree's root is one too."""

    def __init__(self) -> None:
        # It returns the result, or the number of the guard that failed.
        self.replay: Callable[[Sizes], Any] | None = None
        self.exits: dict[int, _Exit] = {}
        self.samples: deque[Sizes] = deque(maxlen=_SAMPLES)
        self.wait = self.misses_left = HOT


class TraceTree(Generic[T]):
    """The traces of one function, whose result is no `int`. Each guard may lead to another."""

    def __init__(self) -> None:
        self._root, self._count = _Exit(), 0
        self._latest: Callable[[Sizes], Any] | None = None

    def replay(self, sizes: Sizes) -> T | None:
        """What the function would return, if a trace covers those sizes."""
        # Each trace has all its guards, and a size mostly takes the path of the one before it.
        if not self._latest or type(found := self._latest(sizes)) is int:
            found = self._follow(sizes)
        return None if isinstance(found, _Exit) else found

    def note_miss(self, sizes: Sizes, function: Callable[[Sizes], T]) -> None:
        """The function has had to be called for those sizes. If that is common, it is traced."""
        if not isinstance(place := self._follow(sizes), _Exit) or self._count >= _MOST_TRACES:
            return
        place.samples.append(sizes)
        place.misses_left -= 1
        if place.misses_left <= 0:
            place.wait = place.misses_left = min(2 * place.wait, _LONGEST_WAIT)
            if replay := _traced(function, sizes, list(place.samples)):
                # Another thread's trace may have exits by now, whose numbers are its own.
                place.replay = place.replay or replay
                place.samples.clear()
                self._count += 1

    def _follow(self, sizes: Sizes) -> T | _Exit:
        place = self._root
        while place.replay:
            if type(found := place.replay(sizes)) is not int:
                self._latest = place.replay
                return found  # type: ignore[no-any-return]
            place = place.exits.get(found) or place.exits.setdefault(found, _Exit())
        return place


def _traced(
    function: Callable[[Sizes], Any], sizes: Sizes, samples: Sequence[Sizes]
) -> Callable[[Sizes], Any] | None:
    """A trace for `sizes`, if one can be made that covers some other sample too."""
    while others := [x for x in samples if x != sizes]:
        trace = Trace()
        try:
            actual, symbolic = function(sizes), function(_inputs(trace, sizes, others))
            result = _Result(trace).expression(symbolic, actual) or trace.name(actual)
        except NotSymbolic as needed:
            samples = [x for x in others if all(x[i] == sizes[i] for i in needed.inputs)]
        except Exception:  # Then these sizes go on being dispatched in full.
            return None
        else:
            replay = trace.compiled(result)
            return replay if any(type(replay(x)) is not int for x in others) else None
    return None


def _inputs(trace: Trace, sizes: Sizes, others: Sequence[Sizes]) -> Sizes:
    """A symbol for each size that has varied. Sizes that have always been equal share one."""
    firsts: dict[Sizes, int] = {}
    inputs: list[Any] = []
    for i, seen in enumerate(zip(sizes, *others, strict=True)):
        first = firsts.setdefault(seen, i)
        varies = len(set(seen)) > 1
        inputs.append(
            trace.symbol(f"sizes[{first}]", seen[0], frozenset({first})) if varies else seen[0]
        )
        if first != i or not varies:
            trace.guard(f"sizes[{i}] == {trace.name(inputs[i])}")
    return tuple(inputs)


class _Result:
    """Writes the code that builds a result, from the traced one and the actual one side by side.

    Each part with no symbol in it must be equal in both, and is then shared by all the replays.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._written: dict[int, str | None] = {}

    def expression(self, symbolic: Any, actual: Any) -> str | None:
        """None for a part that is constant."""
        if symbolic is actual:
            return None
        if type(symbolic) is Symbol:
            _require(type(symbolic.value) is type(actual) and symbolic.value == actual)
            return symbolic.name
        _require(type(symbolic) is type(actual))
        if id(symbolic) not in self._written:
            name = None
            if built := self._built(symbolic, actual):
                name = f"r{len(self._trace.lines)}"
                self._trace.lines.append(f"{name} = {built}")
            self._written[id(symbolic)] = name
        return self._written[id(symbolic)]

    def _built(self, symbolic: Any, actual: Any) -> str | None:
        kind, name = type(actual), self._trace.name
        if kind in (tuple, list) or (isinstance(actual, tuple) and hasattr(kind, "_fields")):
            parts = [self.expression(*pair) for pair in zip(symbolic, actual, strict=True)]
            if not any(parts):
                return None
            items = "".join(f"{x or name(y)}, " for x, y in zip(parts, actual, strict=True))
            if kind is list:
                return f"[{items}]"
            return f"({items})" if kind is tuple else f"tuple.__new__({name(kind)}, ({items}))"
        if kind is dict:
            _require(list(symbolic) == list(actual))
            return self._items(symbolic, actual)
        if kind is partial:
            arguments = self._built(_parts(symbolic), _parts(actual))
            return arguments and f"{name(_partial)}(*{arguments})"
        if is_dataclass(kind):
            # A field that is in a slot would be neither compared nor rebuilt.
            _require(all(x.name in getattr(actual, "__dict__", ()) for x in fields(kind)))
            # Its cached properties are carried over too, where both have them.
            both = {key: x for key, x in vars(actual).items() if key in vars(symbolic)}
            values = self._items(vars(symbolic), both)
            return values and f"{name(_record)}({name(kind)}, {values})"
        _require(symbolic == actual)
        return None

    def _items(self, symbolic: dict[Any, Any], actual: dict[Any, Any]) -> str | None:
        name = self._trace.name
        parts = {key: self.expression(symbolic[key], x) for key, x in actual.items()}
        changes = ", ".join(f"{name(key)}: {x}" for key, x in parts.items() if x)
        return f"{name(actual)} | {{{changes}}}" if changes else None


def _require(condition: object) -> None:
    if not condition:
        raise _Untraceable


def _parts(x: partial[Any]) -> tuple[object, ...]:
    return x.func, x.args, x.keywords


def _partial(function: Callable[..., Any], arguments: Sequence[Any], keywords: Any) -> object:
    return partial(function, *arguments, **keywords)


def _record(kind: type, values: dict[str, Any]) -> object:
    record: object = _new(kind)
    _set(record, "__dict__", values)
    return record
