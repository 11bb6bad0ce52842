"""Launches of panel_gemm.h."""

import math
from collections.abc import Mapping
from dataclasses import replace

from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.sizes import ceil_div, round_up
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE, Arranged
from glasshost.ops.gemm.kernels.small_tiling import Tiling
from glasshost.ops.gemm.kernels.tall import first_product, products_fields
from glasshost.ops.gemm.problem import GemmProblem

LARGEST_SIDE = 2 * MAX_SIDE


def has_panels(p: GemmProblem) -> bool:
    is_batch = p.op == "gemm" and bool(p.batch) and not p.numerics.batch_invariant
    return is_batch and max(p.m, p.n, p.k) <= LARGEST_SIDE


def panels_recipe(
    name: str, dialect: Dialect, problem: GemmProblem, target: Target, settings: Mapping[str, str]
) -> Recipe:
    p = problem.with_row_major_out()
    atom = None if settings.get("units") == "plain" else dialect.atom(target, p.dtype)
    count = int(settings.get("panels", 2))
    rows = min(round_up(ceil_div(p.m, count), atom.m if atom else 1), p.m)
    count = ceil_div(p.m, rows)
    panel = _panel(p, rows)
    down, across = map(int, settings.get("warps", "2x2").split("x"))
    if atom:
        tile = round_up(ceil_div(rows, down), atom.m), round_up(ceil_div(p.n, across), atom.n)
    else:
        tile = down, across
    is_staged = settings.get("out") == "staged" and not p.m % rows
    unstaged = frozenset(() if is_staged else (x.name for x in (p.c, p.out) if x))
    tiling = Tiling("block", *tile, atom, align_lines=True, unstaged=unstaged)
    arranged = Arranged.for_tiling(dialect, panel, target, tiling)
    config = {"kPanels": count, "kRows": p.m, "kResident": int(settings.get("resident", 2))}
    step = arranged.launch(
        f"{__package__}:panel_gemm", panel, p.count * count, config, params=products_fields(p)
    )
    made = arranged.recipe(name, problem, "panels", step)
    return replace(made, knobs={**made.knobs, **settings})


def _panel(p: GemmProblem, rows: int) -> GemmProblem:
    def cut(x: Matrices) -> Matrices:
        return replace(x, rows=rows)

    whole = first_product(p, math.gcd(rows, p.m) if rows < p.m else 0)
    return replace(whole.map_outputs(cut), a=cut(whole.a))
