"""Which products `cpu.llvm` computes with vectors along a row. cpu_kernels.py has the code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glasshost.core.device import Device
from glasshost.core.frame import Frame, Launcher
from glasshost.ops.gemm.problem import GemmProblem

OPS = frozenset({"gemm", "gemv", "gather_gemm", "grouped_gemm"})
FEW_ROWS, SMALL_MATRICES = "few_rows", "small_matrices"

# With more rows, a library that keeps a tile of sums in registers is the faster.
_MOST_ROWS = 4
# The widest vector's lanes, and a weight that NumPy widens in no time.
_K_UNIT, _FEWEST_WEIGHTS = 16, 1 << 14
# BLAS is the faster for longer sides.
_LONGEST_SIDE = 32
# With fewer products, the compile would take thousands of calls to repay.
_FEWEST_PRODUCTS = 512


def algorithm(problem: Any) -> str | None:
    if problem.op not in OPS or problem.numerics.batch_invariant or "mx" in problem.features:
        return None
    if not isinstance(problem, GemmProblem):
        return FEW_ROWS if _has_few_rows_for_each_expert(problem) else None
    if (p := problem).has_no_products:
        return None
    if p.a.itemsize == 2:
        p = _weights_last(p)
        return FEW_ROWS if not p.batch and p.m <= _MOST_ROWS and _has_weights(p) else None
    fits = len(p.batch) == 1 and p.count >= _FEWEST_PRODUCTS and max(p.k, p.n) <= _LONGEST_SIDE
    is_dense = p.b.column_stride == p.out.column_stride == 1
    return SMALL_MATRICES if fits and is_dense and not p.b.is_shared else None


def _weights_last(problem: GemmProblem) -> GemmProblem:
    p = problem.stacked()
    return p.transposed() if p.m > p.n else p


def _has_weights(p: GemmProblem) -> bool:
    is_dense = p.b.itemsize == 2 and p.b.row_stride == 1 and not p.k % _K_UNIT
    return is_dense and p.k * p.n >= _FEWEST_WEIGHTS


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
        from glasshost.ops.sparse.cpu import recipe

        p, source_hash = self.problem, self.source_hash()
        if not isinstance(p, GemmProblem):
            product = cpu_kernels.few_rows(p.product.dtype, range(1, _MOST_ROWS + 1), source_hash)
            step: Any = recipe(p, product).steps[0]
        elif algorithm(p) == FEW_ROWS:
            p = _weights_last(p)
            step = Multiply(p, cpu_kernels.few_rows(p.dtype, range(p.m, p.m + 1), source_hash))
        else:
            step = Multiply(p, cpu_kernels.small_matrices(p.dtype, p.m, p.k, p.n, source_hash))
        launcher: Launcher = step.prepare(device, frame)
        return launcher
