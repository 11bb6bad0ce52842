"""The graph that a GPU runs for gathered arguments, in which a bad index makes the results NaN."""

from functools import lru_cache, partial, reduce

import numpy as np

from glasshost.ops.linalg.builder import MOST_SOURCES, Builder, mapped
from glasshost.ops.linalg.graph import MOST_ELEMENTS, Argument, Graph, sources

# The most arrays that a node of a graph without gathers reads. One kernel can take that many.
_MOST_READ = 3 * MOST_SOURCES


@lru_cache(maxsize=256)
def with_index_checks(graph: Graph, gathered: tuple[int, ...]) -> Graph:
    """It takes one more number for each gathered argument: 1 if that index is valid, or else 0.

    The checks are ordinary nodes, so they stay right however the graph is cut into kernels.
    """
    if not gathered:
        return graph
    count = len(graph.arguments)
    builder = Builder([*graph.arguments, *[Argument((), is_number=True)] * len(gathered)])
    # The reference to the first element of each of the old graph's values.
    firsts = [i * MOST_ELEMENTS for i in range(count)]

    def moved(ref: int) -> int:
        if ref < 0:
            return int(builder.constant(graph.constants[~ref]))
        return firsts[ref // MOST_ELEMENTS] + ref % MOST_ELEMENTS

    for node in graph.nodes:
        operands = [mapped(moved, x) for x in node.operands]
        # A gathered argument is two arrays, and a node cannot be cut. It can be cut from copies.
        if sum(1 + (x in gathered) for x in sources(*operands)) > _MOST_READ:
            operands = [builder.add_node("copy", x)[0] for x in operands]
        made = builder.add_node(node.primitive, *operands)
        firsts += (int(x.flat[0]) if x.size else 0 for x in made)

    is_valid = reduce(partial(builder.elementwise, "multiply"), builder.arguments[count:])
    results = []
    for x in graph.results:
        refs, otherwise = mapped(moved, x.refs), builder.constant(0 if x.dtype else np.nan)
        results.append(x._replace(refs=builder.elementwise("where", is_valid, refs, otherwise)))
    return builder.finish(results)
