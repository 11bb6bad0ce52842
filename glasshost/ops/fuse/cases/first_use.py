"""The inputs and the self-test of a fused function, whose domain is not known."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from glasshost.ops.fuse.op import FusedProblem, op_class
from glasshost.ops.fuse.reference import expected_results
from glasshost.ops.linalg.cases.inputs import SmallInputs
from glasshost.ops.linalg.cases.self_tests import check_self_test
from glasshost.verify.inputs import Synthetic
from glasshost.verify.self_test import Attempt

# The rest repeat them. It is prime, and the entries that so many pick outgrow most caches.
_DRAWN_INDICES = 4_000_037


class FusedInputs(SmallInputs):
    def make(
        self, op: Any, problem: Any, name: str, random: np.random.Generator, is_even: bool
    ) -> Synthetic:
        for pool in problem.pools.values():
            if name == pool.index_name:
                low, high = (layout := op.operand(name)).span
                count = min(max((high - low) // layout.itemsize, 1), _DRAWN_INDICES)
                size = min(pool.size or 1, np.iinfo(layout.dtype).max)
                return Synthetic(layout, random.integers(0, size, count, layout.dtype))
        return super().make(op, problem, name, random, is_even)

    def may_give_nan(self, op: Any) -> bool:
        return True

    def with_telling_scalars(self, op: Any, problem: Any) -> Any:
        """They all differ, and they lie between 0 and 1, as the arrays' elements do."""
        values = np.linspace(0.75, 0.25, len(op.scalar_settings)).tolist()
        return op.replacing(dict(zip(op.scalar_settings, values, strict=True)))


def attempts(problem: FusedProblem, selectors: list[str]) -> Iterable[Attempt]:
    op = op_class(problem.trace)(*[None] * len(problem.trace.names), out=None)
    op = FusedInputs().with_telling_scalars(op, problem)
    return ((partial(check_self_test, problem, op, _is_telling), x) for x in selectors)


def _is_telling(op: Any) -> bool:
    """Whether the reference holds every element of the results to a number, in some problem."""
    batch_axes = tuple(range(len(op.batch_of(op.arrays()))))
    return all(np.isfinite(x.values).any(batch_axes).all() for x in expected_results(op))
