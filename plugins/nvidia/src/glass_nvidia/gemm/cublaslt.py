"""`nvidia.cublaslt`: the library where it keeps our rules, and our kernels around it elsewhere."""

from collections.abc import Mapping
from functools import cache, partial

from glass_nvidia.architectures import CUDA, capability
from glass_nvidia.gemm.cublaslt_call import CublasLtCall, may_round_twice
from glasshost.kit.sizes import ceil_div, has_vector_lines
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.library_gemm import (
    LibraryRules,
    library_recipe,
    library_refusal,
    makes_copies,
    most_scratch,
)
from glasshost.plugin import GEMM_FEATURES, GENERIC, GemmProblem, Recipe, Target

# The library's GELU uses the hardware's approximate tanh. From this depth on, that error is
# smaller than the one allowed for the sum.
_GELU_DEPTH = 512
# Up to this depth, our epilogue's pass over float32 sums costs more than the library saves.
_SHALLOW = 512
# With up to so many rows both only stream the weights, and we need no second kernel. That outweighs
# the library's splits of k in rows up to this long, or twice that where our tiles fill the device.
FEW_ROWS, _FEW_ROWS_BYTES = 16, 8192
# Past this depth the library splits k to fill the device, and we do not.
SPLITS_K_PAST = 1024
# A float32 product needs sides of this, and twice the depth, for matrix units to pay.
_TILE = 64
# Float32 weights with sides from the first were measured. With as many elements as the second, we
# lead from two rows on.
_LAYER_SIDE, _LARGE_WEIGHTS = 384, 1 << 24
# A larger result fills the device without a split, which would only take scratch.
_MOST_SPLIT_SUMS = 1 << 22
# Scratch below this never counts against the library.
AMPLE_SCRATCH = 1 << 30
# Here the library has matrix instructions that `nvidia.tiled` does not use.
NEWER_MATRIX_UNITS = range(90, 120)


class CublasLt(GemmCandidate[GemmProblem]):
    short_name = "cublaslt"
    # Its choice of kernel, and so its order of summing, follows the sizes.
    features = GEMM_FEATURES - {"batch_invariant"}

    def __init__(self) -> None:
        super().__init__(CUDA, "cuBLASLt")

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if refusal := library_refusal(problem):
            return refusal
        expands = any(0 in x.batch_strides and not x.is_shared for x in (problem.a, problem.b))
        return GENERIC + 2 if self._is_wasteful(problem, target) or expands else GENERIC

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        return library_recipe(self.name, CUDA, library_rules(target), problem, settings)

    def _is_wasteful(self, p: GemmProblem, target: Target) -> bool:
        """Our kernels need no scratch, where this would need more than the operands themselves."""
        if most_scratch(p) <= AMPLE_SCRATCH:
            return False
        scratch = sum(self.recipe(p, target, {}).scratch.values())
        sizes = (x.layout(p.batch).nbytes for x in (p.a, p.b, p.out))
        return scratch > AMPLE_SCRATCH and scratch > 1.25 * sum(sizes)


def cublaslt_copies(p: GemmProblem, target: Target) -> bool:
    """Whether the library would need an operand repacked, or a second pass over the result."""
    return makes_copies(library_rules(target), p)


def two_pass_time(p: GemmProblem) -> float:
    """The microseconds of an aligned 16-bit product and our epilogue after it, on an H200."""
    arithmetic, weights = 2.67e-9 * p.m * p.n * p.k, 4.6e-7 * p.n * p.k
    second_pass = (0.95e-6 if p.activation in ("relu", "clamp") else 2.6e-6) * p.m * p.n
    product: float = (arithmetic**2 + weights**2) ** 0.5  # No trace can follow `math.hypot`.
    return 6 + p.count * (product + second_pass)


@cache
def library_rules(target: Target) -> LibraryRules:
    lacking = () if capability(target.arch) >= 80 else ("bfloat16",)
    return LibraryRules(CublasLtCall, partial(fuses, target), lacking)


def fuses(target: Target, p: GemmProblem, aligned: bool) -> bool:
    """Whether the library's own epilogue gives the right result. docs/nvidia.md has the trials."""
    if p.activation not in (None, "relu", "gelu_tanh"):
        return False
    if p.activation == "gelu_tanh" and (p.out.itemsize > 2 or p.k < _GELU_DEPTH):
        return False
    # In place, even Hopper's kernels add c to a sum that they have already rounded.
    return not may_round_twice(p) or (target.arch == "sm_90" and aligned and not p.c)


def _is_float32_layer(p: GemmProblem, target: Target) -> bool:
    """With few rows or few tiles, which our float64 tensor cores can take.

    The library's fastest kernels for those add with atomics, in no fixed order, so we have only
    its slower ones.
    """
    if p.dtype != "float32" or p.numerics.precision != "exact" or p.batch or p.encoded:
        return False
    if not CUDA.atom(target, p.dtype) or not all(map(has_vector_lines, (p.a, p.b, p.out))):
        return False
    tiles = ceil_div(p.m, _TILE) * ceil_div(p.n, _TILE)
    return (p.m < _TILE or 2 * tiles < target.cores) and min(p.n, p.k) >= _LAYER_SIDE


def _outgrows_gemv(p: GemmProblem) -> bool:
    """Whether it has too many rows for the library's GEMV kernels."""
    return p.m >= (2 if p.n * p.k >= _LARGE_WEIGHTS else 5 if p.b.column_major else 3)


def splitk_beats_cublaslt(p: GemmProblem, target: Target) -> bool | None:
    if not _is_float32_layer(p, target) or p.m * p.n > _MOST_SPLIT_SUMS:
        return None
    return p.k > SPLITS_K_PAST and _outgrows_gemv(p)


def tiled_beats_cublaslt(p: GemmProblem, target: Target) -> bool:
    if not CUDA.atom(target, p.dtype) or not all(map(has_vector_lines, (p.a, p.b, p.out))):
        return False
    tiles = p.count * ceil_div(p.m, _TILE) * ceil_div(p.n, _TILE)
    fills_device = 2 * tiles >= target.cores
    if p.k <= SPLITS_K_PAST and _is_float32_layer(p, target) and _outgrows_gemv(p):
        return True
    if p.count * p.m <= FEW_ROWS and p.a.itemsize < 8:
        deepest = 2 * _FEW_ROWS_BYTES if fills_device else _FEW_ROWS_BYTES
        return p.k * p.a.itemsize <= deepest and cublaslt_copies(p, target)
    if p.k > SPLITS_K_PAST and not fills_device:
        return False
    if p.dtype == "float32":
        return p.numerics.precision == "exact" and min(p.m, p.n, p.k // 2) >= _TILE
    has_edge = p.a.itemsize == 8 or capability(target.arch) in NEWER_MATRIX_UNITS
    return (p.k <= _SHALLOW or not has_edge) and cublaslt_copies(p, target)
