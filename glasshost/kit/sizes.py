"""The arithmetic of sizes, and of the vectors in which kernels move data."""

from glasshost.arrays.layout import common_power_of_two
from glasshost.core.matrices import Matrices

VECTOR_BYTES = 16
# The shared memory that a driver may take for each block.
RESERVED_BYTES = 1024


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def next_power_of_two(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def run_of(x: Matrices) -> int:
    """The elements in the widest aligned copy that never leaves a line."""
    if x.element_stride != 1:
        return 1
    return common_power_of_two(x.line_alignment // x.itemsize, x.length)


def has_vector_lines(x: Matrices) -> bool:
    return run_of(x) * x.itemsize == VECTOR_BYTES
