"""`nvidia.mx_stream`: launches of wgmma_quantized.h."""

from collections.abc import Mapping

from glass_nvidia.gemm.cublaslt_mx import CublasLtMx
from glass_nvidia.gemm.experts import Experts
from glass_nvidia.hopper import dialect
from glass_nvidia.hopper.dialect import HOPPER, MAPPED, HopperCandidate
from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES, Axis, TensorMap
from glass_nvidia.quantized import choice, scales
from glass_nvidia.quantized.decoders import CODES, decoder
from glass_nvidia.quantized.rows import permuted
from glass_nvidia.quantized.tiles import STEP_BYTES, Operands, Rings, Tile, rings
from glasshost.kit import arguments as pack
from glasshost.kit.candidate import choose_tile, count_setting
from glasshost.kit.sizes import ceil_div, run_of
from glasshost.kit.source import Config
from glasshost.ops.gemm.kernels.launch import launch as product_launch
from glasshost.ops.gemm.kernels.library_mx import Prepared, expanded
from glasshost.ops.gemm.kernels.tiled import FEW_ROWS
from glasshost.ops.quantize.kernels.codes import scaling_spec
from glasshost.plugin import (
    GEMM_FEATURES,
    GENERIC,
    MX_FEATURES,
    QUANTIZED_FEATURES,
    SPECIALISED,
    Encoded,
    GemmProblem,
    GroupedProblem,
    Recipe,
    Target,
)

_E4M3 = "float8_e4m3fn"
_MAX_COUNT = 2**29
# Fitted on an H200. With fewer columns for each row than this, by the weights' bits, expanding the
# weights for cuBLASLt is faster.
_COLUMNS_PER_ROW, _LIBRARY = {4: 3.4, 8: 10}, CublasLtMx()
_RAW_ROWS, _SMALL_WEIGHTS = 16, 6 << 20
_SQUARE = Tile(128, 128)
_PARTIAL = "partial_sums"
# As in stream_k.h: a warp's record has its sums, and a line for the flag.
_WARP_COLUMNS, _FLAG_BYTES = 16, 128


class MxStream(HopperCandidate[GemmProblem | GroupedProblem]):
    short_name = "mx_stream"
    ops = frozenset({"gemm", "gemv", "grouped_gemm"})
    features = (GEMM_FEATURES | MX_FEATURES | QUANTIZED_FEATURES) - {
        "float32",
        "float64",
        "batch_invariant",
    }
    variants = (f"tile={_SQUARE},share=1", "share=2")

    def priority(self, problem: GemmProblem | GroupedProblem, target: Target) -> int | str:
        p, experts = _parts(problem)
        if refusal := _refusal(p, experts):
            return refusal
        if isinstance(problem, GemmProblem) and _trails_library(problem, p, target):
            return GENERIC + 1
        if p.m > FEW_ROWS:
            return SPECIALISED
        # With so few, `nvidia.tiled` has that priority too.
        return SPECIALISED + 1 if _trails_tiled(p, experts) else SPECIALISED - 1

    def recipe(
        self, problem: GemmProblem | GroupedProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        given, experts = _parts(problem)
        first = _with_usable_rows(given, target)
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
            rows = _codes_map(p.a_encoded.T, p.k, Axis(1, 0), tile.rows)
        else:
            first, rows = permuted(first, operands.bits, tile.rows)
        config = _config(p, experts, tile, operands, target)
        launch = product_launch(
            MAPPED,
            "wgmma_quantized",
            p,
            config,
            blocks=target.cores,
            threads=tile.threads,
            shared_memory=_rings(tile, operands, target).shared_memory,
            arrays={**experts.arrays, "partial": pack.writes(_PARTIAL if may_split else None)},
            params={
                **experts.params,
                **pack.int32s(least_share=least_share, split_cost=split_cost),
            },
        )
        maps = rows, _weights_map(p, experts, tile.columns)
        warps = target.cores * tile.columns // _WARP_COLUMNS
        partial = warps * (4 * tile.rows * _WARP_COLUMNS + _FLAG_BYTES)
        return Recipe(
            self.name,
            problem,
            (*first.steps, dialect.with_maps(launch, maps, starts_early=True)),
            {**first.scratch, **({_PARTIAL: partial} if may_split else {})},
            {"algorithm": "fp8" if operands.has_fp8_rows else "streamed"},
            {"tile": str(tile), "share": least_share},
            first.copies,
            alternatives={
                "tile": [
                    x for x in usable if tile.rows <= 2 * x.rows <= 3 * tile.rows or x == _SQUARE
                ]
            },
        )


def _rings(tile: Tile, operands: Operands, target: Target) -> Rings:
    fitted = rings(tile, operands, target.shared_memory)
    assert fitted
    return fitted


def _config(
    p: GemmProblem, experts: Experts, tile: Tile, operands: Operands, target: Target
) -> Config:
    assert p.b_encoded
    fitted = _rings(tile, operands, target)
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


def _parts(problem: GemmProblem | GroupedProblem) -> tuple[GemmProblem, Experts]:
    """A quantised matrix on the left becomes the weights of the transposed product."""
    if isinstance(problem, GroupedProblem):
        return problem.product, Experts.of(problem)
    p = problem if problem.b_encoded else problem.transposed()
    return p.stacked(), Experts.of(problem)


def _refusal(p: GemmProblem, experts: Experts) -> str | None:
    if not (b := p.b_encoded):
        return "is for quantised weights"
    if p.has_no_products or not experts.number:
        return "there is nothing to multiply"
    if p.batch:
        return "takes no batch, unless its rows are evenly spaced and share the weights"
    if b.format not in CODES:
        return f"does not decode {b.format}"
    if p.epilogue_dtype != "float32":
        return "takes no float64 result"
    if p.k % scales.SLICE:
        return f"takes a k that is a multiple of {scales.SLICE}"
    tiles, vectors = (p.m // 8 + experts.number) * ceil_div(p.n, 64), p.m * ceil_div(p.k, 128) * 16
    if max(p.m, p.n, p.k, tiles, vectors) > _MAX_COUNT:
        return "has too many rows, columns or tiles to count in 32 bits"
    if not _is_along_k(b):
        return "takes codes that are contiguous along k"
    if experts.layouts and (p.out.column_major or not p.out.has_dense_lines):
        return "takes a result whose rows are dense"
    return scales.scales_refusal(b, p.dtype) or _weights_map(p, experts, 8).refusal


def _trails_tiled(p: GemmProblem, experts: Experts) -> bool:
    """Its raw tiles read small MXFP4 weights in a single launch."""
    assert p.b_encoded
    is_small = p.m <= _RAW_ROWS and p.n * p.k < _SMALL_WEIGHTS and not experts.layouts
    return is_small and p.b_encoded.is_mx and p.b_encoded.bits == 4


def _trails_library(problem: GemmProblem, p: GemmProblem, target: Target) -> bool:
    """We copy the activations, and `nvidia.cublaslt_mx` the weights."""
    assert p.b_encoded
    ratio = _COLUMNS_PER_ROW[p.b_encoded.bits]
    is_tall = p.a_encoded is not None or p.n < ratio * p.m
    return is_tall and problem.op == "gemm" and _LIBRARY.priority(problem, target) == GENERIC


def _is_along_k(b: Encoded) -> bool:
    """Of an operand whose rows are k."""
    return (b.packed_axis == 0 or b.codes_per_item == 1) and b.codes.row_stride == 1


def _with_usable_rows(p: GemmProblem, target: Target) -> Prepared:
    """Quantised activations are expanded, unless the FP8 tensor cores may take them."""
    if not (a := p.a_encoded) or _suits_fp8_units(p, a):
        return Prepared("fused", p, (), {}, ())
    return expanded(HOPPER, p, target, "a", is_awaited=True)


def _suits_fp8_units(p: GemmProblem, a: Encoded) -> bool:
    assert p.b_encoded
    return (
        p.numerics.precision == "fast"
        and not (a.factor or a.factor_scalar or a.zeros or a.zeros_scalar or a.biases)
        and all(
            x.format == _E4M3 and _is_along_k(x) and scales.group_of(x) == STEP_BYTES
            for x in (a.T, p.b_encoded)
        )
        and not _codes_map(a.T, p.k, Axis(1, 0), 8).refusal
    )


def _operands(p: GemmProblem, b: Encoded) -> Operands:
    if p.a_encoded:
        return Operands(b.bits, True, table_bytes=4, instructions=0)
    own, groups = decoder(b, p.dtype), 8 * STEP_BYTES // b.bits // scales.group_of(b)
    return Operands(b.bits, False, own.term_bytes * groups, own.instructions)


def _weights_map(p: GemmProblem, experts: Experts, box_rows: int) -> TensorMap:
    assert p.b_encoded
    codes = p.b_encoded.codes
    between = Axis(experts.number, experts.stride(codes.name) * codes.itemsize)
    return _codes_map(p.b_encoded, p.k, between, box_rows)


def _codes_map(x: Encoded, k: int, experts: Axis, box_rows: int) -> TensorMap:
    """Of an operand whose rows are k. TMA takes its bytes for 16-bit elements."""
    codes = x.codes
    along_k = Axis(k * x.bits // (8 * ELEMENT_BYTES), ELEMENT_BYTES)
    lines = Axis(codes.columns, codes.column_stride * codes.itemsize)
    return TensorMap(codes.name, codes.alignment, (along_k, lines, experts), box_rows)
