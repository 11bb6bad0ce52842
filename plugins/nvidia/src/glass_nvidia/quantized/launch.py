"""Launches of wgmma_quantized.h."""

from collections.abc import Mapping

from glass_nvidia.gemm.experts import Experts
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import MAPPED
from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES, Axis, TensorMap
from glass_nvidia.quantized import choice, scales
from glass_nvidia.quantized.decoders import decoder
from glass_nvidia.quantized.rows import permuted
from glass_nvidia.quantized.tiles import STEP_BYTES, Operands, Rings, Tile, rings
from glasshost.kit import arguments as pack
from glasshost.kit.candidate import choose_tile, count_setting
from glasshost.kit.sizes import ceil_div, run_of
from glasshost.kit.source import Config
from glasshost.ops.gemm.kernels.launch import launch as product_launch
from glasshost.ops.gemm.kernels.library_mx import Prepared
from glasshost.ops.quantize.kernels.codes import scaling_spec
from glasshost.plugin import (
    Encoded,
    GemmProblem,
    Problem,
    Recipe,
    Target,
)

# The tile that every conformance case is also forced onto.
SQUARE = Tile(128, 128)
_PARTIAL = "partial_sums"
# As in stream_k.h: a warp's record has its sums, and a line for the flag.
_WARP_COLUMNS, _FLAG_BYTES = 16, 128


def recipe(
    name: str,
    problem: Problem,
    first: Prepared,
    experts: Experts,
    target: Target,
    settings: Mapping[str, str],
) -> Recipe:
    """`first` has the product, and the steps that make its activations."""
    p = first.plain
    assert p.b_encoded
    operands = _operands(p, p.b_encoded)
    groups = experts.number if experts.layouts else None
    work = choice.Work(p.m, p.n, ceil_div(p.k, operands.step_depth), groups)
    usable = choice.usable_tiles(operands, target.shared_memory, bool(groups))
    wanted = settings.get("tile")
    tile = choose_tile(usable, wanted) if wanted else choice.fastest(work, operands, target)
    costs = choice.costs(tile, operands)
    least_share, split_cost = costs.least_share(work.steps), costs.split_steps
    if share := count_setting(settings, "share"):
        least_share, split_cost = share, 0
    may_split = least_share + split_cost <= work.steps

    if p.a_encoded:
        rows = codes_map(p.a_encoded.T, p.k, Axis(1, 0), tile.rows)
    else:
        first, rows = permuted(first, operands.bits, tile.rows)
    fitted = rings(tile, operands, target.shared_memory)
    assert fitted
    config = _config(p, experts, tile, operands, fitted)
    launch = product_launch(
        MAPPED,
        "wgmma_quantized",
        p,
        config,
        blocks=target.cores,
        threads=tile.threads,
        shared_memory=fitted.shared_memory,
        arrays={**experts.arrays, "partial": pack.writes(_PARTIAL if may_split else None)},
        params={
            **experts.params,
            **pack.int32s(least_share=least_share, split_cost=split_cost),
        },
    )
    maps = rows, weights_map(p, experts, tile.columns)
    warps = target.cores * tile.columns // _WARP_COLUMNS
    partial = warps * (4 * tile.rows * _WARP_COLUMNS + _FLAG_BYTES)
    near = [x for x in usable if tile.rows <= 2 * x.rows <= 3 * tile.rows or x == SQUARE]
    return Recipe(
        name,
        problem,
        (*first.steps, dialect.with_maps(launch, maps, starts_early=True)),
        {**first.scratch, **({_PARTIAL: partial} if may_split else {})},
        {"algorithm": "fp8" if operands.has_fp8_rows else "streamed"},
        {"tile": str(tile), "share": least_share},
        first.copies,
        alternatives={"tile": near},
    )


def _config(
    p: GemmProblem, experts: Experts, tile: Tile, operands: Operands, fitted: Rings
) -> Config:
    assert p.b_encoded
    return {
        **({"A": scaling_spec(p.a_encoded)} if p.a_encoded else {}),
        "BM": tile.rows,
        "BN": tile.columns,
        "BK": operands.step_depth,
        "kSlicesK": tile.k_slices,
        "kRowsDepth": fitted.rows_depth,
        "kStages": fitted.stages,
        "kRowStages": fitted.row_stages,
        "kSharedBytes": fitted.shared_memory,
        "kProducerRegisters": tile.producer_registers(operands),
        "kOutRun": 1 if p.out.column_major else min(run_of(p.out), 2),
        "has_groups": bool(experts.layouts),
        "has_fp8_rows": operands.has_fp8_rows,
        "shares_scales": operands.has_fp8_rows and p.b_encoded.block[1] % _WARP_COLUMNS == 0,
        **scales.scales_config(p.b_encoded, experts, operands.step_depth),
        **decoder(p.b_encoded, p.dtype).config,
    }


def _operands(p: GemmProblem, b: Encoded) -> Operands:
    if p.a_encoded:
        return Operands(b.bits, True, table_bytes=4, instructions=0)
    own, groups = decoder(b, p.dtype), 8 * STEP_BYTES // b.bits // scales.group_of(b)
    return Operands(b.bits, False, own.term_bytes * groups, own.instructions)


def weights_map(p: GemmProblem, experts: Experts, box_rows: int) -> TensorMap:
    assert p.b_encoded
    codes = p.b_encoded.codes
    between = Axis(experts.number, experts.stride(codes.name) * codes.itemsize)
    return codes_map(p.b_encoded, p.k, between, box_rows)


def codes_map(x: Encoded, k: int, experts: Axis, box_rows: int) -> TensorMap:
    """Of an operand whose rows are k. TMA takes its bytes for 16-bit elements."""
    codes = x.codes
    along_k = Axis(k * x.bits // (8 * ELEMENT_BYTES), ELEMENT_BYTES)
    lines = Axis(codes.columns, codes.column_stride * codes.itemsize)
    return TensorMap(codes.name, codes.alignment, (along_k, lines, experts), box_rows)
