"""The threads that work on one problem. An algorithm is written once, for any team.

A matrix between two operations is a NumPy array of elements, each a scalar that the whole team
has, or a `Cell`. To compute, a team spreads a matrix's rows over its lanes: row `i` goes to lane
`i % lanes`, as its slot `i // lanes`. An array of scalars by slot and column then stands for the
whole matrix. A team of one thread has a slot for each row, so there that array is the matrix.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from glasshost.ops.linalg.kernels.code import Address, Code, Memory

# NumPy arrays of objects.
Elements = Any
Scalars = Any


@dataclass(frozen=True, slots=True)
class Cell:
    memory: Memory
    row: int
    column: int


class Step(NamedTuple):
    """One of a sweep over the columns. It may change `rows` from the column `at` on."""

    # The column's number in the whole matrix.
    k: Any
    rows: Scalars
    at: int
    # Its number in a loop of several steps.
    turn: Any = 0

    @property
    def rest(self) -> Scalars:
        return self.rows[:, self.at :]


class Workspace(Protocol):
    """Rows that a loop updates, and whose numbers may differ from lane to lane."""

    def read(self, row: Any) -> Scalars: ...

    def write(self, row: Any, values: Scalars, condition: Any) -> None: ...

    def elements(self) -> Elements: ...


class Team(ABC):
    lanes: int
    lane: Any
    # Whether a loop goes on until other problems are done with it too.
    shares_loops = False

    def __init__(self, code: Code) -> None:
        self.code = code

    def indices(self, count: int) -> Scalars:
        """The row in each slot. A lane that has none gets one of `count` or more."""
        return objects([self.lane + first for first in range(0, count, self.lanes)])

    def uniform(self, matrix: Elements, turn: Any = 0) -> Scalars:
        """Every element, in every lane. `turn` picks among the rows that a loop has `chosen`."""
        self.publish(matrix)

        def scalar(x: Any) -> Any:
            if type(x) is not Cell:
                return x
            return self.code.load(Address(x.memory, x.row, x.column, turn, int(turn != 0)))

        return np.frompyfunc(scalar, 1, 1)(matrix)

    def stages(self, steps: int, size: int) -> list[range]:
        """The steps of a sweep over `size` scalars, in groups that each have their own code."""
        return [range(k, k + 1) for k in range(steps)]

    def sweep(
        self, rows: Scalars, stage: range, *carried: Scalars, is_reversed: bool = False
    ) -> Iterator[Step]:
        """A stage's steps, which may also change the `carried` arrays.

        A loop gives them more columns than are left, which are zero and must stay so if they
        count. In reverse, a step must set its own column before it uses it.
        """
        yield Step(stage.start, rows, stage.start)

    def publish(self, matrix: Elements) -> None:  # noqa: B027
        """Make sure that its cells are in memory."""

    def set_aside(self, matrix: Elements) -> None:  # noqa: B027
        """The same, and from now on read them from there, which frees their registers."""

    def barrier(self) -> None:  # noqa: B027
        """After it the lanes see each other's stores, and hold nothing that they loaded before."""

    def any(self, conditions: Scalars) -> Any:
        return self.code.less(0, self.maximum(self.code.select(objects(conditions), 1, 0)))

    def any_in_loop(self, condition: Any) -> Any:
        """Over all the problems that share a loop."""
        return condition

    @abstractmethod
    def spread(self, matrix: Elements) -> Scalars:
        """A new array. A lane without a row gets any values."""

    @abstractmethod
    def held(self, rows: Scalars, count: int) -> Elements:
        """The matrix of `count` rows that the lanes hold."""

    @abstractmethod
    def gather(self, column: Scalars, start: int, stop: int) -> Scalars:
        """Those rows' values, in every lane."""

    @abstractmethod
    def chosen(self, rows: Scalars, is_chosen: Scalars, turn: Any = 0) -> Elements:
        """The one row for which the condition holds. With a loop's `turn`, each turn's is kept."""

    @abstractmethod
    def maximum(self, integers: Scalars) -> Any: ...

    @abstractmethod
    def exchange(self, rows: Scalars, positions: Scalars, k: Any, other: Any) -> None:
        """Swap the rows at positions `k` and `other`, by changing either array."""

    @abstractmethod
    def placed(self, rows: Scalars, positions: Scalars, count: int) -> Elements:
        """The matrix that has each row at its position."""

    @abstractmethod
    def workspace(self, rows: Scalars, count: int) -> Workspace: ...

    @abstractmethod
    def rounds(self, count: int) -> Iterator[Any]:
        """A loop in which the lanes work on a workspace's rows."""

    def store(self, memory: Memory, rows: Scalars, count: int, as_columns: bool = False) -> None:
        for first, index, values in zip(
            range(0, count, self.lanes), self.indices(count), rows, strict=True
        ):
            has_row, step = self.code.less(index, count), int(self.lanes > 1)
            if not as_columns:
                self.code.store(Address(memory, first, 0, self.lane, step, 0), values, has_row)
                continue
            for row, x in enumerate(values):
                self.code.store(Address(memory, row, first, self.lane, 0, step), [x], has_row)


class Thread(Team):
    """Every index is static, so all stays in registers, and what is known to be 0 is skipped."""

    lanes, lane = 1, 0

    def spread(self, matrix: Elements) -> Scalars:
        return self.uniform(matrix)

    def held(self, rows: Scalars, count: int) -> Elements:
        return rows.copy()

    def gather(self, column: Scalars, start: int, stop: int) -> Scalars:
        return column[start:stop].copy()

    def chosen(self, rows: Scalars, is_chosen: Scalars, turn: Any = 0) -> Elements:
        found = rows[-1].copy()
        for row, condition in zip(rows[:-1], is_chosen, strict=False):
            found = self.code.select(condition, row, found)
        return found

    def maximum(self, integers: Scalars) -> Any:
        return reduce(self.code.larger, integers)

    def any(self, conditions: Scalars) -> Any:
        return reduce(operator.or_, conditions)

    def exchange(self, rows: Scalars, positions: Scalars, k: int, other: Any) -> None:
        for column in rows.T:
            old = column[k]
            for i in range(k + 1, len(rows)):
                is_other = self.code.equal(other, i)
                column[k] = self.code.select(is_other, column[i], column[k])
                column[i] = self.code.select(is_other, old, column[i])

    def placed(self, rows: Scalars, positions: Scalars, count: int) -> Elements:
        return np.array([self.chosen(rows, self.code.equal(positions, i)) for i in range(count)])

    def workspace(self, rows: Scalars, count: int) -> Workspace:
        return _Variables(self.code, self.code.variable(rows))

    def rounds(self, count: int) -> Iterator[Any]:
        return iter(range(count))


@dataclass
class _Variables:
    code: Code
    variables: Scalars

    def read(self, row: int) -> Scalars:
        return self.code.read(self.variables[row])

    def write(self, row: int, values: Scalars, condition: Any) -> None:
        self.code.assign(self.variables[row], values)

    def elements(self) -> Elements:
        return self.code.read(self.variables)


def objects(items: Sequence[Any]) -> Scalars:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def is_column_major(matrix: Elements) -> bool:
    """Whether it lies in memory by columns."""
    first, below = matrix[0, 0], matrix[min(1, len(matrix) - 1), 0]
    return first is not below and type(first) is type(below) is Cell and first.row == below.row


def cells(memory: Memory, rows: int, columns: int) -> Elements:
    listed = [Cell(memory, row, column) for row in range(rows) for column in range(columns)]
    return objects(listed).reshape(rows, columns)
