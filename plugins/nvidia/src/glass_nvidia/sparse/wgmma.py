"""The masked, grouped and segmented GEMMs on wgmma_gemm_mainloop.h."""

from glass_nvidia.gemm.experts import Experts
from glass_nvidia.gemm.wgmma import BLOCK, NARROW, WIDE, WgmmaCandidate, Work
from glass_nvidia.hopper.tensor_maps import (
    ELEMENT_BYTES,
    Axis,
)
from glasshost.kit.sizes import ceil_div
from glasshost.ops.gemm.kernels.tiled import FEW_ROWS
from glasshost.ops.sparse.kernels.arguments import mask_arguments, segment_arguments
from glasshost.plugin import (
    GroupedProblem,
    MaskedProblem,
    SegmentedProblem,
    Target,
)


class WgmmaGrouped(WgmmaCandidate[GroupedProblem]):
    short_name, kernel = "grouped_wgmma", "wgmma_grouped"
    ops = frozenset({"grouped_gemm"})

    def own_refusal(self, problem: GroupedProblem) -> str | None:
        if problem.product.a.column_major:
            return "takes x by rows, since TMA cannot start a group inside a vector"
        return None

    def work(self, problem: GroupedProblem) -> Work:
        p, experts = problem.product, Experts.of(problem)
        return Work(
            p,
            p.m // BLOCK + min(experts.number, p.m),
            experts=Axis(experts.number, experts.stride("b") * ELEMENT_BYTES),
            arrays=experts.arrays,
            params=experts.params,
            # With few rows, reading the weights is all the work, and small work tiles share it out
            # best.
            tiles=(NARROW,) if p.m <= FEW_ROWS * experts.number else (WIDE, NARROW),
        )


class WgmmaMasked(WgmmaCandidate[MaskedProblem]):
    short_name, kernel = "masked_wgmma", "wgmma_masked"
    ops = frozenset({"masked_gemm"})

    def own_refusal(self, problem: MaskedProblem) -> str | None:
        if problem.block_size != BLOCK:
            return f"takes blocks of {BLOCK}, not {problem.block_size}"
        return None

    def pays(self, problem: MaskedProblem, work: Work, target: Target) -> bool:
        """Its gain over `nvidia.block_sparse` is in pairing the result's unmasked blocks."""
        has_pairs = problem.masks["mask_out"] and not problem.masks["mask_b"]
        return bool(has_pairs) and super().pays(problem, work, target)

    def work(self, problem: MaskedProblem) -> Work:
        p, given = problem.product, problem.layouts
        arrays, params = mask_arguments(problem.masks, len(p.batch))
        return Work(
            p,
            p.count * ceil_div(p.m, BLOCK),
            config={f"has_{name}": name in given for name in problem.masks},
            arrays=arrays,
            params=params,
            # Two blocks of columns would need different ranges of k.
            tiles=(NARROW,) if "mask_b" in given else (WIDE, NARROW),
            likely=0.5 if "mask_out" in given else 1.0,
        )


class WgmmaSegmented(WgmmaCandidate[SegmentedProblem]):
    short_name, kernel = "segmented_wgmma", "wgmma_segmented"
    ops = frozenset({"segmented_gemm"})

    def work(self, problem: SegmentedProblem) -> Work:
        p = problem.product
        arrays, params = segment_arguments(problem)
        return Work(p, p.count * ceil_div(p.m, BLOCK), arrays=arrays, params=params)
