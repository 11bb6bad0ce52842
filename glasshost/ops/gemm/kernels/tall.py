"""Launches of tall_gemm.h."""

from collections.abc import Mapping

from glasshost.arrays.layout import alignment_of, common_power_of_two
from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import ceil_div
from glasshost.kit.source import Dialect
from glasshost.kit.structs import Fields
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE, TINY_SIDE, Arranged, rows_as_batch
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.records import replace

# So many narrow rows go together, since one alone would give a thread too few bytes to move.
_GROUP, _NARROW_BYTES = 4, 16
# A block that moves less is held back by the rate at which blocks start.
_BLOCK_BYTES = 8 << 10


def with_long_rows(p: GemmProblem) -> GemmProblem | None:
    """The product or its transpose, if it then has many rows and its other sides are tiny."""
    short, long = sorted((p.m, p.n))
    if p.op != "gemm" or long <= MAX_SIDE or max(short, p.k) > TINY_SIDE or p.has_no_products:
        return None
    return p.transposed() if p.n > p.m else p


def tall_recipe(
    name: str, dialect: Dialect, problem: GemmProblem, target: Target, settings: Mapping[str, str]
) -> Recipe:
    tall = with_long_rows(problem)
    assert tall
    p = tall.stacked()
    is_narrow = max(p.n, p.k) * p.a.itemsize <= _NARROW_BYTES
    has_rows_in_order = all(x.is_dense and not x.column_major for x in (p.a, p.out))
    group = common_power_of_two(p.m, _GROUP) if is_narrow and has_rows_in_order else 1
    groups = rows_as_batch(first_product(p), group)
    arranged = Arranged.of(dialect, groups, target, settings, _BLOCK_BYTES)

    each = ceil_div(groups.count, arranged.block.problems)
    params = {**products_fields(p), **pack.int64s(blocks_each=each)}
    step = arranged.launch(f"{__package__}:tall_gemm", groups, p.count * each, params=params)
    return arranged.recipe(name, problem, "tall", step)


def first_product(p: GemmProblem, row_step: int = 0) -> GemmProblem:
    """With the alignment that every product has, at any row that is a multiple of `row_step`."""

    def first(x: Matrices, row_step: int = row_step) -> Matrices:
        steps = (row_step * x.row_stride, *x.batch_strides)
        alignment = alignment_of(x.alignment, *(step * x.itemsize for step in steps))
        return replace(x, batch_strides=(), alignment=alignment)

    return p.map_outputs(first, batch=(), a=first(p.a), b=first(p.b, 0))


def products_fields(p: GemmProblem) -> Fields:
    """For a kernel that finds its own product, and then runs small_gemm.h on a part of it."""
    operands, rank = {"a": p.a, "b": p.b, "c": p.c or p.out, "out": p.out}, len(p.batch)
    strides = {field: pack.strides(x, rank) for field, x in operands.items()}
    return {"products": pack.batch(p.count, p.batch, rank), **strides}
