"""The computation of one small problem, as a graph of matrix operations.

A node's operand is a matrix of references, each to one element of an earlier value or to a
constant. So slicing, stacking and transposing need no nodes: they rearrange references, as NumPy
rearranges any integers.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasshost.ops.linalg.primitives import PRIMITIVES, Shape

# `value * MOST_ELEMENTS + place` for an element, counted row by row, and `~number` for a constant.
Refs = NDArray[np.int64]
MOST_ELEMENTS = 1 << 12


class Argument(NamedTuple):
    # Of one problem, with up to two axes.
    shape: tuple[int, ...]
    # A number that each call supplies, for the whole batch.
    is_number: bool = False


class Node(NamedTuple):
    primitive: str
    operands: tuple[Refs, ...]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(PRIMITIVES[self.primitive].shapes(*(x.shape for x in self.operands)))

    def work(self, lanes: int) -> int:
        """Roughly the instructions of one of so many lanes, were they all unrolled."""
        (rows, columns), last = self.operands[0].shape, self.operands[-1].shape[1]
        if self.primitive == "matmul":
            rows, last = max(rows, last), min(rows, last)
        elif not PRIMITIVES[self.primitive].can_fail:
            rows, columns, last = max(rows, columns), min(rows, columns), 2
        elif self.primitive in ("cholesky", "solve_pos", "solve_lower", "solve_upper"):
            last = columns // 4 + 1 + last * (self.primitive != "cholesky")
        else:
            last = (columns + last) * (4 if self.primitive in ("eigh", "svd") else 1)
        return int(math.ceil(rows / lanes) * columns * last)


class Result(NamedTuple):
    # With up to two axes.
    refs: Refs
    # "bool" or "int32", if it does not have the arguments' type.
    dtype: str | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    """Its values are numbered in order: the arguments, then each result of each node."""

    arguments: tuple[Argument, ...]
    constants: tuple[float, ...]
    nodes: tuple[Node, ...]
    results: tuple[Result, ...]

    @cached_property
    def shapes(self) -> list[Shape]:
        """Of each value."""
        own = (shape for node in self.nodes for shape in node.shapes)
        return [*(matrix_shape(x.shape) for x in self.arguments), *own]

    @cached_property
    def values_of(self) -> list[range]:
        """For each node, the numbers of its results."""
        ends = np.cumsum([len(self.arguments), *(len(x.shapes) for x in self.nodes)]).tolist()
        return list(map(range, ends, ends[1:]))

    @cached_property
    def last_uses(self) -> dict[int, int]:
        """For each value that is used, the last node to read it. The results count as one more."""
        readers = [*(x.operands for x in self.nodes), [x.refs for x in self.results]]
        return {value: place for place, each in enumerate(readers) for value in sources(*each)}

    @cached_property
    def work(self) -> int:
        """That of all its nodes, for one thread."""
        return sum(x.work(lanes=1) for x in self.nodes)

    @cached_property
    def can_fail(self) -> bool:
        return any(PRIMITIVES[x.primitive].can_fail for x in self.nodes)

    @cached_property
    def text(self) -> str:
        """As JSON, for recordings and for torch's graphs."""
        nodes = [[x.primitive, *map(_listed, x.operands)] for x in self.nodes]
        results = [[_listed(x.refs), x.dtype] for x in self.results]
        constants = [x.hex() for x in self.constants]
        return json.dumps([self.arguments, constants, nodes, results], separators=(",", ":"))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Graph {self.digest[:12]} of {len(self.nodes)} operations>"


def matrix_shape(shape: tuple[int, ...]) -> Shape:
    """A vector is one row."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


def refs_to(value: int, shape: tuple[int, ...]) -> Refs:
    first = value * MOST_ELEMENTS
    return np.arange(first, first + math.prod(shape), dtype=np.int64).reshape(shape)


def sources(*operands: Refs) -> list[int]:
    """The values that they refer to, in order."""
    values = set().union(*((x // MOST_ELEMENTS).ravel().tolist() for x in operands))
    return sorted(x for x in values if x >= 0)


def _listed(refs: Refs) -> list[Any]:
    return [refs.shape, refs.ravel().tolist()]
