"""A fused function on the CPU: its graph, in batched NumPy."""

from typing import Any

import numpy as np

from glasshost.core.numpy_step import numpy_recipe
from glasshost.core.recipe import Recipe
from glasshost.ops.fuse.op import FusedProblem
from glasshost.ops.linalg.evaluation import evaluate

# The problems are taken so many elements at a time, so that the values stay in the cache.
_CHUNK_ELEMENTS = 1 << 16


def recipe(problem: FusedProblem) -> Recipe:
    return numpy_recipe(problem, _compute)


def _compute(p: FusedProblem, arrays: dict[str, Any]) -> None:
    p.check_indices(arrays)
    step = _CHUNK_ELEMENTS // max(1, *(rows * columns for rows, columns in p.graph.shapes))
    for first in range(0, p.count, step):
        places = np.arange(first, min(first + step, p.count))
        chunk: Any = np.unravel_index(places, p.batch) if p.batch else None
        if len(p.batch) == 1:
            chunk = slice(first, first + step)
        arguments = [_chunk_of(p, name, arrays, chunk) for name in p.argument_names]
        for name, x in zip(p.outputs, evaluate(p.graph, arguments, p.dtype), strict=True):
            arrays[name][chunk] = x


def _chunk_of(p: FusedProblem, name: str, arrays: dict[str, Any], chunk: Any) -> Any:
    x, own = arrays[name], p.shapes.get(name, ())
    if pool := p.pools.get(name):
        # `np.take` would copy the whole of a pool that is not contiguous, for each chunk.
        return x[_chunk_of(p, pool.index_name, arrays, chunk)]
    if np.size(x) == np.prod(own):
        return np.reshape(x, (1, *own))
    return np.broadcast_to(x, (*p.batch, *own))[chunk]
