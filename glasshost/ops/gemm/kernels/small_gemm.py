"""Launches of small_gemm.h."""

import math
from collections.abc import Mapping
from functools import lru_cache

from glasshost.arrays import Layout
from glasshost.core.kernel import Launch
from glasshost.core.matrices import Matrices
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, round_up
from glasshost.kit.source import TYPES, Atom, Config, Dialect, Type
from glasshost.kit.stage import Accesses, Stage, Unstaged
from glasshost.kit.structs import Fields
from glasshost.ops.gemm.kernels.small_tiling import Tiling, tilings
from glasshost.ops.gemm.kernels.staged_block import StagedBlock
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.records import record, replace

MAX_SIDE = 64
# With two sides up to this, the third may have any length.
TINY_SIDE = 8
# With one b and up to so many rows in all, the launch costs more than any tiling could save.
_FEW_ROWS = 4096
_NO_RESULT = Layout((), (), "bool")


def small_gemm_recipe(
    name: str, dialect: Dialect, problem: GemmProblem, target: Target, settings: Mapping[str, str]
) -> Recipe:
    tall = (
        problem.stacked()
        if problem.op == "gemm" and problem.count * problem.m <= _FEW_ROWS
        else problem
    )
    p = (problem if tall.batch else rows_as_batch(tall, 1)).with_row_major_out()
    arranged = Arranged.of(dialect, p, target, settings)
    return arranged.recipe(name, problem, "staged", arranged.launch("small_gemm", p))


@record
class Arranged:
    """How a block computes its problems, for small_gemm.h or a kernel that is made of it."""

    dialect: Dialect
    target: Target
    tiling: Tiling
    mma: Type
    block: StagedBlock

    @classmethod
    def of(
        cls,
        dialect: Dialect,
        p: GemmProblem,
        target: Target,
        settings: Mapping[str, str],
        least_bytes: int = 0,
    ) -> "Arranged":
        """A block gets more problems, if it can, until it moves `least_bytes`."""
        return _arranged(dialect, _of_any_length(p), target, tuple(settings.items()), least_bytes)

    @classmethod
    def for_tiling(
        cls, dialect: Dialect, p: GemmProblem, target: Target, tiling: Tiling
    ) -> "Arranged":
        tight = StagedBlock.tight(p, tiling.problems, tiling.unstaged)
        if tiling.atom:
            return cls(dialect, target, tiling, *_on_tensor_cores(tight, tiling, tiling.atom))
        return cls(dialect, target, tiling, *_on_simt(tight, tiling, target.warp_size))

    def launch(
        self,
        name: str,
        p: GemmProblem,
        blocks: int | None = None,
        config: Config | None = None,
        **more: Fields,
    ) -> Launch:
        """`more` has the `arrays` and the `params` that the kernel adds."""
        warp_size = self.target.warp_size
        busy = self.tiling.problems * self.tiling.threads_per_problem(p.m, p.n, warp_size)
        config = {**(config or {}), "Mma": self.mma, "kIsInterleaved": self.tiling.is_interleaved}
        threads = round_up(busy, warp_size)
        return self.block.launch(
            self.dialect, name, p, self.target, config, threads, blocks, **more
        )

    def recipe(self, name: str, problem: Problem, algorithm: str, step: Launch) -> Recipe:
        details = {"algorithm": algorithm, "tier": self.tiling.tier}
        return Recipe(name, problem, (step,), details=details, knobs=self.tiling.knobs())


def _of_any_length(p: GemmProblem) -> GemmProblem:
    """Equal for batches that differ only in their first size, which bears on no block's work."""
    return replace(p, batch=(1, *p.batch[1:]) if p.batch else (), result=_NO_RESULT)


@lru_cache(maxsize=1024)
def _arranged(
    dialect: Dialect,
    p: GemmProblem,
    target: Target,
    settings: tuple[tuple[str, str], ...],
    least_bytes: int,
) -> Arranged:
    # The SIMT path adds in order of k whatever the shape, which is what batch invariance needs.
    atom = None if p.numerics.batch_invariant else dialect.atom(target, p.dtype)
    for tiling in tilings(p, target, atom, dict(settings), least_bytes):
        arranged = Arranged.for_tiling(dialect, p, target, tiling)
        if arranged.block.nbytes <= target.shared_memory:
            break
    return arranged


def rows_as_batch(p: GemmProblem, group: int) -> GemmProblem:
    """One GEMM as a batch of groups of rows, so that a changing m (tokens) compiles nothing new."""

    def split(x: Matrices) -> Matrices:
        step = x.row_stride if p.m > 1 or x is p.bias else x.columns
        return replace(x, rows=group, row_stride=step * (group > 1), batch_strides=(group * step,))

    b = replace(p.b, batch_strides=(0,))
    return p.map_outputs(split, batch=(p.m // group,), a=split(p.a), b=b)


def _on_tensor_cores(block: StagedBlock, tiling: Tiling, atom: Atom) -> tuple[Type, StagedBlock]:
    def factor(stage: Stage | Unstaged, rows: int, columns: int, is_a: bool) -> Stage:
        assert isinstance(stage, Stage), "tensor cores read shared memory"
        x = stage.operand
        sides = round_up(x.rows, rows), round_up(x.columns, columns)
        lines, length = sides[::-1] if x.column_major else sides
        return stage.padded(lines, length, atom.pitches[x.column_major == is_a])

    def result(stage: Stage) -> Stage:
        x = stage.operand
        # The atoms' stores to an odd pitch of 16-bit elements would conflict up to eightfold.
        if x.itemsize == 2 or x.length * x.itemsize % VECTOR_BYTES == 0:
            return stage.padded(x.lines, x.length, VECTOR_BYTES // x.itemsize)
        return stage

    a, b = factor(block.a, atom.m, atom.k, True), factor(block.b, atom.k, atom.n, False)
    out, atoms = block.out.operand, f"{tiling.rows // atom.m}, {tiling.columns // atom.n}"
    mma = Type(f"BlockMma<{atom.type}, {out.rows}, {out.columns}, {atoms}>")
    return mma, replace(block.map(result), a=a, b=b)


@lru_cache(maxsize=1024)
def _on_simt(block: StagedBlock, tiling: Tiling, warp_size: int) -> tuple[Type, StagedBlock]:
    a, b = block.a.operand, block.b.operand
    m, n = a.rows, b.columns
    widest = VECTOR_BYTES // a.itemsize
    across, per_problem = ceil_div(n, tiling.columns), tiling.threads_per_problem(m, n, warp_size)

    def run(count: int, x: Matrices, along_lines: bool) -> int:
        """A thread takes neighbouring indices only where one load can fetch them."""
        aligned = widest if tiling.align_lines else x.length
        return math.gcd(count, widest, aligned) if along_lines else 1

    row_run = run(tiling.rows, a, a.column_major)
    column_run = run(tiling.columns, b, not b.column_major)
    if across == 1:
        column_run = math.gcd(tiling.columns, widest)
    seats = (
        divmod(lane, tiling.problems)[::-1] if tiling.is_interleaved else divmod(lane, per_problem)
        for lane in range(min(warp_size, per_problem * tiling.problems))
    )
    corners = [(p, x // across * row_run, x % across * column_run) for p, x in seats]
    if tiling.padded:
        in_a: Accesses = [(p, i, 0) for p, i, _ in corners]
        in_b: Accesses = [(p, 0, j) for p, _, j in corners]
        block = StagedBlock(
            block.problems,
            block.a.spread(in_a, row_run if a.column_major else widest, tiling.align_lines),
            block.b.spread(in_b, widest if b.column_major else column_run, tiling.align_lines),
            block.c and block.c.spread(corners, column_run, False),
            block.out.spread(corners, column_run, False),
        )
    sums = TYPES["float64" if a.dtype == "float64" else "float32"]
    shares = f"Share<{m}, {tiling.rows}, {row_run}>, Share<{n}, {tiling.columns}, {column_run}>"
    return Type(f"SimtMma<{sums}, {shares}>"), block
