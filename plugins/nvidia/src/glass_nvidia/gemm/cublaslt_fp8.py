"""`nvidia.cublaslt_fp8`: FP8 on both sides, with the codes read where they lie.

With blocks along k, the library takes rows only in fours. Any other count is padded in scratch,
or is split between two calls that overlap by a few rows.
"""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter

from glass_nvidia.architectures import CUDA
from glass_nvidia.gemm.block_scales import (
    SCALES_IN_VECTOR,
    SIDE,
    Table,
    Tables,
    line_table,
    rewrite,
    square_table,
    whole_line_table,
)
from glass_nvidia.gemm.cublaslt import CublasLt
from glass_nvidia.gemm.cublaslt_call import block_scaled_call
from glass_nvidia.gemm.fp8_times import beats_streaming, call_time, padding_time
from glasshost.kit.sizes import VECTOR_BYTES, round_up
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.encoded import encoded_operands, encoded_refusal
from glasshost.ops.gemm.kernels.library_call import Matmul
from glasshost.ops.gemm.kernels.library_gemm import (
    LibraryRules,
    is_readable,
    library_form,
    library_recipe,
    library_refusal,
    makes_copies,
    scratch_matrices,
)
from glasshost.ops.gemm.kernels.library_mx import Prepared
from glasshost.ops.quantize.kernels.codes import has_blocks_of, has_vector_codes
from glasshost.plugin import SPECIALISED, Encoded, GemmProblem, Matrices, Recipe, Target

_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"
# Up to this many rows, `nvidia.mx_stream` is faster.
_FEW_ROWS = 64
# block_scales.h counts its threads in 32 bits.
_MAX_CODES = 1 << 35


class CublasLtFp8(GemmCandidate[GemmProblem]):
    short_name = "cublaslt_fp8"
    ops = frozenset({"gemm"})
    features = CublasLt.features | {"quantized", _E4M3, _E5M2}
    variants = ("algorithm=split",)

    def __init__(self) -> None:
        super().__init__(CUDA, "cuBLASLt")

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if len(problem.encoded) < 2:
            return "is for FP8 on both sides"
        if problem.numerics.precision != "fast":
            return "FP8 tensor cores need precision='fast'"
        if target.arch != "sm_90":
            return "cuBLASLt takes blocks of 128 only on sm_90"
        if refusal := library_refusal(problem) or _refusal(p := library_form(problem)):
            return refusal
        if min(p.m, p.n) <= _FEW_ROWS:
            return SPECIALISED + 1
        time = call_time(p, p.m, target)
        if p.m % _row_unit(p):
            time = min(time + padding_time(p), _best_split(p, target)[0])
        return SPECIALISED - 1 if beats_streaming(p, time) else SPECIALISED + 1

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, wanted = library_form(problem), settings.get("algorithm")
        unit = _row_unit(p)

        def one_call() -> Recipe:
            tables = _tables(p, round_up(p.m, unit))
            prepared, rules = _prepared(p, tables), _rules(tables.head, tables.columns, unit)
            product = library_recipe(self.name, CUDA, rules, prepared.plain, settings)
            return prepared.then(product, problem)

        if (
            not p.m % unit
            or p.m < unit
            or wanted == "pad"
            or settings.get("epilogue") == "separate"
        ):
            return one_call()
        time, head = _best_split(p, target)
        if wanted != "split" and call_time(p, p.m, target) + padding_time(p) <= time:
            return one_call()
        tables = _tables(p, head)
        assert tables.tail
        prepared = _prepared(p, tables)
        if makes_copies(_rules(tables.head, tables.columns), prepared.plain):
            return one_call()
        # `c` is never fused, so the rows that both calls write are not added to twice.
        calls = tuple(_call(prepared.plain, x, tables.columns) for x in (tables.head, tables.tail))
        product = Recipe(self.name, problem, calls, details={"epilogue": "fused"})
        return replace(prepared.then(product, problem), fallback=one_call)


def _refusal(p: GemmProblem) -> str | None:
    operands = encoded_operands(p).values()
    if all(x.format == _E5M2 for x in operands):
        return "cuBLASLt has no product of E5M2 by E5M2"
    if p.batch:
        return "takes no batch, unless its rows are evenly spaced and share the weights"
    if any(len(x.parts) > 2 or x.scalars for x in operands):
        return "takes no zeros, biases or factor"
    if not all(has_blocks_of(x, SIDE) for x in operands):
        return f"takes blocks that span a multiple of {SIDE} along k, or all of it"
    if p.n % VECTOR_BYTES or p.k % VECTOR_BYTES:
        return f"takes an n and a k that are multiples of {VECTOR_BYTES}"
    if not all(has_vector_codes(x) and is_readable(_codes(x), ()) for x in operands):
        return f"takes codes that are contiguous along k, and aligned to {VECTOR_BYTES} bytes"
    if max(p.m, p.n) * p.k > _MAX_CODES:
        return "takes operands of up to 2^35 codes"
    return encoded_refusal(p)


def _has_whole_lines(p: GemmProblem) -> bool:
    return all(x.block[1] >= p.k for x in encoded_operands(p).values())


def _row_unit(p: GemmProblem) -> int:
    return 1 if _has_whole_lines(p) else SCALES_IN_VECTOR


def _best_split(p: GemmProblem, target: Target) -> tuple[float, int]:
    """The time of two calls, and the rows of the first: whole tiles, if there are any."""
    heads = [(p.m // SIDE - fewer) * SIDE for fewer in range(4) if p.m // SIDE > fewer]
    times = (
        (call_time(p, head, target) + call_time(p, p.m - head, target), head)
        for head in heads or [p.m - p.m % SCALES_IN_VECTOR]
    )
    return min(times, key=itemgetter(0))


def _tables(p: GemmProblem, head: int) -> Tables:
    """For a first call of that many rows. A second one ends at the last row."""
    a, b = encoded_operands(p).values()
    if _has_whole_lines(p):
        return Tables(
            whole_line_table("head_scales", a), None, whole_line_table("column_scales", b)
        )
    rest = round_up(p.m - head, SCALES_IN_VECTOR)
    has_squares = b.block[0] % SIDE == 0 or b.block[0] >= p.n
    return Tables(
        line_table("head_scales", a, 0, head),
        line_table("tail_scales", a, p.m - rest, rest) if head < p.m else None,
        square_table("column_scales", b) if has_squares else line_table("column_scales", b, 0, p.n),
    )


def _prepared(p: GemmProblem, tables: Tables) -> Prepared:
    a, b = map(_codes, encoded_operands(p).values())
    written, padded = tables.in_scratch.values(), None
    scratch = {x.scales.name: x.nbytes for x in written}
    sides = (a, tables.head), (b, tables.columns)
    copies = [f"{x.name}_scales: rewritten in scratch" for x, y in sides if y.is_in_scratch]
    if (rows := tables.head.scales.rows) > p.m:
        copies.append(f"{a.name}: padded to a multiple of {SCALES_IN_VECTOR} rows in scratch")
        padded, scratch["padded"] = scratch_matrices(replace(a, name="padded", rows=rows), ())
    plain = replace(p, a=padded or a, b=b.T, a_encoded=None, b_encoded=None)
    steps = (rewrite(p, tables, padded),) if scratch else ()
    algorithm = "split" if tables.tail else "pad" if padded else "direct"
    return Prepared(algorithm, plain, steps, scratch, tuple(copies))


def _codes(x: Encoded) -> Matrices:
    """As FP8, whatever items hold them."""
    pitch = x.codes.row_stride * x.codes.itemsize
    return Matrices(x.codes.name, x.format, *x.sides, pitch, 1, (), x.codes.alignment)


def _rules(rows: Table, columns: Table, row_unit: int = 1) -> LibraryRules:
    call = block_scaled_call((columns.scales.name, rows.scales.name), (columns.mode, rows.mode))
    return LibraryRules(call, _fuses, row_unit=row_unit)


def _fuses(p: GemmProblem, aligned: bool) -> bool:
    # Beside a float32 result, the FP8 kernels would read the bias as bfloat16.
    return not (p.c or p.activation) and (not p.bias or p.out.itemsize == 2)


def _call(plain: GemmProblem, rows: Table, columns: Table) -> Matmul:
    def cut(x: Matrices) -> Matrices:
        return replace(x, rows=rows.scales.rows)

    part = plain.map_outputs(cut, a=cut(plain.a))
    return Matmul(_rules(rows, columns).call, part, rows.first_line)
