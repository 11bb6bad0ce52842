"""Launches of panel_gemm.h."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.sizes import RESERVED_BYTES, ceil_div, has_vector_lines, round_up
from glasshost.kit.source import Atom, Dialect
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE, TINY_SIDE, Arranged
from glasshost.ops.gemm.kernels.small_tiling import Tiling
from glasshost.ops.gemm.kernels.tall import first_product, products_fields
from glasshost.ops.gemm.problem import GemmProblem

LARGEST_SIDE = 2 * MAX_SIDE

# The rules were fitted on an H200. A thread's tile on the SIMT path; and the registers that its
# sums may take on tensor cores, and that it needs beside them.
_SIMT_TILE, _SUM_REGISTERS, _OTHER_REGISTERS = (8, 4), 80, 50
_CORE_REGISTERS = 1 << 16
# While one block waits for its operands, another must be there to compute.
_FEWEST_RESIDENT, _MOST_RESIDENT = 2, 4
# Above these sides a library is the faster: on aligned 16-bit lines, and in float64.
_LARGEST_ALIGNED_SIDE, _LARGEST_FLOAT64_SIDE = 96, 80


def has_panels(p: GemmProblem) -> bool:
    is_batch = p.op == "gemm" and bool(p.batch) and not p.numerics.batch_invariant
    return is_batch and min(p.m, p.n) > TINY_SIDE and max(p.m, p.n, p.k) <= LARGEST_SIDE


def panels_pay(dialect: Dialect, p: GemmProblem, target: Target) -> bool:
    """A library rounds these sides up to its tiles, unless the batch is really one tall product."""
    if p.count < target.cores or not p.stacked().batch:
        return False
    side, is_aligned = min(p.m, p.n, p.k), all(map(has_vector_lines, (p.a, p.b, p.out)))
    if p.a.itemsize == 2 and is_aligned and side > _LARGEST_ALIGNED_SIDE:
        return False
    if p.a.itemsize == 8 and side > _LARGEST_FLOAT64_SIDE:
        return False
    return _resident(*_arranged(dialect, p.with_row_major_out(), target)) >= _FEWEST_RESIDENT


def panels_recipe(
    name: str, dialect: Dialect, problem: GemmProblem, target: Target, settings: Mapping[str, str]
) -> Recipe:
    panel, arranged = _arranged(dialect, p := problem.with_row_major_out(), target)
    count = ceil_div(p.m, panel.m)
    config = {
        "kPanels": count,
        "kRows": p.m,
        "kResident": _resident(panel, arranged),
        "kPrefetches": p.a.is_dense and p.b.is_dense,
    }
    step = arranged.launch(
        f"{__package__}:panel_gemm", panel, p.count * count, config, params=products_fields(p)
    )
    return arranged.recipe(name, problem, "panels", step)


def _arranged(dialect: Dialect, p: GemmProblem, target: Target) -> tuple[GemmProblem, Arranged]:
    """One panel: the whole product, if that leaves room for a second block, or else its half."""
    whole = _arranged_panel(dialect, first_product(p), target)
    if _resident(*whole) >= _FEWEST_RESIDENT:
        return whole

    def cut(x: Matrices) -> Matrices:
        return replace(x, rows=rows)

    rows = ceil_div(p.m, 2)
    first = first_product(p, math.gcd(rows, p.m))
    return _arranged_panel(dialect, replace(first.map_outputs(cut), a=cut(first.a)), target)


@lru_cache(maxsize=64)
def _arranged_panel(
    dialect: Dialect, p: GemmProblem, target: Target
) -> tuple[GemmProblem, Arranged]:
    atom = dialect.atom(target, p.dtype)
    tile = _warp_tile(p, atom, target.warp_size) if atom else _SIMT_TILE
    unstaged = frozenset([p.c.name] if p.c else [])
    tiling = Tiling("block", *tile, atom, align_lines=True, unstaged=unstaged)
    return p, Arranged.for_tiling(dialect, p, target, tiling)


def _warp_tile(p: GemmProblem, atom: Atom, warp_size: int) -> tuple[int, int]:
    """A strip of one atom's height wastes the least at the edges."""
    widest = _SUM_REGISTERS * 4 * warp_size // (atom.sum_bytes * max(atom.m, 16))
    return max(atom.m, 16), round_up(ceil_div(p.n, ceil_div(p.n, widest)), atom.n)


def _resident(panel: GemmProblem, arranged: Arranged) -> int:
    """How many blocks fit on a core."""
    tiling, target = arranged.tiling, arranged.target
    sum_bytes = tiling.atom.sum_bytes if tiling.atom else max(panel.a.itemsize, 4)
    sums = tiling.rows * tiling.columns // (target.warp_size if tiling.atom else 1)
    threads = tiling.threads_per_problem(panel.m, panel.n, target.warp_size)
    registers = round_up(threads, target.warp_size) * (sums * sum_bytes // 4 + _OTHER_REGISTERS)
    by_memory = (target.shared_memory + RESERVED_BYTES) // (arranged.block.nbytes + RESERVED_BYTES)
    return min(by_memory, _CORE_REGISTERS // registers, _MOST_RESIDENT)
