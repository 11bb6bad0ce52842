"""Estimates, in microseconds, for products of FP8 by FP8. They were fitted on one Hopper card."""

from glass_nvidia.gemm.block_scales import SIDE
from glasshost.kit.sizes import ceil_div
from glasshost.plugin import GemmProblem, Target

# A launch, and the library's sum of a split k.
_LAUNCH, _SUM_OF_PARTS = 2.2, 10


def call_time(p: GemmProblem, rows: int, target: Target) -> float:
    """Of one call of cuBLASLt on that many rows. With block scales, its only tile is 128 x 128."""
    tiles = ceil_div(rows, SIDE) * ceil_div(p.n, SIDE)
    arithmetic = min(
        3.5e-3 * p.k / parts * ceil_div(tiles * parts, target.cores) + _SUM_OF_PARTS * (parts > 1)
        for parts in (1, 2, 4)
    )
    return _LAUNCH + max(arithmetic, 2.9e-7 * p.n * p.k)


def padding_time(p: GemmProblem) -> float:
    """Of copying a's codes to scratch, and the result back."""
    return _LAUNCH + p.m * (1.1e-6 * p.n + 0.6e-6 * p.k)


def beats_streaming(p: GemmProblem, time: float) -> bool:
    """Whether calls that take so long, after the launch for the scales, beat `nvidia.mx_stream`."""
    return _LAUNCH + time < 6 + 2.4e-9 * p.m * p.n * p.k
