"""Launches of fold.h: MX operands as plain FP8, with one scale for each row or column."""

from dataclasses import replace

from glass_nvidia.architectures import CUDA
from glass_nvidia.gemm.cublaslt_call import ScaledCall
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import ceil_div, round_up
from glasshost.kit.source import TYPES
from glasshost.kit.structs import Struct
from glasshost.ops.gemm.kernels.library_gemm import scratch_matrices
from glasshost.ops.gemm.kernels.library_mx import Prepared
from glasshost.ops.quantize.kernels.codes import codes_spec
from glasshost.plugin import Encoded, GemmProblem, Launch, Matrices, Target

_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"
_FOLDED = {_E4M3: _E4M3, _E5M2: _E5M2, "float4_e2m1fn": _E4M3}

_WARP, _PIECE, _PIECES_IN_FLIGHT = 32, 16, 4
# The library's FP8 kernels want n to be a multiple of this.
_COLUMNS = 16


def fold_refusal(p: GemmProblem, target: Target) -> str | None:
    formats = [x.format for x in p.encoded]
    if p.numerics.precision != "fast":
        return "folding needs precision='fast'"
    if target.arch != "sm_90":
        return "cuBLASLt takes a scale for each row only on sm_90"
    if sum(x.is_mx for x in p.encoded) < 2:
        return "folding needs both operands to be MX"
    if not _FOLDED.keys() >= set(formats) or formats == [_E5M2, _E5M2]:
        return "cuBLASLt has no FP8 product of these formats"
    if p.batch:
        return "cuBLASLt defines no scales for each row of a batch"
    return None


def folded(p: GemmProblem, target: Target) -> Prepared:
    """For a problem in the library's form."""
    assert p.a_encoded
    assert p.b_encoded
    steps, scratch, copies, operands = [], {}, [], []
    for x, rows, scales in (
        (p.a_encoded, p.m, ScaledCall.scales[1]),
        (p.b_encoded.T, round_up(p.n, _COLUMNS), ScaledCall.scales[0]),
    ):
        along_k = Matrices(f"{x.codes.name}_folded", _FOLDED[x.format], rows, p.k, p.k, 1, ())
        out, scratch[along_k.name] = scratch_matrices(along_k, ())
        scratch[scales] = 4 * rows
        steps.append(_launch(x, out, scales, target))
        copies.append(f"{x.codes.name}: folded into {scratch[out.name]} bytes of FP8 scratch")
        operands.append(out)
    plain = replace(p, a=operands[0], b=operands[1].T, a_encoded=None, b_encoded=None)
    return Prepared("fold", plain, tuple(steps), scratch, tuple(copies))


def _launch(x: Encoded, out: Matrices, out_scales: str, target: Target) -> Launch:
    spec, pieces = codes_spec(x, target), out.columns // _PIECE
    if x.codes.column_major:
        rows, threads = _WARP, 16 * _WARP
    else:
        rows, threads = 1, _WARP if pieces <= _WARP * _PIECES_IN_FLIGHT else 4 * _WARP
    # Without vectors, one piece is many loads already.
    items = _PIECES_IN_FLIGHT if spec["kVectors"] else 1
    arrays = {
        "codes": pack.reads(x.codes.name, x.codes.dtype),
        "scales": pack.reads(x.scales.name, "uint8"),
        "out": pack.writes(out.name, "uint8"),
        "out_scales": pack.writes(out_scales, "float32"),
    }
    params = pack.int64s(
        rows=x.codes.rows,
        padded_rows=out.rows,  # The rows that this adds become zeros.
        pieces=pieces,
        pitch=out.row_stride,
        code_row=x.codes.row_stride,
        code_column=x.codes.column_stride,
        scale_row=x.scales.row_stride,
        scale_column=x.scales.column_stride,
    )
    return CUDA.launch(
        "fold",
        {"Codes": spec, "Folded": TYPES[out.dtype], "kRows": rows, "kItems": items},
        Struct("FoldArrays", arrays),
        Struct("FoldParams", params),
        blocks=ceil_div(out.rows, rows),
        threads=threads,
        shared_memory=threads,
    )
