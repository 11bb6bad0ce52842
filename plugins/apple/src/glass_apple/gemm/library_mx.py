"""Which of MLX's operations takes a problem with quantised weights."""

from typing import Literal

from glasshost.plugin import (
    Declined,
    Encoded,
    GemmProblem,
    GroupedProblem,
    QuantizeProblem,
    ScalingProblem,
    SparseProblem,
)

MxAlgorithm = Literal["quantized_matmul", "gather_qmm", "gather_qmm_sorted"]

_FP4, _FP8 = "float4_e2m1fn", "float8_e4m3fn"
# MLX's name for each MX format that it has.
_MX_MODES = {_FP8: "mxfp8", _FP4: "mxfp4"}
_AFFINE_FORMATS, _AFFINE_GROUPS, _NVFP4_GROUP = ("uint4", "uint8"), (32, 64, 128), 16
FORMATS = frozenset({*_MX_MODES, *_AFFINE_FORMATS})

_VECTOR_BYTES = 16
_TILE_K, _NAX_TILE_K = 32, 64


def mode_of(x: Encoded) -> str | None:
    """MLX's name for weights whose rows are K, if it has one. It leaves any factor to us."""
    if x.is_mx:
        return _MX_MODES.get(x.format)
    (group, width), k = x.block, x.sides[0]
    if x.packed_axis or width != 1 or k % max(group, _TILE_K) or x.zeros or x.zeros_scalar:
        return None
    if x.biases and x.format in _AFFINE_FORMATS and group in _AFFINE_GROUPS:
        return "affine" if x.scales.dtype not in ("uint8", _FP8) else None
    is_nvfp4 = (x.format, x.scales.dtype, group, x.biases) == (_FP4, _FP8, _NVFP4_GROUP, None)
    return "nvfp4" if is_nvfp4 else None


def needs_float32(p: GemmProblem) -> bool:
    """Whether MLX would lose something if it decoded the weights to a's own 16-bit type."""
    if not (x := p.b_encoded):
        return False
    if x.factor or x.factor_scalar:  # It multiplies the sums, which must not be rounded first.
        return True
    if mode_of(x) == "nvfp4":  # Its values are exact in either type.
        return False
    return p.dtype == "float16" or any(y.dtype != p.dtype for y in x.parts[1:] if not x.is_mx)


def require_mx_route(problem: ScalingProblem | GemmProblem | SparseProblem, has_nax: bool) -> None:
    """Raises `Declined` unless MLX keeps the numerical contract at the problem's precision."""
    if isinstance(problem, QuantizeProblem):
        raise Declined("MLX's quantize has no floor rule, and its rceil gives other bytes for NaN")
    if isinstance(problem, ScalingProblem):
        if not problem.encoded.is_mx:
            raise Declined("is used to dequantize only MX")
        fault: str | None = "MLX may misread scale byte 0"
    else:
        p = problem if isinstance(problem, GemmProblem) else problem.product
        fault = _fault(_readable_mode(p), p.dtype, has_nax)
    if fault and problem.numerics.precision != "fast":
        raise Declined(f"{fault}, so it needs precision='fast'")


def _fault(mode: str, dtype: str, has_nax: bool) -> str | None:
    if mode == "affine":
        return "MLX adds the biases' part of a sum on its own, which turns Inf into NaN"
    if mode == "nvfp4":
        return "MLX multiplies float32 as TF32" if has_nax and dtype == "float32" else None
    # The host cannot see the scales, and a fix-up kernel would have to read every expert's.
    return "MLX may misread scale byte 0, the largest scales or NaN codes"


def _readable_mode(p: GemmProblem) -> str:
    if p.a_encoded or not p.b_encoded:
        raise Declined("MLX's products take quantised weights only as b")
    if not (mode := mode_of(p.b_encoded)):
        raise Declined("MLX reads only MX, NVFP4 and its own affine weights, in whole groups")
    for x in (p.a, p.b_encoded.codes):
        if x.alignment < _VECTOR_BYTES:
            raise Declined(f"MLX reads {x.name} {_VECTOR_BYTES} bytes at a time; it is misaligned")
    return mode


def mx_algorithm(problem: GemmProblem | SparseProblem, has_nax: bool) -> MxAlgorithm:
    if isinstance(problem, GemmProblem):
        return "quantized_matmul" if problem.b.is_shared else "gather_qmm"
    # MLX's sorted NAX kernel loads a partial last K tile whole, and so reads past the row's end.
    overruns = has_nax and problem.product.k % _NAX_TILE_K
    is_sorted = isinstance(problem, GroupedProblem) and not overruns
    return "gather_qmm_sorted" if is_sorted else "gather_qmm"
