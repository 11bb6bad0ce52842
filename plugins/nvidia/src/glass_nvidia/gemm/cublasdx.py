"""`nvidia.cublasdx`: launches of cublasdx_gemm.h."""

import math
from collections.abc import Mapping
from dataclasses import replace

from glass_nvidia import mathdx
from glass_nvidia.architectures import Cuda
from glass_nvidia.gemm.heuristic import vendor_or_simt
from glasshost.kit.sizes import VECTOR_BYTES, next_power_of_two
from glasshost.kit.stage import Stage
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.simt import is_small, size_refusal
from glasshost.ops.gemm.kernels.staged_block import StagedBlock
from glasshost.plugin import GEMM_FEATURES, SPECIALISED, GemmProblem, Matrices, Recipe, Target

# cuBLASDx gives a GEMM at least a warp. A thread should have no more sums than this.
_SMALLEST_TEAM, _SUMS_PER_THREAD = 32, 32
_BLOCK_THREADS, _BLOCK_BYTES = 256, 48 * 1024


class _WithCublasdx(Cuda):
    atoms_header = "cublasdx_atoms.h"


class CublasDx(GemmCandidate[GemmProblem]):
    """It ranks just ahead of `nvidia.simt` or just behind, as the size heuristic says."""

    short_name = "cublasdx"
    features = GEMM_FEATURES - {"float16", "bfloat16", "batch_invariant"}

    def __init__(self) -> None:
        super().__init__(_WithCublasdx(), mathdx.LIBRARY)

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if problem.has_no_products:
            return "there is nothing to multiply"
        if not is_small(problem):
            return size_refusal(problem)
        if target.arch not in mathdx.ARCHITECTURES:
            return f"cuBLASDx does not know {target.arch}"
        return SPECIALISED - 1 if vendor_or_simt(problem).is_vendor else SPECIALISED + 1

    def remark(self, problem: GemmProblem, target: Target) -> str | None:
        return str(vendor_or_simt(problem))

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p = _as_batch(problem).with_row_major_out()
        team = team_size(p)
        problems = _problems_per_block(p, team)
        block = StagedBlock.tight(p, problems).map(_without_conflicts)
        config = {"kTeam": team, "kIsInterleaved": False}
        step = block.launch(self.dialect, "cublasdx_gemm", p, target, config, problems * team)
        kernel = mathdx.MathdxKernel(**vars(step.kernel), team=team)
        return Recipe(
            self.name,
            problem,
            (replace(step, kernel=kernel),),
            details={"algorithm": "staged", "tier": "nvidia"},
            knobs={"team": team, "problems": problems},
        )


def team_size(p: GemmProblem) -> int:
    """The threads that share one GEMM. A float64 sum takes two registers."""
    threads = p.m * p.n * p.a.itemsize // (4 * _SUMS_PER_THREAD)
    return max(next_power_of_two(threads), _SMALLEST_TEAM)


def _as_batch(p: GemmProblem) -> GemmProblem:
    """A lone GEMM as a batch of one, which spares it a slow compile of its own."""
    if p.batch:
        return p

    def packed(x: Matrices) -> Matrices:
        return replace(x, batch_strides=(0 if x is p.bias else x.rows * x.columns,))

    return replace(p.map_outputs(packed), batch=(1,), a=packed(p.a), b=packed(p.b))


def _problems_per_block(p: GemmProblem, team: int) -> int:
    """A power of two, so that a block's share of an operand is whole vectors where it can be."""
    nbytes = sum(x.rows * x.columns * x.itemsize for x in (p.a, p.b, p.c) if x)
    most = min(_BLOCK_THREADS // team, _BLOCK_BYTES // max(nbytes, p.m * p.n * p.out.itemsize))
    return 1 << int(math.log2(max(most, 1)))


def _without_conflicts(stage: Stage) -> Stage:
    """Lines that are whole vectors are put an odd number of vectors apart."""
    x, unit = stage.operand, VECTOR_BYTES // stage.operand.itemsize
    return stage.padded(x.lines, x.length, unit) if x.lines > 1 and x.length % unit == 0 else stage
