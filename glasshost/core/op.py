"""An op holds the arrays and the settings of one computation."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from glasshost.arrays import Array, Layout
from glasshost.core import fields
from glasshost.core.checks import flag, is_array, require
from glasshost.core.fields import Operand, Setting
from glasshost.core.problem import Numerics, PlainProblem, Problem
from glasshost.core.unpacking import Family, Field, Unpacked, family_finder, parts_of, unpacker

T = TypeVar("T", bound="Op")


class Shaped(NamedTuple):
    """An array's shape and type. Under a tracer the sizes are symbols."""

    shape: tuple[Any, ...]
    dtype: str


Shapes = Mapping[str, Shaped | Layout]


class Op(ABC):
    """Something to compute. Building one checks nothing, so that it is cheap.

    A subclass is decorated with `declared`, and lists its arguments as a dataclass does.
    """

    __slots__ = ()

    # In snake case, as candidates, tables and torch know it.
    name: ClassVar[str]
    # For ops that share kernels: all their scalars in order, with a value for those that it lacks.
    shared_scalars: ClassVar[Mapping[str, float]] = {}

    # The arguments that its torch operator takes after all the others, so that the positional
    # calls of programs which were written before them stay valid.
    appended: ClassVar[tuple[str, ...]] = ()

    # False for an op that declares a subclass for each list of arguments. It has no torch schema.
    has_fixed_arguments: ClassVar[bool] = True

    # `declared` derives the rest.
    fields: ClassVar[tuple[Field, ...]]
    kinds: ClassVar[Mapping[str, Any]]
    scalars: ClassVar[tuple[str, ...]]
    # The field of each operand, in order. The first operand decides the results' library.
    own_operands: ClassVar[Mapping[str, str]]
    # The operands that `run` may return, and those that it does: one alone, or several as a tuple.
    possible_results: ClassVar[tuple[str, ...]]
    results: ClassVar[tuple[str, ...]]
    # Those that are written only if they are given.
    optional_outputs: ClassVar[tuple[str, ...]]
    # The operands that nested ops add, and for each nested op the places of its own among all.
    nested_operands: ClassVar[tuple[str, ...]]
    nested_places: ClassVar[Mapping[str, tuple[int, ...]]]
    # `scalars` is the first of these, followed by the second if any op is nested.
    own_scalars: ClassVar[tuple[str, ...]]
    nested_scalars: ClassVar[tuple[str, ...]]
    # What every new size would otherwise work out again: the names in `own_operands`, those that
    # are updated and those for which a number may stand; the class that may be nested in each
    # field; and the fields that are tuples.
    _own_names: ClassVar[tuple[str, ...]]
    _updated: ClassVar[tuple[str, ...]]
    _numbers: ClassVar[frozenset[str]]
    _nestable: ClassVar[tuple[tuple[str, type], ...]]
    _tuples: ClassVar[tuple[tuple[str, tuple[str, ...]], ...]]

    def validate(self, layouts: Mapping[str, Layout]) -> None:  # noqa: B027
        """Raise `OpError` unless the operands that are present, and the settings, make sense."""

    @abstractmethod
    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        """Of the results that it makes. The operands are valid, and their sizes may be symbols."""

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> Problem:
        """Validate the op. One whose candidates want more than layouts has a problem of its own."""
        for name, kind, default in self.fields:
            is_required = isinstance(kind, Operand) and not kind.may_be_none
            if is_required and default is dataclasses.MISSING and name not in layouts:
                require(layouts, name, (), ())
        shapes = self._validated_shapes(layouts)
        given = {**layouts, **{x: result_layout(layouts, x, y) for x, y in shapes.items()}}
        settings = (x.name for x in self.fields if isinstance(x.kind, Setting))
        return PlainProblem(
            self.name,
            given[self.results[0]],
            numerics,
            tuple((name, given[name]) for name in self.operands if name in given),
            declaration=(self.operands, self.scalars, self.outputs, self.updated),
            constants=tuple((x, getattr(self, x)) for x in settings if not self.kinds[x].scalars),
        )

    def _validated_shapes(self, layouts: Mapping[str, Layout]) -> dict[str, Shaped]:
        """A cached call skips validation, so that must not read what the cache's key leaves out."""
        scalars = self.scalar_settings
        hidden = [x for x, y in scalars.items() if y.split(self, getattr(self, x))[0] is None]
        without = copy.copy(self) if hidden else self
        for name in hidden:
            delattr(without, name)
        try:
            without.validate(layouts)
            return without.result_shapes(layouts)
        except AttributeError as error:
            if error.name not in hidden:
                raise
            raise TypeError(
                f"{type(self).__name__}.{error.name} is a run-time scalar, which validation "
                "cannot read; declare it with scalar(check=...)"
            ) from None

    def unpack(self) -> Unpacked:
        """The operands (None if absent), the call cache's key, and the scalars."""
        # Written at its first use, since most programs use few ops.
        kind, order = type(self), dict.fromkeys(self.own_scalars, 0.0) | dict(self.shared_scalars)
        kind.unpack = unpacker(kind, order)  # type: ignore[method-assign, assignment]
        return self.unpack()

    def unpack_family(self) -> Family:
        """What it shares with ops that differ only in their sizes, and those among its settings."""
        type(self).unpack_family = family_finder(self.fields)  # type: ignore[method-assign, assignment]
        return self.unpack_family()

    @classmethod
    def from_recording(cls, arguments: dict[str, Any]) -> Self:
        """From its arguments as a recording has them: specs, and JSON's types."""
        return cls(**arguments)

    @property
    def recorded_extras(self) -> dict[str, object]:
        """What `from_recording` needs beside the declared arguments, in JSON's types."""
        return {}

    @property
    def scalar_settings(self) -> dict[str, Setting]:
        """The settings that kernels get at run time, by their fields' names."""
        return {x: y for x, y in self.kinds.items() if isinstance(y, Setting) and y.scalars}

    @property
    def nested(self) -> dict[str, Any]:
        """The ops that stand for operands, by those operands' names."""
        found = {}
        for name, kind in self._nestable:
            if type(x := getattr(self, name)) is kind:
                found[name] = x
        return found

    @property
    def operands(self) -> tuple[str, ...]:
        return self._own_names + self.nested_operands if self.nested else self._own_names

    def _present_scalars(self) -> tuple[str, ...]:
        return self.own_scalars + self.nested_scalars if self.nested else self.own_scalars

    @property
    def written(self) -> tuple[str, ...]:
        """The operands that it writes: the results, then the others that are given."""
        if not self.optional_outputs and not self.nested:
            return self.results
        optional = (name for name in self.optional_outputs if self.operand(name) is not None)
        more = (
            name + self.kinds[name].nested.suffixes[result]
            for name, x in self.nested.items()
            for result in x.results
            if x.operand(result) is not None
        )
        return (*self.results, *optional, *more)

    @property
    def outputs(self) -> tuple[str, ...]:
        """Those of them whose old values do not count."""
        written, updated = self.written, self._updated
        return tuple(x for x in written if x not in updated) if updated else written

    @property
    def updated(self) -> tuple[str, ...]:
        return self._updated and tuple(x for x in self._updated if x in self.results)

    def may_be(self, name: str) -> tuple[str, ...]:
        """The inputs that a written operand may be, exactly."""
        allowed = self._kind_of(name).may_be if name in self.own_operands else None
        own = allowed.get(name) if isinstance(allowed, Mapping) else allowed
        return (own,) if isinstance(own, str) else own or ()

    def joined(self, results: Sequence[Array]) -> Array:
        """What `run` returns for these results."""
        return results[0] if len(self.results) == 1 else tuple(results)

    def split(self, returned: Array) -> dict[str, Array]:
        """What `run` returned, by name."""
        results = (returned,) if len(self.results) == 1 else returned
        return dict(zip(self.results, results, strict=True))

    def operand(self, name: str) -> Array:
        for outer, x in self.nested.items():
            for inner, suffix in self.kinds[outer].nested.suffixes.items():
                if name == outer + suffix:
                    return x.operand(inner)
        return self._own_operand(name)

    def _own_operand(self, name: str) -> Array:
        if (field := self.own_operands.get(name)) is None:
            return None
        value, parts = getattr(self, field), self.kinds[field].parts
        if parts and not self._is_tuple(field):
            return value if name == parts[0] else None
        return parts_of(field, value, parts)[parts.index(name)] if parts else value

    def _is_tuple(self, field: str) -> bool:
        switch = self.kinds[field].has_parts_if
        return not switch or flag(switch, getattr(self, switch))

    def _present_results(self) -> tuple[str, ...]:
        def is_present(name: str) -> bool:
            field = self.own_operands[name]
            if (kind := self.kinds[field]).may_be_none:
                return getattr(self, field) is not None
            return name not in kind.parts[1:] or self._is_tuple(field)

        return tuple(filter(is_present, self.possible_results))

    def arrays(self) -> dict[str, Array]:
        """The operands that are present, by name."""
        found, names = {}, self.operands
        are_fields = not self._tuples and names == self._own_names
        for name in names:
            x = getattr(self, name) if are_fields else self.operand(name)
            if x is not None and (name not in self._numbers or is_array(x)):
                found[name] = x
        return found

    def replacing(self, values: Mapping[str, Any]) -> Self:
        """The same op with other operands or settings."""
        other, rest = copy.copy(self), dict(values)
        for outer, x in self.nested.items():
            names = {x: outer + y for x, y in self.kinds[outer].nested.suffixes.items()}
            setattr(
                other, outer, x.replacing({x: rest.pop(y) for x, y in names.items() if y in rest})
            )
        tuples = {
            name: tuple(rest.pop(x, self.operand(x)) for x in own)
            for name, own in self._tuples
            if rest.keys() & {*own, self.kinds[name].has_parts_if}
        }
        for name, value in rest.items():
            setattr(other, name, value)
        for name, parts in tuples.items():
            is_tuple = other._is_tuple(name) and any(x is not None for x in parts)
            setattr(other, name, parts if is_tuple else parts[0])
        return other

    def _kind_of(self, operand: str) -> Operand:
        kind: Operand = self.kinds[self.own_operands[operand]]
        return kind


@dataclass_transform(
    eq_default=False,
    field_specifiers=(
        fields.read,
        fields.written,
        fields.updated,
        fields.constant,
        fields.scalar,
        fields.declare,
        fields.result_dtype_setting,
    ),
)
def declared(plain: type[T]) -> type[T]:
    """Makes an op's class a dataclass, and derives all that follows from its fields."""
    # With slots, an argument that is assigned under a wrong name raises.
    op: Any = dataclasses.dataclass(eq=False, repr=False, match_args=False, slots=True)(plain)
    listed = dataclasses.fields(op)
    if missing := [x.name for x in listed if "kind" not in x.metadata]:
        raise TypeError(f"{op.__name__}.{missing[0]} is not declared as an operand or a setting")
    op.fields = tuple(Field(x.name, x.metadata["kind"], x.default) for x in listed)
    op.kinds = {x.name: x.kind for x in op.fields}
    operands = {name: x for name, x in op.kinds.items() if isinstance(x, Operand)}
    op.own_operands = {part: name for name, x in operands.items() for part in x.parts or (name,)}
    written = {x: operands[y] for x, y in op.own_operands.items() if operands[y].access != "read"}
    op.possible_results = tuple(name for name, x in written.items() if x.is_result)
    do_vary = any(x.has_parts_if or x.may_be_none for x in written.values())
    op.results = property(Op._present_results) if do_vary else op.possible_results
    op.optional_outputs = tuple(name for name, x in written.items() if not x.is_result)
    settings = (x.number if isinstance(x, Operand) else x for x in op.kinds.values())
    op.own_scalars = tuple(op.shared_scalars) or tuple(
        name for x in settings if x for name in x.scalars
    )

    nested = {name: x.nested.suffixes.values() for name, x in operands.items() if x.nested}
    suffixes = dict.fromkeys(suffix for each in nested.values() for suffix in each if suffix)
    op.nested_operands = tuple(name + suffix for suffix in suffixes for name in nested)
    names = (*op.own_operands, *op.nested_operands)
    op.nested_places = {x: tuple(names.index(x + y) for y in each) for x, each in nested.items()}
    op.nested_scalars = tuple(f"{x}_{y}" for x in nested for y in op.kinds[x].nested.op.scalars)
    op.scalars = property(Op._present_scalars) if op.nested_scalars else op.own_scalars
    op._own_names = tuple(op.own_operands)
    op._updated = tuple(x for x in op.possible_results if written[x].access == "updated")
    op._numbers = frozenset(
        [x for x, field in op.own_operands.items() if operands[field].number]
        + [x + y.suffixes[z] for x in nested for y in (op.kinds[x].nested,) for z in y.op._numbers]
    )
    op._nestable = tuple((name, x.nested.op) for name, x in operands.items() if x.nested)
    op._tuples = tuple((name, x.parts) for name, x in operands.items() if x.parts)
    # Not those that were written for a base class.
    op.unpack, op.unpack_family = Op.unpack, Op.unpack_family
    return op  # type: ignore[no-any-return]


def result_layout(
    layouts: Mapping[str, Layout], name: str, result: Shaped, dtypes: Sequence[str] = ()
) -> Layout:
    """The array that was given for a result, if it fits, or else a new one's layout."""
    if name in layouts:
        return require(layouts, name, result.shape, dtypes or (result.dtype,))
    return Layout.contiguous(*result)
