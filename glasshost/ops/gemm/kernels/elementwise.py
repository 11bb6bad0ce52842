"""Launches of elementwise.h: a separate epilogue, and repacking."""

import math

from glasshost.core.kernel import Launch
from glasshost.core.matrices import Matrices
from glasshost.kit.arguments import int64s
from glasshost.kit.sizes import ceil_div, run_of
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.records import replace

_THREADS = 128
# Each thread has this much in flight, which keeps the memory busy even without vector loads.
_BYTES_PER_THREAD = 32


def finish(dialect: Dialect, problem: GemmProblem, sums: Matrices | None) -> Launch:
    """Apply the problem's epilogue to `sums`, or to zeros."""
    source = sums or replace(problem.out, rows=0, columns=0)
    if problem.out.column_major:
        problem, source = problem.map_outputs(lambda x: x.T), source.T
    problem = replace(problem, a=source, b=source)
    items = _BYTES_PER_THREAD // min(source.itemsize, 4)
    # A warp at most, so that little is wasted on the end of a row.
    team = 32 if problem.n > 8 * items else 4
    teams = problem.count * problem.m * ceil_div(problem.n, team * items)
    is_dense = source.column_stride == problem.out.column_stride == 1
    run = math.gcd(run_of(source), run_of(problem.out), items) if is_dense else 1
    step = launch(
        dialect,
        f"{__package__}:elementwise",
        problem,
        {
            "kRun": run,
            "kRuns": items // run,
            "kTeam": team,
            "kDense": is_dense,
            "kHasManyTeams": teams >= 1 << 31,
        },
        blocks=ceil_div(teams, _THREADS // team),
        threads=_THREADS,
        params=int64s(a_rows=source.rows, a_columns=source.columns),
    )
    return replace(step, starts_early=True)


def repack(dialect: Dialect, problem: GemmProblem, source: Matrices, copy: Matrices) -> Launch:
    """Copy one of the problem's operands, cutting it or padding it with zeros to fit.

    A batch axis that `copy` broadcasts is copied once.
    """
    batch = copy.layout(problem.batch).shape[:-2]
    plain = replace(problem, batch=batch, c=None, bias=None, out=copy, alpha="one", activation=None)
    return finish(dialect, plain, source)
