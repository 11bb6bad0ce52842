"""Which GEMVs `nvidia.simt` leaves to cuBLASLt."""

from glass_nvidia.gemm.cublaslt import cublaslt_copies
from glasshost.kit.sizes import has_vector_lines
from glasshost.plugin import GemmProblem, Target

# Fitted on an H200. With a smaller matrix our short launch outweighs the library's deeper pipeline.
_LARGE_BYTES = 16 << 20
# More rows than this need a second wave of our blocks; if they are long, twice as many do.
_ONE_WAVE_ROWS = 2048
# Up to this length, a float32 row is too little work for a warp.
_SHORT_ROW = 1024


def gemv_trails_cublaslt(gemv: GemmProblem, target: Target) -> bool:
    a = gemv.a
    is_large = a.rows * a.columns * a.itemsize >= _LARGE_BYTES
    # The library's fast 16-bit kernels need aligned lines.
    if gemv.batch or (a.itemsize == 2 and not has_vector_lines(a)):
        return False
    if a.column_major:
        is_slow = is_large or a.itemsize == 2
    elif a.itemsize == 2:
        is_slow = gemv.m > min(gemv.k, 2 * _ONE_WAVE_ROWS) and (is_large or gemv.m > _ONE_WAVE_ROWS)
    else:
        is_slow = gemv.m > gemv.k and is_large and (a.itemsize == 8 or gemv.k <= _SHORT_ROW)
    return is_slow and not cublaslt_copies(gemv, target)
