"""How an op declares its arguments: the arrays that it reads or writes, and its settings.

The call cache's key, the torch schema and the recording all follow from these, so none of them
can forget an argument.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from glasshost.core.checks import real_number

# Given the op and an argument's value: its part of the cache's key, then its run-time scalars.
# It raises `OpError` for a value that is never valid.
Split = Callable[[Any, Any], tuple[Any, ...]]
MayBe = str | tuple[str, ...] | Mapping[str, str | tuple[str, ...]] | None


@dataclass(frozen=True)
class Nested:
    """Another op, which may stand for an operand and is then computed as a part of this one."""

    op: type
    # For each of its operands: what follows the outer operand's name, to make its own. The names
    # of its scalars follow that name too, after an underscore.
    suffixes: Mapping[str, str]


@dataclass(frozen=True)
class Operand:
    # An operand that is "written" is made if it is absent, and its old values do not count.
    access: Literal["read", "written", "updated"]
    # Whether its shape is in the key. That only keeps the search short, as layouts are compared.
    is_keyed: bool = False
    # If it is a tuple of arrays: their names.
    parts: tuple[str, ...] = ()
    # The input, or the inputs, that it may be exactly. For a tuple, each part may have its own.
    may_be: MayBe = None
    # False for an operand that is written only if it is given, and that `run` does not return.
    is_result: bool = True
    nested: Nested | None = None
    # What takes a number that is given in place of the array.
    number: "Setting | None" = None
    # The name of a flag. Unless that is set, the tuple has only its first part, and is that array.
    has_parts_if: str | None = None
    # Whether it may be None, though it has no default.
    may_be_none: bool = False


@dataclass(frozen=True)
class Setting:
    """An argument that is no array."""

    split: Split
    # The type of each argument that stands for it in a torch schema. "" is its own name.
    schema: Mapping[str, str]
    scalars: tuple[str, ...] = ()
    # From those arguments to its value, if there are several.
    from_schema: Callable[..., object] | None = None
    # Whether `split` reads the op. If not, the default is split only once.
    reads_op: bool = False
    # Whether it may change from call to call as a shape does, so that dispatch may trace it as one.
    is_size: bool = False

    @property
    def is_dtype(self) -> bool:
        return self.schema.get("", "").startswith("ScalarType")


def declare(kind: Operand | Setting, default: object = MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind})


def read(*, default: object = MISSING, is_keyed: bool = True, nested: Nested | None = None) -> Any:
    """An input. With `default=None` it is optional."""
    return declare(Operand("read", is_keyed, nested=nested), default)


def written(
    *parts: str,
    default: None = None,
    may_be: MayBe = None,
    is_result: bool = True,
    has_parts_if: str | None = None,
) -> Any:
    """A result, or with `parts` a tuple of results."""
    kind = Operand("written", False, parts, may_be, is_result, has_parts_if=has_parts_if)
    return declare(kind, default)


def updated() -> Any:
    """An array of which the op changes some elements, and which it returns."""
    return declare(Operand("updated"))


def constant(
    schema: str,
    *,
    default: object = MISSING,
    key: Callable[[Any], Hashable] | None = None,
) -> Any:
    """A value that kernels may be chosen or compiled for. `schema` is its type in torch's terms.

    Calls share a kernel if their values have the same `key`, which is by default the value itself.
    """

    def split(op: object, value: object) -> tuple[object]:
        if key:
            return (key(value),)
        # Equal values can differ, as 1 and True do, or 0.0 and -0.0. `repr` is slower than `type`.
        return ((value, type(value) if isinstance(value, int | str | None) else repr(value)),)

    return declare(Setting(split, {"": schema}, is_size=schema == "SymInt?" and not key), default)


def scalar(
    name: str,
    *,
    default: object = MISSING,
    key: Callable[[float], Hashable] | None = None,
    check: Callable[[float], object] | None = None,
) -> Any:
    """A number that kernels get at run time, under `name`. `key` is all that `problem` may read.

    `check` sees each call's value, and raises `OpError` for an invalid one.
    """

    def split(op: object, value: object) -> tuple[Hashable, float]:
        # Equal scalars must give equal results, so a zero loses its sign.
        number = (value if type(value) is float else real_number(name, value)) or 0.0
        if check:
            check(number)
        return key(number) if key else None, number

    return declare(Setting(split, {"": "float"}, (name,)), default)


def result_dtype_setting(*, default: None = None) -> Any:
    """`out_dtype`: the type of a result that is not given."""
    return declare(Setting(lambda op, value: (value,), {"": "ScalarType?"}), default)
