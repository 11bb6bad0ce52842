"""`apple.mlx`: MLX's own operations, arranged so that they keep the contract."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from glass_apple.architectures import METAL_DIALECT, chip
from glasshost.kit import KitCandidate
from glasshost.plugin import (
    GEMM_FEATURES,
    GENERIC,
    Device,
    Frame,
    GemmProblem,
    Launcher,
    Matrices,
    Recipe,
    Target,
)

# MLX's kernels keep a leading dimension, and some of its products, in 32 bits.
_MAX_REACH = 2**31 - 1

Algorithm = Literal["matmul", "matmul_by_columns", "block_masked_mm"]


@dataclass(frozen=True)
class Product:
    """The recipe's one step."""

    problem: GemmProblem
    # The inputs that are made contiguous first.
    compacted: tuple[str, ...]
    widens: bool
    algorithm: Algorithm

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        from glass_apple.library_ops import launcher

        return launcher(self, frame)


class MlxMatmul(KitCandidate[GemmProblem]):
    short_name = "mlx"
    # Its order of summing follows the sizes.
    features = GEMM_FEATURES - {"batch_invariant"}

    def __init__(self) -> None:
        super().__init__(METAL_DIALECT)

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        return GENERIC

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p = problem
        compacted = tuple(x.name for x in (p.a, p.b) if not _is_readable(x))
        step = Product(p, compacted, widens(p), _algorithm(p, target))
        copies = [f"{name}: made contiguous" for name in compacted]
        if step.widens:
            copies += [f"{name}: widened to float32" for name in ("a", "b")]
        details = {
            "algorithm": step.algorithm,
            "epilogue": "separate" if _needs_unrounded_sums(p) or p.activation else "none",
        }
        return Recipe(self.name, p, (step,), details=details, copies=tuple(copies))


def widens(p: GemmProblem) -> bool:
    """MLX rounds a 16-bit product at once, and its `addmm` may round before it adds."""
    return p.dtype != "float32" and _needs_unrounded_sums(p)


def _needs_unrounded_sums(p: GemmProblem) -> bool:
    """ReLU does not: it gives the same before rounding as after."""
    adds = bool(p.c or p.bias) or p.alpha != "one"
    return adds or p.activation not in (None, "relu") or p.out.dtype != p.dtype


def _algorithm(p: GemmProblem, target: Target) -> Algorithm:
    """NAX would take float32 as TF32. MLX reads MLX_ENABLE_TF32 once, for the whole program, so
    we neither set nor trust it, and keep to routes that have no NAX kernel.
    """
    in_float32 = p.dtype == "float32" or widens(p)
    is_at_risk = chip(target.arch).has_nax and in_float32 and p.numerics.precision == "exact"
    if not is_at_risk or p.n == 1 or p.k == 0:
        return "matmul"
    # MLX would fold single rows into a matrix; and its masked GEMV lacks some narrow shapes.
    return "matmul_by_columns" if p.m == 1 else "block_masked_mm"


def _is_readable(x: Matrices) -> bool:
    in_range = x.length <= x.line_stride <= _MAX_REACH // max(x.lines, 1)
    has_plain_lines = x.is_dense or (x.has_dense_lines and in_range)
    return has_plain_lines and min(x.batch_strides, default=0) >= 0
