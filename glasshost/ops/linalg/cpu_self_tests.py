"""The self-tests of a first use, with the sides that only the CPU takes cut short."""

from collections.abc import Iterable

from glasshost.arrays import spec
from glasshost.dispatch.plugins import registry
from glasshost.ops.linalg.cases import self_tests
from glasshost.ops.linalg.problem import LARGEST_SIDE, LinalgProblem
from glasshost.ops.linalg.vectorised.task import TALL
from glasshost.verify.self_test import Attempt

# The same loops serve every longer side, for which the reference would take many seconds.
_LONGEST_SIDE = LARGEST_SIDE + 3


def attempts(p: LinalgProblem, selectors: list[str]) -> Iterable[Attempt]:
    shapes = {name: p.shapes[name] for name in p.argument_names}
    if any(side > _LONGEST_SIDE for shape in shapes.values() for side in shape):
        if p.op == "svd" and max(shapes["a"]) >= TALL * min(shapes["a"]):
            # It must stay tall, to run the same kernels.
            shapes["a"] = _LONGEST_SIDE, min(*shapes["a"], _LONGEST_SIDE // TALL)
        cut = {
            name: spec([2] * (len(x) - 1) + [min(side, _LONGEST_SIDE) for side in x], p.dtype)
            for name, x in shapes.items()
        }
        op = registry().definitions[p.op].op(**cut, **dict(p.constants))
        p = op.problem(cut, p.numerics)  # type: ignore[assignment]
    return self_tests.attempts(p, selectors)
