"""The fake cuBLASLt's FP8 products with a scale for each 128 of k, from NVIDIA's manual."""

from collections.abc import Callable

import numpy as np

from glasshost.testing.fake_blas import Matrix, Record

VECTORS, SQUARES = 4, 5
# The pairs of modes that A and B may have.
MODES = {(VECTORS, VECTORS), (VECTORS, SQUARES), (SQUARES, VECTORS)}
SIDE = 128


def scales(view: Callable[[int, Record], Matrix], address: int, mode: int, x: Matrix) -> Matrix:
    """`[1, lines, blocks]`, for an operand `[1, lines, k]`."""
    lines, blocks = x.shape[1], -(-x.shape[2] // SIDE)

    def packed(rows: int, columns: int) -> Matrix:
        shape = {"rows": rows, "columns": columns, "ld": rows}
        return view(address, {"kind": 0, "count": 1, "stride": 0, **shape})

    if mode == VECTORS:
        return packed(lines, blocks)
    squares = packed(-(-blocks // 4) * 4, -(-lines // SIDE)).swapaxes(1, 2)
    return np.repeat(squares, SIDE, axis=1)[:, :lines, :blocks]
