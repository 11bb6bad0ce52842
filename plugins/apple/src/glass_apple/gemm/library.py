"""`apple.mlx`: MLX's own operations, called so that they keep the numerical contract."""

from collections.abc import Mapping
from dataclasses import dataclass

from glass_apple.architectures import METAL_DIALECT, chip
from glass_apple.gemm.library_config import Algorithm, DenseConfig, SparseConfig
from glass_apple.gemm.library_mx import FORMATS, mx_algorithm, needs_float32, require_mx_route
from glass_apple.sparse.library import sparse_algorithm
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.plugin import (
    GEMM_FEATURES,
    GENERIC,
    SPECIALISED,
    Device,
    Frame,
    GemmProblem,
    Launcher,
    Matrices,
    Recipe,
    ScalingProblem,
    SparseProblem,
    Target,
)

# MLX's kernels hold leading dimensions, and some offsets computed from them, in 32 bits.
_MAX_OFFSET = 2**31 - 1


@dataclass(frozen=True)
class MlxStep:
    """A recipe step that adds MLX's operations to the graph. Preparing it imports MLX."""

    config: DenseConfig | SparseConfig | ScalingProblem

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        from glass_apple.gemm import library_ops as dense
        from glass_apple.sparse import library_ops as sparse

        if isinstance(self.config, DenseConfig):
            return dense.launcher(self.config, frame)
        if isinstance(self.config, SparseConfig):
            return sparse.launcher(self.config, frame)
        return dense.dequantize_launcher(self.config, frame)


MlxProblem = GemmProblem | SparseProblem | ScalingProblem


class MlxMatmul(GemmCandidate[MlxProblem]):
    short_name = "mlx"
    ops = GemmCandidate.ops | {"masked_gemm", "gather_gemm", "grouped_gemm", "segmented_gemm"}
    ops |= {"quantize", "dequantize"}
    # MLX's order of accumulation depends on the sizes.
    features = GEMM_FEATURES - {"batch_invariant"} | {"mx", "quantized", "rceil", *FORMATS}

    def __init__(self) -> None:
        super().__init__(METAL_DIALECT)
        self.is_vendor_code = True

    def priority(self, problem: MlxProblem, target: Target) -> int | str:
        if isinstance(problem, ScalingProblem) or problem.features & {"mx", "quantized"}:
            return _mx_priority(problem, target)
        if isinstance(problem, GemmProblem):
            return GENERIC
        p = problem.product
        if max(p.m, p.n) * p.k > _MAX_OFFSET:
            return "MLX finds a matrix's elements by 32-bit offsets"
        config = _sparse_config(problem, target)
        # Our kernels are untimed, so they win only where MLX would copy the inputs, or would read
        # an expert's weights again for every row.
        is_wasteful = config.widens or config.algorithm == "gather_mm_by_rows"
        return GENERIC + 1 if is_wasteful else GENERIC - 1

    def recipe(self, problem: MlxProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        if isinstance(problem, ScalingProblem):
            details = {"algorithm": "dequantize"}
            notes = _mx_copies("elements, scales", "along the blocks")
            return Recipe(self.name, problem, (MlxStep(problem),), details=details, copies=notes)
        config: DenseConfig | SparseConfig
        if isinstance(problem, GemmProblem):
            p, config = problem, _dense_config(problem, target)
        else:
            p, config = problem.product, _sparse_config(problem, target)
        copies = [f"{name}: made contiguous" for name in config.made_contiguous]
        if config.widens:
            copies += [f"{name}: widened to float32" for name in ("a" if p.encoded else "ab")]
        if x := p.b_encoded:
            names = [y.name for y in (x.codes, x.scales, x.biases) if y]
            copies += _mx_copies(", ".join(names), "[N, K]")
            if x.biases and config.widens:
                copies.append("b_scales, b_biases: MLX widens any that is not float32")
        details = {
            "algorithm": config.algorithm,
            "epilogue": "separate" if _needs_accumulators(p) or p.activation else "none",
        }
        return Recipe(self.name, problem, (MlxStep(config),), details=details, copies=tuple(copies))


def _mx_priority(problem: MlxProblem, target: Target) -> int | str:
    require_mx_route(problem, chip(target.arch).has_nax)
    if isinstance(problem, ScalingProblem):
        return GENERIC - 1
    p = problem if isinstance(problem, GemmProblem) else problem.product
    if max(p.count * p.m * max(p.n, p.k), p.n * p.k) > _MAX_OFFSET:
        return "MLX finds a matrix's elements by 32-bit offsets"
    # It ranks above our kernels, because for those MLX would copy a lazy `w.T` in every call.
    return SPECIALISED - 1


def _mx_copies(names: str, order: str) -> tuple[str, ...]:
    """A lazy array's strides are not known, so this cannot be more definite."""
    return (f"{names}: MLX copies any that is not stored {order}, without gaps",)


def _dense_config(p: GemmProblem, target: Target) -> DenseConfig:
    if p.encoded:
        return DenseConfig(p, (), widens(p), mx_algorithm(p, chip(target.arch).has_nax))
    return DenseConfig(p, _unreadable(p.a, p.b), widens(p), _algorithm(p, target))


def _sparse_config(problem: SparseProblem, target: Target) -> SparseConfig:
    p, layouts = problem.product, problem.layouts
    if p.encoded:
        return SparseConfig(
            problem, (), widens(p), mx_algorithm(problem, chip(target.arch).has_nax)
        )
    # `p.a` and `p.b` describe one matrix each, and lack the batch strides that an index walks.
    a, b = (Matrices.of(name, layouts[name], len(layouts[name].shape) - 2) for name in "ab")
    algorithm = sparse_algorithm(problem, chip(target.arch).has_nax, _risks_tf32(p, target))
    return SparseConfig(problem, _unreadable(a, b), widens(p), algorithm)


def widens(p: GemmProblem) -> bool:
    """Whether float32 inputs are needed. MLX, `addmm` too, may round before the epilogue."""
    return p.dtype != "float32" and (_needs_accumulators(p) or needs_float32(p))


def _needs_accumulators(p: GemmProblem) -> bool:
    """Whether the epilogue needs unrounded input. ReLU does not, as it commutes with rounding."""
    adds = bool(p.c or p.bias) or p.alpha != "one"
    return adds or p.activation not in (None, "relu") or p.out.dtype != p.dtype


def _risks_tf32(p: GemmProblem, target: Target) -> bool:
    """Whether MLX's NAX kernels would use TF32 where that is not allowed.

    MLX reads MLX_ENABLE_TF32 once for the whole program, so we neither set it nor rely on it. We
    call operations that have no NAX kernel instead.
    """
    in_float32 = p.dtype == "float32" or widens(p)
    return chip(target.arch).has_nax and in_float32 and p.numerics.precision == "exact"


def _algorithm(p: GemmProblem, target: Target) -> Algorithm:
    if not _risks_tf32(p, target) or p.n == 1 or p.k == 0:
        return "matmul"
    # MLX would merge a batch of single rows into one matrix, and use NAX. `block_masked_mm` lacks
    # kernels for some narrow single rows, so those are transposed and go to MLX's GEMV.
    return "matmul_by_columns" if p.m == 1 else "block_masked_mm"


def _unreadable(*operands: Matrices) -> tuple[str, ...]:
    return tuple(x.name for x in operands if not _is_readable(x))


def _is_readable(x: Matrices) -> bool:
    in_range = x.length <= x.line_stride <= _MAX_OFFSET // max(x.lines, 1)
    has_valid_strides = x.is_dense or (x.has_dense_lines and in_range)
    return has_valid_strides and min(x.batch_strides, default=0) >= 0
