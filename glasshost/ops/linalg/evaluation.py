"""A graph's values in NumPy, for a batch of problems at once."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from glasshost.ops.linalg.graph import MOST_ELEMENTS, Graph, Refs, refs_to, sources
from glasshost.ops.linalg.lapack import Batch
from glasshost.ops.linalg.primitives import PRIMITIVES

# Given a primitive's name and its operands, it gives the results.
Apply = Callable[..., Sequence[Batch]]


def apply_primitive(name: str, *operands: Batch) -> Sequence[Batch]:
    return PRIMITIVES[name].evaluate(*operands)


def evaluate(
    graph: Graph, arguments: Sequence[Batch], dtype: Any, apply: Apply = apply_primitive
) -> list[Batch]:
    """The arguments and the results have one batch axis, which is 1 where all problems share one.

    The results are new arrays of `dtype`, whatever type the graph gives them.
    """
    values = dict(enumerate(arguments))
    of_nodes, of_results, dead = _schedule(graph)
    for place, (node, gathers) in enumerate(zip(graph.nodes, of_nodes, strict=True)):
        results = apply(node.primitive, *(x(values, dtype) for x in gathers))
        for value, x in zip(graph.values_of[place], results, strict=True):
            values[value] = x.astype(dtype, copy=False)
        for value in dead[place]:
            del values[value]
    made = (x(values, dtype) for x in of_results)
    return [x.copy() if any(np.may_share_memory(x, y) for y in arguments) else x for x in made]


class _Gather:
    """Makes an operand contiguous, so that the choice of NumPy's loops follows no one's strides.

    With `may_transpose` it may give the transpose of a contiguous array, which BLAS reads as it is.
    """

    def __init__(self, graph: Graph, refs: Refs, may_transpose: bool = False) -> None:
        self._is_transposed = may_transpose and _is_whole(graph, refs.T) and min(refs.shape) > 1
        refs = refs.T if self._is_transposed else refs
        self._shape, flat = refs.shape, refs.ravel()
        self._constants = np.array([graph.constants[~x] if x < 0 else 0 for x in flat.tolist()])
        # Each value that it reads, the places that come from it, and their places in the value.
        self._parts = [
            (value, places, flat[places] % MOST_ELEMENTS)
            for value in sources(refs)
            for places in np.nonzero(flat // MOST_ELEMENTS == value)
        ]
        self._is_from_one = [len(places) for _, places, _ in self._parts] == [flat.size]
        self._is_whole = _is_whole(graph, refs)

    def __call__(self, values: dict[int, Batch], dtype: Any) -> Batch:
        gathered = values[self._parts[0][0]] if self._is_whole else self._gathered(values, dtype)
        x = np.ascontiguousarray(gathered, dtype).reshape(len(gathered), *self._shape)
        return x.swapaxes(-1, -2) if self._is_transposed else x

    def _gathered(self, values: dict[int, Batch], dtype: Any) -> Batch:
        flat = [values[x].reshape(len(values[x]), -1) for x, _, _ in self._parts]
        if self._is_from_one:
            return flat[0].take(self._parts[0][2], axis=1)
        gathered = np.tile(self._constants.astype(dtype), (max(map(len, flat), default=1), 1))
        for source, (_, places, own) in zip(flat, self._parts, strict=True):
            gathered[:, places] = source[:, own]
        return gathered


def _is_whole(graph: Graph, refs: Refs) -> bool:
    """Whether they are all of one value's elements, in order."""
    values = sources(refs)
    return len(values) == 1 and np.array_equal(
        refs.ravel(), refs_to(values[0], graph.shapes[values[0]]).ravel()
    )


@lru_cache(maxsize=64)
def _schedule(graph: Graph) -> tuple[list[list[_Gather]], list[_Gather], list[list[int]]]:
    """How to make each node's operands and the results, and the values that die at each node."""
    dead: list[list[int]] = [[] for _ in range(len(graph.nodes) + 1)]
    for value, place in graph.last_uses.items():
        dead[place].append(value)
    of_nodes = [
        [_Gather(graph, x, node.primitive == "matmul") for x in node.operands]
        for node in graph.nodes
    ]
    return of_nodes, [_Gather(graph, x.refs) for x in graph.results], dead
