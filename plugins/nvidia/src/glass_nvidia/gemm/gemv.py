"""Which GEMVs `nvidia.simt` leaves to cuBLASLt."""

from glass_nvidia.gemm.cublaslt import CublasLt
from glasshost.kit.sizes import has_vector_lines
from glasshost.plugin import GemmProblem, Target

# Fitted on an H200. With a smaller matrix our short launch outweighs the library's deeper pipeline.
_LARGE_BYTES = 16 << 20


def gemv_trails_cublaslt(gemv: GemmProblem, target: Target) -> bool:
    a = gemv.a
    is_large = a.rows * a.columns * a.itemsize >= _LARGE_BYTES
    # The library's fast 16-bit kernels need aligned lines.
    if gemv.batch or (a.itemsize == 2 and not has_vector_lines(a)):
        return False
    is_slow = (is_large or a.itemsize == 2) if a.column_major else is_large and gemv.m > gemv.k
    return is_slow and not CublasLt().recipe(gemv, target, {}).copies
