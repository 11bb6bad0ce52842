"""A fused function on the CPU: its graph, in batched NumPy."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from glasshost.core.numpy_step import numpy_recipe
from glasshost.core.recipe import Recipe
from glasshost.ops.fuse.op import FusedProblem
from glasshost.ops.linalg.evaluation import Apply, apply_primitive, evaluate
from glasshost.ops.linalg.graph import Graph

# The problems are taken so many elements at a time, so that the values stay in the cache. With
# fewer problems than the second number, the calls for each node would cost more than that saves.
_CHUNK_ELEMENTS, _SHORTEST_CHUNK = 1 << 17, 512


def recipe(problem: FusedProblem) -> Recipe:
    return numpy_recipe(problem, compute)


def compute(p: FusedProblem, arrays: dict[str, Any], apply: Apply = apply_primitive) -> None:
    p.check_indices(arrays)
    step = _chunk_length(p.graph)
    readers = [_reader(p, name, arrays) for name in p.argument_names]
    outputs = [arrays[name] for name in p.outputs]
    for first in range(0, p.count, step):
        chunk: Any = slice(first, first + step) if p.batch else None
        if len(p.batch) > 1:
            chunk = np.unravel_index(np.arange(first, min(first + step, p.count)), p.batch)
        # Copied once, if at all: BLAS sums in another order if both factors are one array.
        arguments = [np.ascontiguousarray(read(chunk), p.dtype) for read in readers]
        results = evaluate(p.graph, arguments, p.dtype, apply)
        for out, x in zip(outputs, results, strict=True):
            out[chunk] = x


@lru_cache(maxsize=64)
def _chunk_length(graph: Graph) -> int:
    largest = max(1, *(rows * columns for rows, columns in graph.shapes))
    return max(_CHUNK_ELEMENTS // largest, _SHORTEST_CHUNK)


def _reader(p: FusedProblem, name: str, arrays: dict[str, Any]) -> Callable[[Any], Any]:
    """Given a chunk's index, it gives that argument with one batch axis."""
    x, own = np.asarray(arrays[name]), p.shapes.get(name, ())
    if pool := p.pools.get(name):
        # `np.take` would copy the whole of a pool that is not contiguous, for each chunk.
        index = _reader(p, pool.index_name, arrays)
        return lambda chunk: x[index(chunk)]
    if x.size == math.prod(own):
        return lambda chunk: x.reshape(1, *own)
    shape = *p.batch, *own
    return (x if x.shape == shape else np.broadcast_to(x, shape)).__getitem__
