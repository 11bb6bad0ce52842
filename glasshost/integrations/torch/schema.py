"""An operator's arguments, from its op's declaration. A schema has no unions, so some are split."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING
from typing import Any, NamedTuple

from glasshost.core.fields import Nested, Operand, Setting
from glasshost.core.op import Op
from glasshost.errors import OpError


class Argument(NamedTuple):
    name: str
    type: str
    default: object = None

    def __str__(self) -> str:
        default = f'"{self.default}"' if isinstance(self.default, str) else self.default
        return f"{self.type} {self.name}" + f"={default}" * (self.default is not MISSING)


def result_flag(op: type[Op]) -> str | None:
    """The setting that adds results. A schema fixes their number, so it is no argument."""
    return next(filter(None, (getattr(x, "has_parts_if", None) for x in op.kinds.values())), None)


def schema(op: type[Op], has_flag: bool = False) -> str:
    """It has no `out`. It returns the results that the op makes, and not those that it updates."""
    count = sum(
        len(x.parts) if x.parts and (has_flag or not x.has_parts_if) else 1
        for x in op.kinds.values()
        if isinstance(x, Operand) and x.access == "written" and x.is_result
    )
    returns = ", ".join(["Tensor"] * count)
    return f"({', '.join(map(str, arguments(op)))}) -> " + (
        returns if count == 1 else f"({returns})"
    )


def arguments(op: type[Op]) -> list[Argument]:
    own: list[Argument] = []
    for name, kind, default in op.fields:
        if name == result_flag(op):
            continue
        if isinstance(kind, Setting):
            own += (Argument(x or name, y, None if x else default) for x, y in kind.schema.items())
        elif kind.access == "updated":
            own.append(Argument(name, f"Tensor(a{len(own)}!)" + "?" * kind.may_be_none, MISSING))
        elif kind.access == "read":
            own.append(
                Argument(name, "Tensor" + "?" * kind.may_be_none, MISSING)
                if default is MISSING
                else Argument(name, "Tensor?")
            )
    nested = (x for name in op.nested_places for _, x in _of_nested(name, op.kinds[name].nested))
    return [*own, *nested]


def built(op: type[Op], given: Mapping[str, Any]) -> Op:
    """The op, from all of its operator's arguments."""
    values = {}
    for name, kind, _ in op.fields:
        if isinstance(kind, Setting):
            parts = [given[x or name] for x in kind.schema]
            values[name] = kind.from_schema(*parts) if kind.from_schema else parts[0]
        elif kind.access != "written" and (given[name] is not None or kind.may_be_none):
            values[name] = _operand(name, kind, given)
    return op(**values)


def _of_nested(name: str, nested: Nested) -> Iterator[tuple[str, Argument]]:
    """The nested op's further inputs and its settings, each with its own name for it."""
    kinds = nested.op.kinds  # type: ignore[attr-defined]
    for inner, suffix in nested.suffixes.items():
        if suffix and kinds[inner].access == "read":
            yield inner, Argument(name + suffix, "Tensor?")
    for inner in nested.settings:
        yield inner, Argument(f"{name}_{inner}", kinds[inner].schema[""].rstrip("?") + "?")


def _operand(name: str, kind: Operand, given: Mapping[str, Any]) -> object:
    if not kind.nested:
        return given[name]
    parts = dict(_of_nested(name, kind.nested))
    present = {inner: x for inner, y in parts.items() if (x := given[y.name]) is not None}
    if not present:
        return given[name]
    if (first := next(iter(parts))) not in present:
        raise OpError(f"{parts[next(iter(present))].name}: needs {parts[first].name}")
    return kind.nested.op(given[name], **present)
