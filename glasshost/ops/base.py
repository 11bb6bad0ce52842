"""An op holds arrays. Its problem holds only what the choice of a kernel may depend on."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from glasshost.arrays import Array, Layout
from glasshost.ops.checks import is_array


class Numerics(NamedTuple):
    """The options that bear on a result's bits."""

    precision: str = "exact"
    batch_invariant: bool = False


@dataclass(frozen=True)
class Problem:
    """A validated op without its arrays."""

    # The names of a call's values: first the operands' addresses, then the scalars.
    operands: ClassVar[tuple[str, ...]]
    scalars: ClassVar[tuple[str, ...]]

    op: str
    result: Layout
    numerics: Numerics

    @property
    def kind(self) -> str:
        """What a vendor's library would choose its code by, the sizes aside."""
        return " ".join([self.op, self.result.dtype, *sorted(self.features)])

    @property
    def dtypes(self) -> dict[str, str]:
        """The type of each operand that is used, by its name in `operands`."""
        return {"out": self.result.dtype}

    @property
    def outputs(self) -> dict[str, Layout]:
        """The operands that are written whole, by their names in `operands`."""
        return {"out": self.result}

    @property
    def is_empty(self) -> bool:
        return not any(x.size for x in self.outputs.values())

    @property
    def features(self) -> frozenset[str]:
        """What a candidate must declare in order to be offered this problem."""
        return frozenset({"batch_invariant"} if self.numerics.batch_invariant else ())

    @property
    def index_layouts(self) -> dict[str, Layout]:
        """The operands whose values can be invalid, by their names in `operands`."""
        return {}

    def check_indices(self, arrays: Mapping[str, Array]) -> None:
        """Given those as NumPy arrays, raise `OpError` for an invalid value."""


@dataclass(frozen=True)
class LayoutProblem(Problem):
    # The operands that are present, by their names in `operands`.
    given: tuple[tuple[str, Layout], ...]

    @property
    def layouts(self) -> dict[str, Layout]:
        return dict(self.given)

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: x.dtype for name, x in self.given}

    @property
    def dtype(self) -> str:
        """That of the first operand."""
        return self.given[0][1].dtype


class Op(ABC):
    """Something to compute. Building one checks nothing, so that it is cheap."""

    __slots__ = ()

    # The operands that `run` returns: one as it is, or several as a tuple.
    results: ClassVar[tuple[str, ...]] = ("out",)
    # Whether they are written whole, and made if absent. If not, parts of them are changed.
    has_out: ClassVar[bool] = True
    # The operands for which a number may be given instead.
    may_be_numbers: ClassVar[tuple[str, ...]] = ()
    # The input, if any, that `out` may be.
    updatable: ClassVar[str | None] = None

    @property
    @abstractmethod
    def operands(self) -> tuple[str, ...]:
        """The names of its arrays. The first decides the result's library; "out" is last."""

    @abstractmethod
    def unpack(self) -> tuple[tuple[Array, ...], Hashable, tuple[float, ...]]:
        """The operands (None if absent), the traits, and the scalars.

        The traits key the call cache. They hold which operands are absent and all else that
        `problem` reads, bar the layouts; and enough shapes to tell most calls apart. Equal
        scalars must give equal results, so a zero has no sign.
        """

    @abstractmethod
    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> Problem:
        """Validate the op, given the layouts of the operands that are present."""

    @property
    def written(self) -> tuple[str, ...]:
        """The operands that it writes: the results first."""
        return self.results

    @property
    def outputs(self) -> tuple[str, ...]:
        """Those of them whose old values do not count."""
        return self.written if self.has_out else ()

    def joined(self, results: Sequence[Array]) -> Array:
        """What `run` returns for these results."""
        return results[0] if len(self.results) == 1 else tuple(results)

    def split(self, returned: Array) -> dict[str, Array]:
        """What `run` returned, by name."""
        results = (returned,) if len(self.results) == 1 else returned
        return dict(zip(self.results, results, strict=True))

    def operand(self, name: str) -> Array:
        return getattr(self, name)

    def arrays(self) -> dict[str, Array]:
        """The operands that are present, by name."""
        given = ((name, self.operand(name)) for name in self.operands)
        return {
            name: x
            for name, x in given
            if (is_array(x) if name in self.may_be_numbers else x is not None)
        }

    def replacing(self, arrays: Mapping[str, Array]) -> Self:
        """The same op on other arrays."""
        other = copy.copy(self)
        for name, array in arrays.items():
            setattr(other, name, array)
        return other
