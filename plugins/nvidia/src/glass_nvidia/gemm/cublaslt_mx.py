"""`nvidia.cublaslt_mx`: large products on quantised operands, expanded or folded in scratch."""

from collections.abc import Mapping

from glass_nvidia.architectures import CUDA
from glass_nvidia.gemm.cublaslt import (
    AMPLE_SCRATCH,
    CublasLt,
    fuses,
    library_rules,
    tiled_beats_cublaslt,
)
from glass_nvidia.gemm.cublaslt_call import ScaledCall
from glass_nvidia.gemm.folding import fold_refusal, folded
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.encoded import has_gains
from glasshost.ops.gemm.kernels.library_gemm import (
    LibraryRules,
    library_form,
    library_recipe,
    library_refusal,
)
from glasshost.ops.gemm.kernels.library_mx import expanded, redo_lost_weights
from glasshost.ops.gemm.kernels.tiled import FEW_ROWS, has_few_rows
from glasshost.ops.gemm.kernels.tiling import depth_refusal
from glasshost.plugin import (
    GENERIC,
    MX_FEATURES,
    QUANTIZED_FEATURES,
    Declined,
    Encoded,
    GemmProblem,
    Recipe,
    Target,
)

# The products that an element must take part in for its copy to be made, and the largest copy.
_USES, _LARGEST_COPY = 1024, 256 << 20
# Below this many multiply-adds, one launch beats three.
_LEAST_WORK = 1 << 30


class CublasLtMx(GemmCandidate[GemmProblem]):
    short_name = "cublaslt_mx"
    ops = frozenset({"gemm"})
    features = CublasLt.features | MX_FEATURES | QUANTIZED_FEATURES

    def __init__(self) -> None:
        super().__init__(CUDA, "cuBLASLt")

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if not problem.encoded:
            return "neither operand is quantised"
        if refusal := library_refusal(problem) or depth_refusal(problem):
            return refusal
        if has_few_rows(problem):
            return f"with up to {FEW_ROWS} rows, weights are read as they are stored"
        if has_gains(problem) and problem.c:
            return "in float16 it may compute a column twice, and `c` may be `out`"
        stored = sum(x.layout(problem.batch).nbytes for x in (*problem.stored, problem.out))
        scratch = sum(self.recipe(problem, target, {}).scratch.values())
        is_modest = scratch <= max(2 * stored, AMPLE_SCRATCH)
        return GENERIC if is_modest and _pays(library_form(problem), target) else GENERIC + 2

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p, wanted = library_form(problem), settings.get("algorithm")
        wide = expanded(CUDA, p, target)
        if has_gains(p):
            wide = wide._replace(last=(redo_lost_weights(CUDA, p, target),))
        product = library_recipe(self.name, CUDA, library_rules(target), wide.plain, settings)
        exact = wide.then(product, problem)
        refusal = fold_refusal(p, target)
        if refusal and wanted == "fold":
            raise Declined(refusal)
        if refusal or wanted == "expand":
            return exact

        def fuses_fp8(p: GemmProblem, aligned: bool) -> bool:
            # Beside a float32 result, the FP8 kernels would read the bias as bfloat16.
            return fuses(target, p, aligned) and (not p.bias or p.out.itemsize == 2)

        narrow, rules = folded(p, target), LibraryRules(ScaledCall, fuses_fp8)
        product = library_recipe(self.name, CUDA, rules, narrow.plain, settings)
        return narrow.then(product, problem, last_try=exact)


def _pays(p: GemmProblem, target: Target) -> bool:
    sides = ((p.a, p.a_encoded, p.n), (p.b, p.b_encoded, p.m))
    wide = expanded(CUDA, p, target)
    return (
        p.count * p.m * p.n * p.k >= _LEAST_WORK
        and all(
            uses * (p.count if x.is_shared else 1) >= _USES for x, encoded, uses in sides if encoded
        )
        and max(wide.scratch.values()) <= _LARGEST_COPY
        and not any(0 in x.batch_strides and not x.is_shared for x in (p.a, p.b))
        and not (has_gains(p) and _often_underflows(*p.encoded))
        and not tiled_beats_cublaslt(wide.plain, target)
    )


def _often_underflows(x: Encoded) -> bool:
    """Whether ordinary weights have values that float16 loses, so that all would be done twice."""
    is_exact = x.is_mx and x.format.startswith("float8_e4m3")
    return bool(x.biases) or (x.format.startswith("float8") and not is_exact)
