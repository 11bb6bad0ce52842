"""Frozen dataclasses that are quick to make and to copy. Each new size makes dozens of them.

The standard library sets each field through `object.__setattr__`, and copies field by field.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import MISSING
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

__all__ = ["cached_property", "record", "replace"]

T = TypeVar("T")

_set = object.__setattr__
# The names of the fields of each record that can be copied without calling its `__init__`.
_FIELDS: dict[type, frozenset[str]] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(plain: type[T]) -> type[T]:
    """As `dataclass(frozen=True)`, with an `__init__` that sets all the fields at once."""
    kind: Any = dataclasses.dataclass(frozen=True, init=False)(plain)
    kind.__init__ = _initialiser(kind)
    if not hasattr(kind, "__post_init__"):
        _FIELDS[kind] = frozenset(x.name for x in dataclasses.fields(kind))
    return kind  # type: ignore[no-any-return]


def _initialiser(kind: Any) -> Callable[..., None]:
    names: dict[str, Any] = {"_set": _set, "MISSING": MISSING}
    positional, keywords, items = ["self"], list[str](), []
    for x in dataclasses.fields(kind):
        parameter = value = x.name
        if x.default is not MISSING:
            names[f"_{x.name}"], parameter = x.default, f"{x.name}=_{x.name}"
        elif x.default_factory is not MISSING:
            names[f"_{x.name}"], parameter = x.default_factory, f"{x.name}=MISSING"
            value = f"_{x.name}() if {x.name} is MISSING else {x.name}"
        (keywords if x.kw_only else positional).append(parameter)
        items.append(f"{x.name!r}: {value}")
    parameters = ", ".join([*positional, "*", *keywords] if keywords else positional)
    lines = [f"def initialise({parameters}):", f"_set(self, '__dict__', {{{', '.join(items)}}})"]
    if hasattr(kind, "__post_init__"):
        lines.append("self.__post_init__()")
    exec("\n    ".join(lines), names)
    initialiser: Callable[..., None] = names["initialise"]
    initialiser.__qualname__ = kind.__qualname__  # For the errors of a wrong call.
    return initialiser


if TYPE_CHECKING:  # They behave as these do, whose arguments mypy knows how to check.
    from dataclasses import replace
    from functools import cached_property
else:

    def replace(x, /, **changes):
        """As `dataclasses.replace`."""
        fields = _FIELDS.get(type(x))
        if fields is None or not fields.issuperset(changes):
            return dataclasses.replace(x, **changes)
        values = x.__dict__ | changes
        if len(values) > len(fields):
            for cached in values.keys() - fields:
                del values[cached]
        other = object.__new__(type(x))
        _set(other, "__dict__", values)
        return other

    class cached_property(functools.cached_property):
        """Without the lock that it has in Python 3.11, which costs more than most values do."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
