"""The self-test of a first use: the user's op and layouts, on a short batch of our own values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.core.matrices import Matrices
from glasshost.dispatch import options
from glasshost.dispatch.plugins import registry
from glasshost.ops.linalg.cases.inputs import benign
from glasshost.ops.linalg.cases.matrices import batch_size
from glasshost.ops.linalg.problem import LinalgProblem, SmallProblems
from glasshost.verify.layouts import at_strides, junk, resembling
from glasshost.verify.oracle import Values
from glasshost.verify.self_test import Attempt
from glasshost.verify.trial import Trial

_KINDS, _WIDE_DRAWS = 5, 8
# A gathered argument's array has so many entries of each kind.
_ENTRIES = 7
# An operand keeps its very strides unless that takes more memory than this.
_MOST_BYTES = 4 << 20


def attempts(problem: LinalgProblem, selectors: list[str]) -> Iterable[Attempt]:
    build = partial(registry().definitions[problem.op].op, **dict(problem.constants))
    op = build(**dict.fromkeys(problem.argument_names))
    return ((partial(check_self_test, problem, op, lambda _: True), x) for x in selectors)


def check_self_test(
    p: SmallProblems, op: Any, is_telling: Callable[[Any], bool], trial: Trial
) -> None:
    """`op` lacks its arrays. It runs on one draw after another, until its check `is_telling`."""
    # A draw gives an operand that all problems share only one kind of value.
    matrices = p.merged[1] | {name: x.matrices for name, x in p.pools.items()}
    is_shared = (x.is_shared for name, x in matrices.items() if name not in p.outputs)
    fewest, has_told = _KINDS if any(is_shared) else 1, False
    # Some of the problems fail, so that the kernel's handling of that is tested too.
    with options(checked=False):
        for count, operands in enumerate(_draws(p), 1):
            trial.check(drawn := op.replacing(operands))
            has_told = has_told or is_telling(drawn)
            if has_told and count >= fewest:
                return


def _draws(p: SmallProblems) -> Iterator[dict[str, Values]]:
    """The kinds of value take turns in a batch. Each draw starts with another."""
    batch, operands = p.merged
    side = max(max(x.rows, x.columns) for x in operands.values())
    outer = [2] * (len(batch) - 1)
    short = (*outer, batch_size(side) >> len(outer) | 3) if batch else ()
    random = np.random.default_rng(0)
    for number in range(_KINDS + _WIDE_DRAWS):
        made = {}
        for name, x in operands.items():
            whole, cut, own = batch, short, p.shapes[name]
            if pool := p.pools.get(name):
                x, whole, cut = pool.matrices, (pool.size,), (_KINDS * _ENTRIES,)
            shape = x.layout(cut).shape
            if name in p.outputs:
                values = junk(shape, numpy_dtype(x.dtype))
            elif name in p.index_layouts:
                values = _indices(random, shape)
            else:
                values = _mixed(random, shape, number) if number < _KINDS else _wide(random, shape)
            placed = _laid_out(x, whole, values).squeeze(tuple(range(-2, -len(own))))
            if len(p.layouts[name].shape) == len(own):
                placed = placed.squeeze(tuple(range(len(cut))))
            elif name not in p.outputs:
                placed = np.broadcast_to(placed, (*cut, *own))
            made[name] = placed
        yield made


def _mixed(random: np.random.Generator, shape: tuple[int, ...], first_kind: int) -> Values:
    """Benign; normal, which needs pivoting; benign but for signs; at another scale; and zero."""
    problems = (*shape[:-2], 1, 1)
    kinds = (first_kind + np.arange(np.prod(problems)).reshape(problems)) % _KINDS
    x = benign(random, shape)
    is_diagonal = np.eye(shape[-2], shape[-1], dtype=bool) & (min(shape[-2:]) > 1)
    signs = np.where(is_diagonal, 1, random.choice([-1, 1], shape))
    scales = 2 ** random.uniform(-5, 5, problems)
    each = [x, random.standard_normal(shape), x * signs, x * scales, 0 * x]
    return np.asarray(np.choose(kinds, each))


def _indices(random: np.random.Generator, shape: tuple[int, ...]) -> Values:
    """Each problem picks an entry of the kind that its other operands have."""
    kinds = np.arange(np.prod(shape)).reshape(shape) % _KINDS
    return np.asarray(kinds + _KINDS * random.integers(0, _ENTRIES, shape))


def _wide(random: np.random.Generator, shape: tuple[int, ...]) -> Values:
    """Of either sign and any scale, for a function whose domain lies far from 1."""
    problems = (*shape[:-2], 1, 1)
    factors = random.choice([-1, 1, 1], problems) * 2 ** random.uniform(-12, 28, problems)
    return np.asarray(benign(random, shape) * factors)


def _laid_out(x: Matrices, batch: tuple[int, ...], values: Values) -> Values:
    model = x.layout(batch)
    same = replace(model, shape=values.shape)
    reach = abs(x.row_stride) * (x.rows - 1) + abs(x.column_stride) * (x.columns - 1)
    is_in_order = x.is_shared or (len(batch) == 1 and abs(x.batch_strides[0]) > reach)
    if is_in_order and same.span[1] - same.span[0] <= _MOST_BYTES:
        return at_strides(same, values)
    return resembling(model, values)
