"""What candidates are told of a batch of small problems."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from glasshost.arrays import Array, Layout
from glasshost.core.checks import require_within
from glasshost.core.matrices import Matrices, merge_batch_axes
from glasshost.core.problem import PlainProblem, Sizes
from glasshost.errors import OpError
from glasshost.ops.linalg.builder import Builder
from glasshost.ops.linalg.formulas import FORMULAS
from glasshost.ops.linalg.graph import Argument, Graph, Refs, Result, matrix_shape
from glasshost.records import cached_property, record, replace

REALS = ("float32", "float64")
FEATURES = frozenset({*REALS, "strided", "batch_invariant"})
# On a GPU. Jacobi's method holds two columns in a lane, and so has the lower one.
LARGEST_SIDE, LARGEST_JACOBI_SIDE = 64, 32
# A lane holds one row of a and of b, so more right-hand sides are solved in parts.
_MOST_RIGHT_SIDES = 32


class Pool(NamedTuple):
    """A gathered argument, of which each problem takes the matrix that its index picks."""

    # They have one batch axis, of `size` entries, which is not the problems' batch.
    matrices: Matrices
    size: int
    # The name of the operand that picks.
    index_name: str

    @property
    def stride(self) -> int:
        return self.matrices.batch_strides[0]


@record
class SmallProblems(PlainProblem):
    """A batch of problems, each of which is one evaluation of `graph`."""

    batch: tuple[int, ...]
    # For each operand in `given`: its shape in one problem.
    cores: tuple[tuple[int, ...], ...]

    @property
    def graph(self) -> Graph:
        raise NotImplementedError

    @property
    def argument_names(self) -> tuple[str, ...]:
        """The operand or scalar that each of the graph's arguments stands for."""
        return tuple(name for name, _ in self.given if name not in self.outputs)

    @property
    def index_names(self) -> Mapping[str, str]:
        """For each gathered argument, in order: the operand that is its index."""
        return {}

    @cached_property
    def pools(self) -> dict[str, Pool]:
        """By the names of the gathered arguments."""
        return {
            name: Pool(Matrices.of(name, _as_matrices(x, len(x.shape) - 1), 1), x.shape[0], index)
            for name, index in self.index_names.items()
            for x in [self.layouts[name]]
        }

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(zip(self.layouts, self.cores, strict=True))

    @cached_property
    def merged(self) -> tuple[tuple[int, ...], dict[str, Matrices]]:
        """The batch with as few axes as will do, and each operand as matrices over it.

        A pool is here as its first matrix, as if all problems shared that.
        """
        each = (
            replace(pool.matrices, batch_strides=(0,) * len(self.batch))
            if (pool := self.pools.get(name))
            else Matrices.of(name, _as_matrices(x, len(self.shapes[name])), len(self.batch))
            for name, x in self.given
        )
        batch, operands = merge_batch_axes(self.batch, list(each))
        return batch, {x.name: x for x in operands}

    @property
    def index_layouts(self) -> dict[str, Layout]:
        return {name: self.layouts[name] for name in self.index_names.values()}

    def check_indices(self, arrays: Mapping[str, Array]) -> None:
        for _, size, name in self.pools.values():
            # The CPU checks in every call, and the extremes are the quicker to find.
            if (index := arrays[name]).size and not 0 <= index.min() <= index.max() < size:
                require_within(name, index, 0, size - 1)

    @property
    def can_fail(self) -> bool:
        return True

    @property
    def failure_layouts(self) -> dict[str, Layout]:
        reals = {name: x for name, x in self.outputs.items() if x.dtype in REALS and x.size}
        return reals if self.can_fail else {}

    def check_failures(self, arrays: Mapping[str, Array]) -> None:
        is_nan = (np.isnan(x).reshape(*self.batch, -1).all(-1) for x in arrays.values())
        if len(failed := np.argwhere(np.all([*is_nan], 0))):
            which = f"problem {failed[0].tolist()}" if self.batch else "the problem"
            raise OpError(
                f"{self.given[0][0]}: {which} is singular, not positive definite or not finite; "
                f"{len(failed)} of {self.count} failed, and their results are NaN"
            )

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        inputs = (x for name, x in self.shapes.items() if name not in self.outputs)
        sides = (side for shape in inputs for side in shape)
        return {f"side_{i}": n for i, n in enumerate(sides)}, {"batch": self.count}


@record
class LinalgProblem(SmallProblems):
    @property
    def settings(self) -> dict[str, Any]:
        """For the op's formula."""
        return dict(self.constants) | ({"is_vector": True} if self._has_vector else {})

    @property
    def graph(self) -> Graph:
        shapes = tuple(self.shapes[x] for x in self.argument_names)
        results = tuple(self.shapes[x] for x in self.outputs if x != "info")
        has_info = "info" in self.outputs
        return _graph(self.op, shapes, tuple(self.settings.items()), results, has_info)

    @property
    def past_limit(self) -> str | None:
        most = LARGEST_JACOBI_SIDE if self.op in ("eigh", "svd") else LARGEST_SIDE
        for name in self.argument_names:
            if (side := max(self.shapes[name])) > most and not self.is_empty:
                return f"{name}: has a side of {side}; on a GPU {self.op} takes up to {most}"
        return None

    @property
    def _has_vector(self) -> bool:
        return any(len(self.shapes[x]) == 1 for x in self.argument_names)


@lru_cache(maxsize=256)
def _graph(
    op: str,
    shapes: tuple[tuple[int, ...], ...],
    settings: tuple[tuple[str, Any], ...],
    result_shapes: tuple[tuple[int, ...], ...],
    has_info: bool,
) -> Graph:
    builder = _SolvingInParts([Argument(x) for x in shapes])
    matrices = (x.reshape(matrix_shape(x.shape)) for x in builder.arguments)
    *made, info = FORMULAS[op](builder, *matrices, **dict(settings))
    *checked, _ = builder.with_failures([*made, info])
    results = [Result(x.reshape(shape)) for x, shape in zip(checked, result_shapes, strict=True)]
    return builder.finish([*results, *[Result(info.reshape(()), "int32")] * has_info])


class _SolvingInParts(Builder):
    def apply(self, primitive: str, *operands: Refs) -> tuple[Refs, ...]:
        a, b = operands[0], operands[-1]
        if not primitive.startswith("solve") or b.shape[1] <= _MOST_RIGHT_SIDES:
            return super().apply(primitive, *operands)
        (x, first), (y, second) = (self.apply(primitive, a, z) for z in np.array_split(b, 2, 1))
        return np.hstack([x, y]), self.elementwise("maximum", first, second)


def _as_matrices(x: Layout, ndim: int) -> Layout:
    """With two axes after the batch."""
    if ndim == 2:
        return x
    rank, added = len(x.shape) - ndim, 2 - ndim
    shape = (*x.shape[:rank], *[1] * added, *x.shape[rank:])
    return Layout(shape, (*x.strides[:rank], *[0] * added, *x.strides[rank:]), x.dtype, x.alignment)
