"""Which GEMVs `nvidia.simt` leaves to cuBLASLt."""

from glass_nvidia.gemm.cublaslt import cublaslt_copies
from glasshost.kit.sizes import has_vector_lines
from glasshost.plugin import GemmProblem, Target

# Fitted on an H200. With a smaller matrix our short launch outweighs the library's deeper pipeline.
_LARGE_BYTES = 16 << 20
# More rows than this need a second wave of our blocks.
_ONE_WAVE_ROWS = 2048


def gemv_trails_cublaslt(gemv: GemmProblem, target: Target) -> bool:
    a = gemv.a
    is_large = a.rows * a.columns * a.itemsize >= _LARGE_BYTES
    # The library's fast 16-bit kernels need aligned lines.
    if gemv.batch or (a.itemsize == 2 and not has_vector_lines(a)):
        return False
    if a.column_major:
        is_slow = is_large or a.itemsize == 2
    else:
        is_slow = gemv.m > gemv.k and (is_large or (a.itemsize == 2 and gemv.m > _ONE_WAVE_ROWS))
    return is_slow and not cublaslt_copies(gemv, target)
