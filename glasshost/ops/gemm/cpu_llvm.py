"""Which products `cpu.llvm` computes with vectors along a row. cpu_kernels.py has the code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from glasshost.core.device import Device
from glasshost.core.frame import Frame, Launcher
from glasshost.core.numpy_step import NumpyCall
from glasshost.ops.gemm.problem import GemmProblem

OPS = frozenset({"gemm", "gemv", "gather_gemm", "grouped_gemm", "segmented_gemm"})
FEW_ROWS, SMALL_MATRICES, INDEXED, SPLIT_K = "few_rows", "small_matrices", "indexed", "split_k"

# With more rows, a library that keeps a tile of sums in registers is the faster.
_MOST_ROWS = 4
# The widest vector's lanes, and a weight that NumPy widens in no time.
_K_UNIT, _FEWEST_WEIGHTS = 16, 1 << 14
# BLAS is the faster for longer sides.
_LONGEST_SIDE = 32
# With fewer products, the compile would take thousands of calls to repay.
_FEWEST_PRODUCTS = 512
# BLAS is slow for a deep product whose result has sides up to this, and from this K that shows.
_LONGEST_DEEP_SIDE, _LEAST_DEPTH = 8, 1 << 15


def algorithm(problem: Any) -> str | None:
    if problem.op not in OPS or problem.numerics.batch_invariant or "mx" in problem.features:
        return None
    if not isinstance(problem, GemmProblem):
        if _has_many_small_products(problem):
            return INDEXED
        has_experts = problem.op != "segmented_gemm"
        return FEW_ROWS if has_experts and _has_few_rows_for_each_expert(problem) else None
    if (p := problem).has_no_products:
        return None
    if p.a.itemsize == 2:
        p = _weights_last(p)
        return FEW_ROWS if not p.batch and p.m <= _MOST_ROWS and _has_weights(p) else None
    if not p.batch and p.k >= _LEAST_DEPTH and max(p.m, p.n) <= _LONGEST_DEEP_SIDE:
        return SPLIT_K if p.b.column_stride == 1 and min(p.m, p.n) > 1 else None
    fits = len(p.batch) == 1 and p.count >= _FEWEST_PRODUCTS and max(p.k, p.n) <= _LONGEST_SIDE
    is_dense = p.b.column_stride == p.out.column_stride == 1
    return SMALL_MATRICES if fits and is_dense and not p.b.is_shared else None


def _weights_last(problem: GemmProblem) -> GemmProblem:
    p = problem.stacked()
    return p.transposed() if p.m > p.n else p


def _has_weights(p: GemmProblem) -> bool:
    is_dense = p.b.itemsize == 2 and p.b.row_stride == 1 and not p.k % _K_UNIT
    return is_dense and p.k * p.n >= _FEWEST_WEIGHTS


def _has_many_small_products(problem: Any) -> bool:
    p = problem.product
    if p.a.itemsize == 2 or p.has_no_products or problem.op == "grouped_gemm":
        return False
    if p.count < _FEWEST_PRODUCTS or max(p.m, p.n) > _LONGEST_SIDE:
        return False
    if problem.op == "segmented_gemm":
        return True
    # An operand with several batch axes, or a `b` without dense rows, may be copied whole.
    a, b = (problem.layouts[name].shape[:-2] for name in "ab")
    copied = [a] * (len(a) > 1) + [b] * (len(b) > 1 or (p.n > 1 and p.b.column_stride != 1))
    is_cheap = all(math.prod(x) <= p.count for x in copied)
    return bool(p.k <= _LONGEST_SIDE and is_cheap and 0 not in (*a, *b))


def _has_few_rows_for_each_expert(problem: Any) -> bool:
    """On average. The kernel takes any number, a few at a time."""
    p, experts = problem.product, math.prod(problem.layouts["b"].shape[:-2])
    return _has_weights(p) and 0 < p.count * p.m <= _MOST_ROWS * experts


@dataclass(frozen=True)
class RowStep:
    problem: Any
    source_hash: Callable[[], str]

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        from glasshost.ops.gemm import cpu_kernels  # It imports llvmlite.
        from glasshost.ops.gemm.cpu import Multiply
        from glasshost.ops.sparse import cpu_small
        from glasshost.ops.sparse.cpu import recipe

        p, source_hash = self.problem, self.source_hash()
        if (chosen := algorithm(p)) == INDEXED:
            multiply = cpu_kernels.indexed(p.product.dtype, p.product.m, p.product.n, source_hash)
            function: Any = cpu_small.gather if p.op == "gather_gemm" else cpu_small.segmented
            step: Any = NumpyCall(partial(function, multiply))
        elif not isinstance(p, GemmProblem):
            product = cpu_kernels.few_rows(p.product.dtype, range(1, _MOST_ROWS + 1), source_hash)
            step = recipe(p, product).steps[0]
        elif chosen == SPLIT_K:
            multiply = cpu_kernels.indexed(p.dtype, p.m, p.n, source_hash)
            step = Multiply(p, cpu_kernels.split_k(multiply))
        elif chosen == FEW_ROWS:
            p = _weights_last(p)
            step = Multiply(p, cpu_kernels.few_rows(p.dtype, range(p.m, p.m + 1), source_hash))
        else:
            step = Multiply(p, cpu_kernels.small_matrices(p.dtype, p.m, p.k, p.n, source_hash))
        launcher: Launcher = step.prepare(device, frame)
        return launcher
