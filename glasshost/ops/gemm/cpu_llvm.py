"""Which products `cpu.llvm` computes by rows. The modules that `RowStep` imports have the code."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from glasshost.arrays.dtypes import FLOATS
from glasshost.core.device import Device
from glasshost.core.frame import Frame, Launcher
from glasshost.core.numpy_step import NumpyCall
from glasshost.ops.gemm.problem import GemmProblem

OPS = frozenset({"gemm", "gemv", "gather_gemm", "grouped_gemm", "segmented_gemm"})
FEW_ROWS, SMALL_MATRICES, INDEXED, SPLIT_K = "few_rows", "small_matrices", "indexed", "split_k"
PAIRS, STREAMED, SHORT_DOTS = "pairs", "streamed", "short_dots"

# The kernel takes so many rows at a time. With more than the most, a library that keeps a tile of
# sums in registers is the faster. That comes late for float16, which a library must first widen.
_ROWS_TOGETHER, _MOST_ROWS = 4, {"float16": 32}
# The widest vector's lanes.
_K_UNIT = 16
# Shorter rows of weights lose too much time at their ends, which are not whole vectors.
_FEWEST_COLUMNS = 256
# With more rows, a library's packing of the weights pays.
_MOST_STREAMED_ROWS = 8
# By the size of an element: scalar code is faster than a library for dot products this short.
_LONGEST_SHORT_DOT = {2: 16, 4: 12, 8: 24}
# By the size of an element: NumPy widens, or BLAS packs, a smaller weight in no time.
_FEWEST_WEIGHTS = {2: 1 << 14, 4: 1 << 18, 8: 1 << 18}
# With a longer K, transposed rows would leave the cache. With more rows, torch catches up.
_DEEPEST_PAIRS, _MOST_ROWS_OF_PAIRS = 4096, 128
# A library is the faster for longer sides: as a rule, in bfloat16, and where `b` must be copied.
_LONGEST_SIDE, _LONGEST_BFLOAT16_SIDE, _LONGEST_COPIED_SIDE = 32, 24, 10
# With fewer products, the compile would take thousands of calls to repay.
_FEWEST_PRODUCTS = 512
# BLAS is slow for a deep product whose result has sides up to this, and from this K that shows.
_LONGEST_DEEP_SIDE, _LEAST_DEPTH = 8, 1 << 15


def algorithm(problem: Any) -> str | None:
    if problem.op not in OPS or problem.features & {"batch_invariant", "mx", "quantized"}:
        return None
    if not isinstance(problem, GemmProblem):
        if _has_many_small_products(problem):
            return INDEXED
        p, rows = problem.product, _rows_for_each_weight(problem)
        if problem.op == "segmented_gemm" or p.a.itemsize > 2 or not rows:
            return None
        return FEW_ROWS if _has_few_rows(p, rows) else _pairs(p)
    if (p := problem).has_no_products:
        return None
    layer = _weights_last(p)
    # For one row, BLAS reads the weights where they lie.
    if not layer.batch and _has_few_rows(layer, layer.m) and (p.a.itemsize == 2 or layer.m > 1):
        return FEW_ROWS
    if not layer.batch and (streaming := _streaming(layer)):
        return streaming
    if not (stacked := p.stacked()).batch and _pairs(stacked):
        return PAIRS
    if not p.batch and p.k >= _LEAST_DEPTH and max(p.m, p.n) <= _LONGEST_DEEP_SIDE:
        return SPLIT_K if p.b.column_stride == 1 and min(p.m, p.n) > 1 else None
    longest = _longest_side(p) if p.b.column_stride == 1 else _LONGEST_COPIED_SIDE
    fits = len(p.batch) == 1 and p.count >= _FEWEST_PRODUCTS and max(p.k, p.n) <= longest
    return SMALL_MATRICES if fits and p.out.column_stride == 1 and not p.b.is_shared else None


def yields_to_torch(problem: Any) -> bool:
    """torch fuses an epilogue, for which NumPy makes several passes."""
    if algorithm(problem) != PAIRS:
        return False
    return not _is_plain(problem) or _rows_for_each_weight(problem) > _MOST_ROWS_OF_PAIRS


def _is_plain(problem: Any) -> bool:
    """Whether it has no epilogue, and a result of its operands' type."""
    return bool(problem.features <= {*FLOATS, "batch", "strided"})


def _longest_side(p: GemmProblem) -> int:
    return _LONGEST_BFLOAT16_SIDE if p.dtype == "bfloat16" else _LONGEST_SIDE


def _weights_last(problem: GemmProblem) -> GemmProblem:
    p = problem.stacked()
    return p.transposed() if p.m > p.n else p


def _rows_for_each_weight(problem: Any) -> float:
    """On average. The kernels take any number."""
    if isinstance(problem, GemmProblem):
        return problem.count * problem.m
    p, experts = problem.product, math.prod(problem.layouts["b"].shape[:-2])
    return float(experts and p.count * p.m / experts)


def _has_weights(p: GemmProblem) -> bool:
    is_dense = p.b.row_stride == 1 and not p.k % _K_UNIT
    return is_dense and p.k * p.n >= _FEWEST_WEIGHTS[p.b.itemsize]


def _has_few_rows(p: GemmProblem, rows: float) -> bool:
    return rows <= _MOST_ROWS.get(p.dtype, _ROWS_TOGETHER) and _has_weights(p)


def _streaming(p: GemmProblem) -> str | None:
    if p.n < _FEWEST_COLUMNS or p.k * p.n < _FEWEST_WEIGHTS[p.b.itemsize]:
        return None
    if p.b.column_stride != 1:
        return SHORT_DOTS if p.m == 1 and p.k <= _LONGEST_SHORT_DOT[p.b.itemsize] else None
    is_few = p.m <= _MOST_ROWS.get(p.dtype, _MOST_STREAMED_ROWS)
    return STREAMED if is_few and (p.a.itemsize == 2 or p.m > 1) else None


def _pairs(p: GemmProblem) -> str | None:
    fits = p.n >= _K_UNIT and p.k <= _DEEPEST_PAIRS and not p.k % (2 * _K_UNIT)
    if p.dtype == "bfloat16" and fits and _has_weights(p):
        with suppress(ImportError, OSError):
            from glasshost.cpu import llvm

            return PAIRS if llvm.has_pair_products() else None
    return None


def _has_many_small_products(problem: Any) -> bool:
    p = problem.product
    if p.has_no_products or problem.op == "grouped_gemm":
        return False
    if p.count < _FEWEST_PRODUCTS or max(p.m, p.n) > _longest_side(p):
        return False
    if problem.op == "segmented_gemm":
        return True
    # An operand with several batch axes, or a `b` without dense rows, may be copied whole.
    a, b = (problem.layouts[name].shape[:-2] for name in "ab")
    copied = [a] * (len(a) > 1) + [b] * (len(b) > 1 or (p.n > 1 and p.b.column_stride != 1))
    is_cheap = all(math.prod(x) <= p.count for x in copied)
    return bool(p.k <= _LONGEST_SIDE and is_cheap and 0 not in (*a, *b))


@dataclass(frozen=True)
class RowStep:
    problem: Any
    source_hash: Callable[[], str]

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        from glasshost.ops.gemm import (
            cpu_kernels,
            cpu_pairs,
            cpu_streaming,
        )  # They import llvmlite.
        from glasshost.ops.gemm.cpu import Multiply
        from glasshost.ops.sparse import cpu_small
        from glasshost.ops.sparse.cpu import recipe

        p, source_hash = self.problem, self.source_hash()
        own = p if isinstance(p, GemmProblem) else p.product
        stored = own.dtype if _is_plain(p) else own.sum_dtype
        if (chosen := algorithm(p)) == INDEXED:
            multiply = cpu_kernels.indexed(own.dtype, stored, own.m, own.n, source_hash)
            function: Any = cpu_small.gather if p.op == "gather_gemm" else cpu_small.segmented
            step: Any = NumpyCall(partial(function, multiply, stored))
        elif chosen == PAIRS:
            product = partial(cpu_pairs.product, source_hash, _DEEPEST_PAIRS)
            is_dense = isinstance(p, GemmProblem)
            step = Multiply(p.stacked(), product) if is_dense else recipe(p, product).steps[0]
        elif not isinstance(p, GemmProblem):
            counts = range(1, _ROWS_TOGETHER + 1)
            step = recipe(p, cpu_kernels.few_rows(own.dtype, counts, source_hash)).steps[0]
        elif chosen == SPLIT_K:
            multiply = cpu_kernels.indexed(p.dtype, p.sum_dtype, p.m, p.n, source_hash)
            step = Multiply(p, cpu_kernels.split_k(multiply))
        elif chosen in (STREAMED, SHORT_DOTS):
            own_product = cpu_streaming.streamed if chosen == STREAMED else cpu_streaming.short_dots
            step = Multiply(_weights_last(p), partial(own_product, source_hash))
        elif chosen == FEW_ROWS:
            p = _weights_last(p)
            counts = range(p.m, p.m + 1) if p.m <= _ROWS_TOGETHER else range(1, _ROWS_TOGETHER + 1)
            step = Multiply(p, cpu_kernels.few_rows(p.dtype, counts, source_hash))
        else:
            small = cpu_kernels.small_matrices(p.dtype, stored, p.m, p.k, p.n, source_hash)
            step = Multiply(p, small)
        launcher: Launcher = step.prepare(device, frame)
        return launcher
