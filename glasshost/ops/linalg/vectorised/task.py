"""A problem as a graph over a batch, and whether compiling that graph pays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from glasshost.core.matrices import Matrices
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.linalg.builder import Builder
from glasshost.ops.linalg.graph import Argument, Graph, Result
from glasshost.ops.linalg.problem import LinalgProblem, Pool, SmallProblems

# Beyond these sides, in float32 and in float64, a library's blocked code is faster than our loops.
_LONGEST_SIDES = {
    **dict.fromkeys(("solve_gen", "solve_pos", "solve_lower", "solve_upper"), (512, 448)),
    **dict.fromkeys(("slogdet", "cholesky"), (512, 448)),
    "qr": (448, 208),
    "eigh": (280, 152),
    "svd": (448, 256),
    "matmul": (32, 32),
}
# With so few columns, `Qr` and `Svd` may have so many rows. In float32, longer sums lose digits.
_FEW_COLUMNS, _MOST_ROWS = 64, (1 << 14, 1 << 30)
# With so many rows for each column, an SVD starts with a QR factorisation.
TALL = 8
# A smaller matrix would be mostly padding.
_SHORTEST_SIDE = 6


@dataclass(frozen=True)
class Task:
    graph: Graph
    dtype: str
    batch: tuple[int, ...]
    # Of the graph's arguments and then its results. Those that are not among `arrays` are numbers.
    names: tuple[str, ...]
    arrays: Mapping[str, Matrices]
    # Those arguments that are gathered. Their indices are among `arrays`.
    pools: Mapping[str, Pool] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return math.prod(self.batch)


def suits_loops(primitive: str, dtype: str, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether looped.py computes that primitive, for operands of those shapes."""
    longest = _LONGEST_SIDES.get(primitive, (0, 0))[dtype == "float64"]
    # An SVD of a wide matrix is that of its transpose.
    columns = min(shapes[0]) if primitive == "svd" else shapes[0][-1]
    if primitive in ("qr", "svd") and columns <= _FEW_COLUMNS:
        longest = _MOST_ROWS[dtype == "float64"]
    fits = all(0 < side <= longest for shape in shapes for side in shape)
    return fits and max(shapes[0]) >= _SHORTEST_SIDE


def has_loops(p: SmallProblems) -> bool:
    """Whether looped.py computes any of its primitives."""
    if not isinstance(p, LinalgProblem):
        nodes = p.graph.nodes
        return any(suits_loops(x.primitive, p.dtype, [y.shape for y in x.operands]) for x in nodes)
    # A large op has no graph.
    is_solve = p.op in ("solve", "inv")
    primitive = f"solve_{p.settings.get('assume_a', 'gen')}" if is_solve else p.op
    return suits_loops(primitive, p.dtype, [p.shapes[x] for x in p.argument_names])


def task_of(p: SmallProblems) -> Task:
    batch, arrays = p.merged
    return Task(p.graph, p.dtype, batch, (*p.argument_names, *p.outputs), arrays, p.pools)


def product_task(p: GemmProblem) -> Task:
    arrays = {x.name: x for x in (p.a, p.b, p.c, p.bias, p.out) if x}
    *inputs, out = arrays.values()
    numbers = (
        *["alpha"] * (p.alpha != "one"),
        *["beta"] * bool(p.c),
        *["low", "high"] * (p.activation == "clamp"),
    )
    shapes = tuple((x.name, (x.rows, x.columns)) for x in inputs)
    graph = _product_graph(shapes, numbers, p.activation)
    return Task(graph, p.dtype, p.batch, (*(x.name for x in inputs), *numbers, out.name), arrays)


@lru_cache(maxsize=256)
def _product_graph(
    shapes: tuple[tuple[str, tuple[int, int]], ...],
    numbers: tuple[str, ...],
    activation: str | None,
) -> Graph:
    builder = Builder([*(Argument(x) for _, x in shapes), *[Argument((), True)] * len(numbers)])
    given = dict(zip((*(name for name, _ in shapes), *numbers), builder.arguments, strict=True))
    each, (x,) = builder.elementwise, builder.apply("matmul", given["a"], given["b"])
    if "alpha" in given:
        x = each("multiply", x, given["alpha"])
    if "c" in given:
        x = each("add", x, each("multiply", given["c"], given["beta"]))
    if "bias" in given:
        x = each("add", x, given["bias"])
    if activation:
        x = each("maximum", x, given.get("low", builder.constant(0)))
    return builder.finish([Result(each("minimum", x, given["high"]) if "high" in given else x)])
