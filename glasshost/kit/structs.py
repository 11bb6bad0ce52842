"""A kernel's argument structs. One list of named fields gives the C++ and the packed values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

from glasshost.core.kernel import Argument, Constant

_POINTER_BYTES = 8


class Pointer(NamedTuple):
    """A field that points to an operand or to scratch."""

    argument: Argument
    # The C++ type that it points to, with `const` if the kernel only reads it.
    element: str
    # The header that defines that type, if basics.h does not.
    header: str | None = None


class _Scalar(NamedTuple):
    name: str
    nbytes: int
    header: str | None = None


# The C++ type and the size of each type of `Argument` that is a number.
_NUMBERS = {
    "int32": _Scalar("int", 4),
    "int64": _Scalar("int64", 8),
    "float32": _Scalar("float", 4),
    "float64": _Scalar("double", 8),
}


class _Array(NamedTuple):
    element: _Scalar
    length: int


class _Field(NamedTuple):
    name: str
    type: "_Scalar | StructType"
    # Of an array field.
    length: int | None


@dataclass(frozen=True, eq=False)
class StructType:
    """A struct without its values. The generated source depends on this alone.

    Equal structs share one of these, so a key that holds it is hashed without walking its fields.
    """

    name: str
    fields: tuple[_Field, ...]
    header: str | None
    enumerators: tuple[str, ...]
    alignment: int | None
    flags: tuple[tuple[str, bool], ...]

    @cached_property
    def nbytes(self) -> int:
        *_, (_, offset, nbytes) = _offsets(self)
        return offset + nbytes + -(offset + nbytes) % (self.alignment or 1)


_Kind = _Scalar | _Array | StructType
_TYPES: dict[tuple[object, ...], StructType] = {}
# A list is an array field.
Field: TypeAlias = "Argument | Pointer | Struct | list[Argument]"
Fields = Mapping[str, Field]


class Struct:
    """Named fields with their values, in the order in which they are declared and packed.

    The kernel's source declares the struct, unless `header` does so because it has member
    functions. Either way the source asserts the offset and size of each field by its name, so a
    field that is missing or misspelt on one side fails to compile.

    `enumerators` are declared along with it, and count from 0. `flags` are members too, but the
    compiler knows their values, so they are a part of its type and take no room.
    """

    def __init__(
        self,
        name: str,
        fields: Fields,
        *,
        header: str | None = None,
        enumerators: tuple[str, ...] = (),
        alignment: int | None = None,
        flags: tuple[tuple[str, bool], ...] = (),
    ) -> None:
        arguments: list[Argument] = []
        kinds: list[_Kind] = []
        for key, value in fields.items():
            if isinstance(value, Struct):
                kinds.append(value.type)
                arguments += value.arguments
            elif isinstance(value, Pointer):
                kinds.append(_pointer(value.element, value.header))
                arguments.append(value.argument)
            elif isinstance(value, list):
                kinds.append(_Array(_number(key, *value), len(value)))
                arguments += value
            else:
                kinds.append(_NUMBERS.get(getattr(value, "type", "")) or _number(key, value))
                arguments.append(value)
        # Structs are shared between launches, so nothing in one can be changed.
        self.arguments: tuple[Argument, ...] = tuple(arguments)
        parts = name, tuple(fields), tuple(kinds), header, enumerators, alignment, flags
        self.type: StructType = _TYPES.get(parts) or _TYPES.setdefault(parts, _struct_type(*parts))

    def holding(self, *numbers: int) -> "Struct":
        """A struct of constants, with other values. That is much quicker than making one."""
        other = object.__new__(Struct)
        pairs = zip(numbers, self.arguments, strict=True)
        other.type, other.arguments = self.type, tuple([Constant(n, x.type) for n, x in pairs])
        return other


def _struct_type(
    name: str, keys: tuple[str, ...], kinds: tuple[_Kind, ...], *rest: Any
) -> StructType:
    fields = (
        _Field(key, *kind) if isinstance(kind, _Array) else _Field(key, kind, None)
        for key, kind in zip(keys, kinds, strict=True)
    )
    return StructType(name, tuple(fields), *rest)


@cache
def _pointer(element: str, header: str | None) -> _Scalar:
    return _Scalar(f"GLOBAL {element}*", _POINTER_BYTES, header)


@cache
def declarations(structs: tuple[StructType, ...]) -> str:
    """C++ that declares the structs and those within them, and asserts their layouts."""
    parts = dict.fromkeys(part for x in structs for part in _parts(x))
    headers = sorted({x.header for x in parts if x.header})
    lines = [*(f'#include "{name}"' for name in headers), "", "namespace glass {"]
    for part in parts:
        if isinstance(part, StructType):
            lines += _declaration(part)
    for x in structs:
        for path, offset, nbytes in _offsets(x):
            lines.append(f"GLASS_CHECK_FIELD({x.name}, {path}, {offset}, {nbytes});")
        lines.append(f'static_assert(sizeof({x.name}) == {x.nbytes}, "the host\'s size differs");')
    return "\n".join([*lines, "}  // namespace glass"])


def _number(name: str, *values: object) -> _Scalar:
    types = {getattr(x, "type", "") for x in values}
    if len(types) != 1 or not types <= _NUMBERS.keys():
        raise TypeError(f"{name}: expected a Pointer, or numbers of one type, not {values!r}")
    return _NUMBERS[types.pop()]


def _parts(x: _Scalar | StructType) -> Iterator[_Scalar | StructType]:
    """Every type that it needs, and then itself."""
    if isinstance(x, StructType):
        for field in x.fields:
            yield from _parts(field.type)
    yield x


def _declaration(x: StructType) -> Iterator[str]:
    for name in (*x.enumerators, *dict(x.flags), *(field.name for field in x.fields)):
        if not name.isidentifier():
            raise ValueError(f"{x.name}: {name!r} is not a C++ identifier")
    if x.enumerators:
        yield f"enum {{ {', '.join(x.enumerators)} }};"
    if not x.header:
        yield f"struct {f'alignas({x.alignment}) ' if x.alignment else ''}{x.name} {{"
        for name, value in x.flags:
            yield f"  CONST bool {name} = {str(value).lower()};"
        for name, kind, length in x.fields:
            yield f"  {kind.name} {name}{f'[{length}]' if length else ''};"
        yield "};"


def _leaves(x: StructType) -> Iterator[tuple[str, int, int]]:
    """The path of each field that is not a struct, the size of its elements, and their number."""
    for name, kind, length in x.fields:
        if isinstance(kind, StructType):
            yield from ((f"{name}.{path}", size, count) for path, size, count in _leaves(kind))
        else:
            yield name, kind.nbytes, length or 1


def _offsets(x: StructType) -> Iterator[tuple[str, int, int]]:
    """Each leaf's path, offset and size, as `ArgumentBlock` packs them: naturally aligned."""
    end = 0
    for path, itemsize, length in _leaves(x):
        offset = end + -end % itemsize
        yield path, offset, itemsize * length
        end = offset + itemsize * length
