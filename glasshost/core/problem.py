"""A problem is an op without its arrays: all that the choice of a kernel may depend on."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from glasshost.arrays import Array, Layout
from glasshost.arrays.layout import MAX_ALIGNMENT
from glasshost.records import cached_property, record

Sizes = dict[str, int]


class Numerics(NamedTuple):
    """The options that bear on a result's bits."""

    precision: str = "exact"
    batch_invariant: bool = False


@record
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
    def updated(self) -> tuple[str, ...]:
        """The operands of which some elements are written."""
        return ()

    @property
    def is_empty(self) -> bool:
        return all(0 in x.shape for x in self.outputs.values())

    @property
    def features(self) -> frozenset[str]:
        """What a candidate must declare in order to be offered this problem."""
        return frozenset({"batch_invariant"} if self.numerics.batch_invariant else ())

    @property
    def form_words(self) -> set[str]:
        """What else of it a tuning table tells apart, beside its features and its sizes."""
        return set()

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        """For tuning tables: the sizes that are fixed, and those that change as a program runs."""
        return {f"side_{axis}": n for axis, n in enumerate(self.result.shape)}, {}

    @property
    def index_layouts(self) -> dict[str, Layout]:
        """The operands whose values can be invalid, by their names in `operands`."""
        return {}

    def check_indices(self, arrays: Mapping[str, Array]) -> None:
        """Given those as NumPy arrays, raise `OpError` for an invalid value."""

    @property
    def failure_layouts(self) -> dict[str, Layout]:
        """The outputs whose values show that the op failed. `checked` reads them back."""
        return {}

    def check_failures(self, arrays: Mapping[str, Array]) -> None:
        """Given those as NumPy arrays, raise `OpError` for a failure."""

    @property
    def past_limit(self) -> str | None:
        """Which operand is past a size that the op states, if no candidate takes the problem."""
        return None


@record
class LayoutProblem(Problem):
    # The operands that are present, by their names in `operands`.
    given: tuple[tuple[str, Layout], ...]

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return dict(self.given)

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: x.dtype for name, x in self.given}

    @property
    def dtype(self) -> str:
        """That of the first operand."""
        return self.given[0][1].dtype

    @property
    def form_words(self) -> set[str]:
        return misalignment(x for _, x in self.given if x.dtype == self.dtype)


@record
class PlainProblem(LayoutProblem):
    """The problem of an op that has no class of its own for it. `given` has the results too."""

    # The names of the op's operands, of its scalars, of its outputs and of those that it updates.
    declaration: tuple[tuple[str, ...], ...]
    # Its settings that are no scalars, by name.
    constants: tuple[tuple[str, Hashable], ...]

    def setting(self, name: str) -> Any:
        return dict(self.constants)[name]

    @property
    def operands(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.declaration[0]

    @property
    def scalars(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.declaration[1]

    @cached_property
    def outputs(self) -> dict[str, Layout]:
        return {name: self.layouts[name] for name in self.declaration[2]}

    @property
    def updated(self) -> tuple[str, ...]:
        return self.declaration[3]

    @property
    def _absent(self) -> list[str]:
        """A word for each optional input that is not given."""
        return [f"{name}=None" for name in self.operands if name not in self.layouts]

    @property
    def is_empty(self) -> bool:
        return not any(x.size for x in self.outputs.values() or [self.result])

    @property
    def kind(self) -> str:
        return " ".join([super().kind, str(self.constants), *self._absent])

    @cached_property
    def features(self) -> frozenset[str]:
        is_strided = not all(x.is_contiguous for _, x in self.given if x.size)
        return super().features | {self.dtype, *["strided"] * is_strided}

    @property
    def form_words(self) -> set[str]:
        settings = (f"{x}={y!s}" for x, y in self.constants)  # `str` gives a symbol's value.
        return super().form_words | {*self._absent, *settings}

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        """Those of the first operand, whose first axis is taken for a batch."""
        sizes = {f"side_{axis}": n for axis, n in enumerate(self.given[0][1].shape)}
        growing = {"batch": sizes.pop("side_0")} if len(sizes) > 1 else {}
        return sizes, growing

    def __str__(self) -> str:
        sides = "x".join(map(str, self.given[0][1].shape))
        extras = [*sorted(self.features - {self.dtype}), *(f"{x}={y}" for x, y in self.constants)]
        return ", ".join([f"{self.op} {sides}", self.dtype, *extras])


def misalignment(operands: Iterable[Any]) -> set[str]:
    return {"misaligned" for x in operands if x.alignment < MAX_ALIGNMENT}
