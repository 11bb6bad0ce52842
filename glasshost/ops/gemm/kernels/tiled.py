"""`<plugin>.tiled`: launches of fused_gemm.h, for any `Gemm` at any strides, with no copy."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from glasshost.core.candidate import GENERIC, SPECIALISED
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.ops.gemm.kernels.encoded import with_expansions
from glasshost.ops.gemm.kernels.library_mx import Prepared, expanded
from glasshost.ops.gemm.kernels.small_gemm import MAX_SIDE
from glasshost.ops.gemm.kernels.tiling import Tiling, depth_refusal
from glasshost.ops.gemm.problem import GEMM_FEATURES, GemmProblem
from glasshost.ops.quantize.formats import MX_FEATURES, QUANTIZED_FEATURES

FEW_ROWS = 64


def has_few_rows(p: GemmProblem) -> bool:
    """Whether each matrix of weights meets so few rows that reading it is most of the work."""
    return p.m * (p.count if p.b.is_shared else 1) <= FEW_ROWS


def _with_weights_as_b(p: GemmProblem) -> GemmProblem:
    """The narrow tiles have few rows, so a quantised matrix times a vector is transposed."""
    return p.transposed() if p.a_encoded and not p.b_encoded and p.n == 1 else p


class Tiled(GemmCandidate[GemmProblem]):
    """It ranks just behind the vendor's library, or just ahead where `beats_library` says so."""

    short_name = "tiled"
    ops = frozenset({"gemm", "gemv"})
    features = GEMM_FEATURES | MX_FEATURES | QUANTIZED_FEATURES | {"materialised"}
    variants: tuple[str, ...] = ("units=plain",)

    def __init__(
        self, dialect: Dialect, beats_library: Callable[[GemmProblem, Target], bool] | None = None
    ) -> None:
        super().__init__(dialect)
        self._beats_library = beats_library

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if problem.op == "gemv" and not problem.encoded:
            return "takes a Gemv only if its matrix is quantised"
        if problem.has_no_products and not problem.encoded:
            return "there is nothing to multiply"
        if refusal := depth_refusal(problem):
            return refusal
        if problem.encoded:  # With few rows, nothing else reads the weights only once.
            return SPECIALISED if has_few_rows(_with_weights_as_b(problem)) else GENERIC + 1
        ahead = self._beats_library and self._beats_library(problem, target)
        return GENERIC - 1 if ahead else GENERIC + 1

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p = _with_weights_as_b(problem)
        p = (p.stacked() if p.encoded else p).with_row_major_out()
        # With fewer rows the small kernel would run, and only the SIMT path gives the same bits.
        is_small = max(problem.n, problem.k) <= MAX_SIDE and not problem.encoded
        like_small = p.numerics.batch_invariant and is_small
        units = {"units": "plain"} if like_small else {}
        tiling = Tiling.choose(self.dialect, p, target, {**settings, **units})
        first = Prepared("fused", p, (), {}, ())
        if p.a_encoded and tiling.tile.raw == "b" and p.m <= FEW_ROWS < p.n and p.k:
            # Decode a once beforehand, or every block would decode it again.
            first = expanded(self.dialect, p, target, "a", is_awaited=True)
            tiling = Tiling.choose(self.dialect, first.plain, target, settings)
        waits = bool(first.steps)
        # Two such blocks fit on an SM anyway. Unless it is told so, NVRTC spills as it adds c.
        crowded = {"kResident": 2} if p.c and tiling.tile.is_crowded else {}
        step = tiling.launch(f"{__package__}:fused_gemm", {"waits_for_a": waits, **crowded})
        step = replace(step, starts_early=waits)
        steps = with_expansions(self.dialect, problem, target, *first.steps, step)
        details = tiling.details("fused")
        return Recipe(
            self.name,
            problem,
            steps,
            first.scratch,
            details,
            tiling.knobs,
            first.copies,
            alternatives=tiling.alternatives,
        )
