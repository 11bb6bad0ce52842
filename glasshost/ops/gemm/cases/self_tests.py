"""Small self-tests of a product, for its first use."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.core.matrices import Matrices
from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.gemm.cases.mx_factors import largest_blocks, matrix_models, self_test_factor
from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.quantize.cases.self_tests import MX_SIDE, cut_side
from glasshost.verify.layouts import every_other, misaligned, padded
from glasshost.verify.oracle import Values
from glasshost.verify.self_test import Attempt
from glasshost.verify.trial import Trial

# A side is cut down by multiples of this, so that the self-test divides as the problem does.
_SIDE = 128
# The shortest that a long side, and a long k, are cut to: first, and if that is refused.
_SIZES = ((128, 512), (1024, 1024))
# Enough for several blocks of tiny problems; and more rows than kernels treat as few.
_ELEMENTS, _ROWS = 1 << 14, 4200


def gemm_self_tests(problem: GemmProblem) -> list[Callable[[Trial], None]]:
    return [partial(_check_self_test, problem, *sizes) for sizes in _SIZES]


def _check_self_test(p: GemmProblem, side: int, depth: int, trial: Trial) -> None:
    blocks = largest_blocks(p)
    m, n = cut_side(p.m, side, _SIDE, blocks[0]), cut_side(p.n, side, _SIDE, blocks[1])
    k = cut_side(p.k, depth, MX_SIDE if p.encoded else _SIDE, blocks[2])
    count = max(2, _ELEMENTS // (m * n), _ROWS // m if p.b.is_shared and n < _SIDE else 0)
    batch = (min(p.count, count),) if p.batch else ()
    kind, b_sides, sides = (Gemv, (k,), (m,)) if p.op == "gemv" else (Gemm, (k, n), (m, n))

    def integers(x: Matrices, *shape: int) -> Values:
        return trial.integers(shape if x.is_shared else (*batch, *shape), "float64")

    # Every other row's sums lie where the activations bend. The rest outgrow 16 bits, so that a
    # second rounding shows.
    a, b = integers(p.a, m, k), abs(integers(p.b, *b_sides)) * 3 + 1
    rows = a.reshape(a.size // max(k, 1), k)
    rows[::2] /= 2 ** (3 + k.bit_length() // 2)
    rows[1::2] = abs(rows[1::2]) * 3 + 1
    if p.numerics.precision == "exact":
        a *= 1 + 2**-12  # A bit that TF32 would drop.
    a = _laid_out_like(p.a, a, 2)
    if all(x.is_shared for x in (p.a, p.b, p.c) if x):  # Only an unread `c` had the batch.
        a = np.broadcast_to(a, (*batch, m, k))
    op = kind(
        a,
        _laid_out_like(p.b, b, len(b_sides)),
        c=p.c and _laid_out_like(p.c, integers(p.c, *sides) / 4, len(sides)),
        alpha={"one": 1, "zero": 0, "other": 0.75}[p.alpha],
        beta=0.5 if p.c else 1,
        bias=p.bias and _laid_out_like(p.bias, integers(p.bias, sides[-1]) * 0.75, 1),
        activation=Clamp(-1.5, 2.5) if p.activation == "clamp" else p.activation,
        out=_laid_out_like(p.out, np.full((*batch, *sides), np.nan), len(sides)),
        out_dtype=p.out.dtype,
    )
    for encoded in p.encoded:
        plain = op.operand(name := encoded.codes.name)
        models = matrix_models(encoded, p.batch, plain.ndim)
        setattr(op, name, self_test_factor(trial, p, encoded, models, plain))
    trial.check(op)


def _laid_out_like(x: Matrices, values: Values, rank: int) -> Values:
    """In the type, order and alignment of `x`, which decide how a kernel reads it."""
    flipped = rank == 2 and x.column_major
    values = values.astype(numpy_dtype(x.dtype))
    lines = np.ascontiguousarray(values.swapaxes(-1, -2)) if flipped else values
    if not x.has_dense_lines:
        lines = every_other(lines)
    elif rank == 2 and not x.is_dense:
        lines = padded(lines, by=(x.line_stride - x.length) % 8 or 8)
    elif x.alignment < 16:
        lines = misaligned(lines)
    return lines.swapaxes(-1, -2) if flipped else lines


def attempts(problem: GemmProblem, selectors: list[str]) -> Iterable[Attempt]:
    return product(gemm_self_tests(problem), selectors)
