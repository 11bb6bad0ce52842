"""How the threads of a block share small problems.

The rules were fitted on an H100 and an H200, where most sensible tilings reach the memory's speed.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from glasshost.core.frame import Declined
from glasshost.core.target import Target
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, next_power_of_two, round_up
from glasshost.kit.source import Atom
from glasshost.ops.gemm.problem import GemmProblem

TIERS = ("thread", "warp", "block")

# What a block aims at: threads; bytes, for matrices and for vectors; and lanes that have work.
_BLOCK_THREADS, _MOST_THREADS = 128, 512
_BLOCK_BYTES, _VECTOR_BLOCK_BYTES = 48 * 1024, 64 * 1024
_BUSY_LANES = 0.85
# With more shared memory per thread than this, too few warps fit on an SM to hide latency.
_THREAD_BYTES = 512
# Sums per thread: what is comfortable, the same for 16-bit inputs, and what fits at all.
_USUAL_SUMS, _USUAL_NARROW_SUMS, _MOST_SUMS = 36, 51, 128
# The longest side of a thread's tile, where the batch is the fastest axis.
_INTERLEAVED_SIDE = 7
# A load from shared memory costs about as much as this many multiply-adds.
_LOAD_COST = 3
# Problems that straddle warps conflict in the banks, where odd lines cannot be padded.
_STRADDLING_COST = 1.3
# So many lanes are served together. If they span problems, power-of-two sizes need padding.
_LANES_PER_VECTOR_LOAD = 8


@dataclass(frozen=True)
class Tiling:
    """Each thread, or with an `atom` each warp, computes `rows` x `columns` of one problem."""

    tier: str
    rows: int
    columns: int
    atom: Atom | None = None
    problems: int = 1
    # Whether to pad shared memory against bank conflicts, and even where that narrows copies.
    padded: bool = True
    align_lines: bool = False
    # The operands that stay in global memory.
    unstaged: frozenset[str] = frozenset()
    # Whether neighbouring threads take neighbouring problems.
    is_interleaved: bool = False

    def threads_per_problem(self, m: int, n: int, warp_size: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.columns) * (warp_size if self.atom else 1)

    def knobs(self) -> dict[str, object]:
        units = "matrix" if self.atom else "plain"
        return {"units": units, "tile": f"{self.rows}x{self.columns}", "problems": self.problems}


class _Lines(NamedTuple):
    length: int
    along_k: bool


class _Sides(NamedTuple):
    """All that the cost of a tile on the SIMT path depends on. `lines` are a's and b's."""

    m: int
    n: int
    itemsize: int
    lines: tuple[_Lines, ...]
    nbytes: int

    @property
    def is_odd(self) -> bool:
        return any(x.length % 2 for x in self.lines)

    @property
    def aligns_lines(self) -> bool:
        """Large odd sides gain more by vector reads of shared memory than narrow copies lose."""
        return self.itemsize == 4 and min(self.m, self.n) > 32 and self.is_odd

    def threads(self, rows: int, columns: int) -> int:
        return ceil_div(self.m, rows) * ceil_div(self.n, columns)

    def loads(self, count: int, lines: _Lines) -> float:
        """For one step along k."""
        width = math.gcd(VECTOR_BYTES // self.itemsize, 0 if self.aligns_lines else lines.length)
        return count / (width if lines.along_k else math.gcd(width, count))

    def cost(self, rows: int, columns: int, warp_size: int) -> tuple[int, float, float]:
        """Registers come first, then shared memory per thread, then instructions."""
        threads, is_narrow = self.threads(rows, columns), self.itemsize == 2
        loads = sum(map(self.loads, (rows, columns), self.lines))
        conversions = rows + columns if is_narrow else 0
        work = threads * (rows * columns + conversions + _LOAD_COST * loads)
        if self.is_odd and warp_size % threads:
            work *= _STRADDLING_COST
        fills_banks = all(x.length * self.itemsize % 32 == 0 for x in self.lines)
        if fills_banks and self.m * self.n >= 64 and threads < _LANES_PER_VECTOR_LOAD:
            work *= 2
        excess = max(rows * columns - (_USUAL_NARROW_SUMS if is_narrow else _USUAL_SUMS), 0)
        ample = _THREAD_BYTES if self.m > 1 else _THREAD_BYTES // 2
        return excess, max(self.nbytes / threads, ample), work


def tilings(
    p: GemmProblem, target: Target, atom: Atom | None, settings: Mapping[str, str], least_bytes: int
) -> Iterator[Tiling]:
    """The best, then ever thriftier ones for devices with little shared memory."""
    tier = settings.get("tier")
    if tier is not None and tier not in TIERS:
        raise Declined(f"has no tier {tier!r}; it has {', '.join(TIERS)}")
    if not tier and (interleaved := _interleaved(p, target)):
        yield interleaved
    staged = [x.rows * x.columns * x.itemsize for x in (p.a, p.b, p.c) if x and not x.is_shared]
    result = p.m * p.n * p.out.itemsize
    nbytes = max(sum(staged), result)
    if atom and tier != "thread" and _suits_tensor_cores(p):
        best = _on_tensor_cores(p, atom, tier, target.warp_size)
    else:
        lines = tuple(_Lines(x.length, not x.column_major) for x in (p.a, p.b.T))
        best = _on_simt(_Sides(p.m, p.n, p.a.itemsize, lines, nbytes), tier, target.warp_size)

    # A block's share of a packed operand should be whole vectors, unless it is padded anyway.
    multiple = 1 if best.atom else VECTOR_BYTES // math.gcd(VECTOR_BYTES, result, *staged)
    problems = _problems_per_block(p, best, nbytes, multiple, target.warp_size)
    each = best.threads_per_problem(p.m, p.n, target.warp_size)
    while problems * (sum(staged) + result) < least_bytes and 2 * problems * each <= _MOST_THREADS:
        problems *= 2
    while problems:
        yield replace(best, problems=problems)
        problems //= 2
    yield replace(best, padded=False, align_lines=False)


def _interleaved(p: GemmProblem, target: Target) -> Tiling | None:
    """Where the batch is the fastest axis, the threads' own accesses are coalesced."""
    operands = [x for x in (p.a, p.b, p.c, p.out) if x and x.rows * x.columns > 1]
    if not (unstaged := frozenset(x.name for x in operands if x.is_interleaved)):
        return None
    rows, columns = (ceil_div(x, ceil_div(x, _INTERLEAVED_SIDE)) for x in (p.m, p.n))
    tiling = Tiling("thread", rows, columns, unstaged=unstaged, is_interleaved=True)
    each = tiling.threads_per_problem(p.m, p.n, target.warp_size)
    problems = max(_BLOCK_THREADS // next_power_of_two(each), target.warp_size)
    problems = min(problems, _MOST_THREADS // next_power_of_two(each))
    # With fewer, a load would not fill a sector.
    if problems * p.a.itemsize < 32:
        return None
    return replace(tiling, tier="thread" if each == 1 else "block", problems=problems)


def _problems_per_block(
    p: GemmProblem, tiling: Tiling, nbytes: int, multiple: int, warp_size: int
) -> int:
    per_problem = tiling.threads_per_problem(p.m, p.n, warp_size)
    if tiling.tier == "block" and per_problem <= warp_size:
        return 1  # Forced onto a small problem, the tier still means a block for each.
    room = _BLOCK_BYTES if p.m > 1 else _VECTOR_BLOCK_BYTES
    most = min(2 * _BLOCK_THREADS // per_problem, room // nbytes)
    return _best_count(per_problem, most, multiple, warp_size)


@lru_cache(maxsize=1024)
def _best_count(per_problem: int, most: int, multiple: int, warp_size: int) -> int:
    def cost(problems: int) -> tuple[int, bool, int]:
        threads = round_up(problems * per_problem, warp_size)
        narrowing = multiple // math.gcd(problems, multiple)
        idles = problems * per_problem < _BUSY_LANES * threads
        return narrowing, idles, abs(threads - _BLOCK_THREADS)

    return min(range(max(most, 1), 0, -1), key=cost)


def _suits_tensor_cores(p: GemmProblem) -> bool:
    """Tensor cores want padded lines, which costs more the narrower the copies must be."""
    if p.a.itemsize > 2:
        return min(p.m, p.n, p.k) > (20 if p.a.itemsize == 8 else 32)
    # The side of the cube that does as much arithmetic per element moved.
    side = 3 * p.m * p.n * p.k / (p.m * p.n + (p.m + p.n) * p.k)
    return min(p.m, p.n) >= 12 and p.k >= 8 and side >= (25 if _has_odd_lines(p) else 20)


def _has_odd_lines(p: GemmProblem) -> bool:
    return bool(p.a.length % 2 or p.b.length % 2)


def _on_tensor_cores(p: GemmProblem, atom: Atom, tier: str | None, warp_size: int) -> Tiling:
    rows, columns = round_up(p.m, atom.m), round_up(p.n, atom.n)
    if tier == "warp":
        if rows * columns * atom.sum_bytes > _MOST_SUMS * 4 * warp_size:
            raise Declined(f"one warp has too few registers for {p.m}x{p.n} results")
        return Tiling(tier, rows, columns, atom)
    # Narrow copies and wide types need more threads to share the work.
    height = 32 if p.a.itemsize == 2 and not _has_odd_lines(p) else 16
    width = 16 if p.a.itemsize == 8 else columns
    if columns % width:  # The last warps would be half idle, so let there be only one of them.
        height = rows
    part = min(rows, round_up(height, atom.m)), min(columns, round_up(width, atom.n))
    return Tiling(tier or ("warp" if part == (rows, columns) else "block"), *part, atom)


@lru_cache(maxsize=1024)
def _on_simt(sides: _Sides, tier: str | None, warp_size: int) -> Tiling:
    m, n = sides.m, sides.n
    if tier == "thread" and m * n > _MOST_SUMS:
        raise Declined(f"one thread holds at most {_MOST_SUMS} results; this has {m * n}")
    fewest, most = {
        "thread": (1, 1),
        "warp": (min(m * n, 2), warp_size),
        "block": (min(m * n, warp_size + 1), m * n),
        None: (1, m * n),
    }[tier]
    tiles = product(range(1, m + 1), range(1, n + 1))
    allowed = (
        x for x in tiles if math.prod(x) <= _MOST_SUMS and fewest <= sides.threads(*x) <= most
    )
    best = min(allowed, key=lambda tile: sides.cost(tile[0], tile[1], warp_size))
    threads = sides.threads(*best)
    natural = "thread" if threads == 1 else "warp" if threads <= warp_size else "block"
    return Tiling(tier or natural, *best, align_lines=sides.aligns_lines)
