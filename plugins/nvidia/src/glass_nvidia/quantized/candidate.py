"""`nvidia.mx_stream`: which products with quantised weights it takes, and is preferred for."""

from collections.abc import Mapping

from glass_nvidia.gemm.cublaslt_mx import CublasLtMx
from glass_nvidia.gemm.experts import Experts
from glass_nvidia.hopper.dialect import HOPPER, HopperCandidate
from glass_nvidia.hopper.tensor_maps import Axis
from glass_nvidia.quantized import launch, scales
from glass_nvidia.quantized.decoders import CODES
from glass_nvidia.quantized.tiles import STEP_BYTES
from glasshost.kit.sizes import ceil_div
from glasshost.ops.gemm.kernels.library_mx import Prepared, expanded
from glasshost.ops.gemm.kernels.tiled import FEW_ROWS
from glasshost.ops.quantize.kernels.codes import is_packed_along_k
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


class MxStream(HopperCandidate[GemmProblem | GroupedProblem]):
    short_name = "mx_stream"
    ops = frozenset({"gemm", "gemv", "grouped_gemm"})
    features = (GEMM_FEATURES | MX_FEATURES | QUANTIZED_FEATURES) - {
        "float32",
        "float64",
        "batch_invariant",
    }
    variants = (f"tile={launch.SQUARE},share=1", "share=2")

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
        return launch.recipe(self.name, problem, first, experts, target, settings)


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
    return scales.scales_refusal(b, p.dtype) or launch.weights_map(p, experts, 8).refusal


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
    return is_packed_along_k(b.T) and b.codes.row_stride == 1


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
        and not launch.codes_map(a.T, p.k, Axis(1, 0), 8).refusal
    )
