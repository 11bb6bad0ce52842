"""Writes an op's `unpack` from its declaration, as `dataclasses` writes `__init__`.

It runs in every call, where a loop over the fields would cost as much as the launch.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING
from typing import Any, NamedTuple

from glasshost.arrays import Array
from glasshost.core.checks import flag, is_array
from glasshost.core.fields import Operand, Setting
from glasshost.errors import OpError

# The operands (None if absent), the cache's key, and the scalars.
Unpacked = tuple[tuple[Array, ...], Hashable, tuple[float, ...]]
# The cache's key without any size, and the name and value of each setting that is a size.
Family = tuple[Hashable, tuple[tuple[str, int], ...]]


class Field(NamedTuple):
    name: str
    kind: Operand | Setting
    default: object


def unpacker(op: Any, scalars: Mapping[str, float]) -> Callable[[Any], Unpacked]:
    """For an op's class. `scalars` has their order, and a value for any that no field gives."""
    source = _Source(op.fields, has_sizes=True)
    numbers = [source.scalars.get(name, repr(value)) for name, value in scalars.items()]
    lines = [f"key = {_tuple(source.key)}"]
    if source.nested:
        lines.append(f"if {' or '.join(source.nested.values())}:")
        lines += (f"    {x}" for x in _with_nested(op, source, numbers))
    return source.function([*lines, f"return {_tuple(source.arrays)}, key, {_tuple(numbers)}"])


def family_finder(fields: tuple[Field, ...]) -> Callable[[Any], Family]:
    source = _Source(fields, has_sizes=False)
    nested = (f"{test} and {x}.unpack_family()" for x, test in source.nested.items())
    return source.function([f"return {_tuple([*source.key, *nested])}, sizes"])


def parts_of(name: str, value: object, parts: tuple[str, ...]) -> tuple[Array, ...]:
    if value is None:
        return (None,) * len(parts)
    if not isinstance(value, tuple | list) or len(value) != len(parts):
        what = "a pair" if len(parts) == 2 else "a tuple"
        raise OpError(f"{name}: expected {what}, ({', '.join(parts)}); got {type(value).__name__}")
    return tuple(value)


class _Source:
    """Locals are numbered, so that no field's name can clash with one."""

    def __init__(self, fields: tuple[Field, ...], has_sizes: bool) -> None:
        self._has_sizes = has_sizes
        self.lines: list[str] = [] if has_sizes else ["sizes = ()"]
        self.arrays: list[str] = []
        self.key: list[str] = []
        self.scalars: dict[str, str] = {}
        # By local: the test of whether it is a nested op.
        self.nested: dict[str, str] = {}
        self.namespace: dict[str, Any] = {
            "_parts": parts_of,
            "_is_array": is_array,
            "_flag": flag,
        }
        for field in fields:
            self._add(field)

    def function(self, last_lines: list[str]) -> Callable[[Any], Any]:
        exec("\n    ".join(["def unpack(op):", *self.lines, *last_lines]), self.namespace)
        function: Callable[[Any], Any] = self.namespace["unpack"]
        return function

    def _add(self, field: Field) -> None:
        name, kind, _ = field
        x = f"x{len(self.lines)}"
        self.lines.append(f"{x} = op.{name}")
        if isinstance(kind, Setting):
            self._split(x, kind, field.default)
            if kind.is_size and not self._has_sizes:
                moved = f"{x}_key, sizes = int, (*sizes, ({name!r}, {x}))"
                self.lines.append(f"if type({x}) is int: {moved}")
            return
        arrays = [x]
        if kind.parts:
            arrays = [f"{x}_{i}" for i in range(len(kind.parts))]
            parts = f"_parts({name!r}, {x}, {kind.parts!r})"
            if switch := kind.has_parts_if:
                alone = _tuple([x, *["None"] * len(arrays[1:])])
                parts = f"{parts} if _flag({switch!r}, op.{switch}) else {alone}"
                parts = f"{alone} if op.{switch} is False else {parts}"
            self.lines.append(f"{_tuple(arrays)} = {parts}")
        if kind.number:
            arrays, default = [f"{x}_array"], self._constant(field.default)
            is_array = f"type({x}) is not float and _is_array({x})"
            self.lines.append(f"{x}_array, {x} = ({x}, {default}) if {is_array} else (None, {x})")
            self._split(x, kind.number, field.default)
        if kind.nested:
            self.nested[x] = f"type({x}) is {self._constant(kind.nested.op)}"
        for array in arrays:
            self.arrays.append(array)
            if kind.is_keyed and self._has_sizes:
                self.key.append(f"getattr({array}, 'shape', None)")
            if field.default is not MISSING or kind.may_be_none:
                self.key.append(f"{array} is None")

    def _split(self, x: str, setting: Setting, default: object) -> None:
        numbers = {name: f"{x}_{i}" for i, name in enumerate(setting.scalars)}
        split = f"{self._constant(setting.split)}(op, {x})"
        if default is not MISSING and not setting.reads_op:
            usual = self._constant(setting.split(None, default))
            split = f"{usual} if {x} is {self._constant(default)} else {split}"
        self.lines.append(f"{_tuple([f'{x}_key', *numbers.values()])} = {split}")
        self.key.append(f"{x}_key")
        self.scalars |= numbers

    def _constant(self, value: object) -> str:
        name = f"_constant{len(self.namespace)}"
        self.namespace[name] = value
        return name


def _with_nested(op: Any, source: _Source, numbers: list[str]) -> list[str]:
    """A nested op's first operand takes its place. Its others, and its scalars, follow the rest."""
    lines, numbers = [], list(numbers)
    arrays = [*source.arrays, *[""] * len(op.nested_operands)]
    for (x, test), (name, places) in zip(
        source.nested.items(), op.nested_places.items(), strict=True
    ):
        own = [f"{x}_array{i}" for i in range(len(places))]
        scalars = [f"{x}_scalar{i}" for i in range(len(op.kinds[name].nested.op.scalars))]
        absent = [x, *["None"] * len(own[1:]), *["0.0"] * len(scalars)]
        lines += [
            f"if {test}:",
            f"    {_tuple(own)}, {x}_key, {_tuple(scalars)} = {x}.unpack()",
            f"    key = key, {name!r}, {x}_key",
            "else:",
            f"    {_tuple([*own, *scalars])} = {_tuple(absent)}",
        ]
        for place, array in zip(places, own, strict=True):
            arrays[place] = array
        numbers += scalars
    return [*lines, f"return {_tuple(arrays)}, key, {_tuple(numbers)}"]


def _tuple(items: Any) -> str:
    return f"({''.join(f'{x}, ' for x in items)})"
