"""Products that read their weights once, where they lie, for `cpu.llvm`. It needs llvmlite."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from glasshost.cpu import loops
from glasshost.cpu.notation import Array as Matrix
from glasshost.cpu.notation import Number, Writer
from glasshost.ops.gemm.cpu_epilogue import Array, Epilogue

# So many rows of weights are read side by side, and share each load and store of a sum.
_STREAMS = 8
# A block's sums take so many bytes, and so stay in the first cache.
_BLOCK_BYTES = 16 << 10
# About 200 microseconds of traffic, which repays waking a thread.
_BYTES_FOR_A_THREAD = 1 << 22


def streamed(source_hash: str, a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
    """A few rows times weights that are dense along N, which BLAS would first pack."""
    sums: Array = np.zeros(out.shape, _sum_type(a))
    width = _BLOCK_BYTES // sums.itemsize >> (len(a) - 1).bit_length()
    _run(source_hash, _add_block, a, b, sums, width=width)
    epilogue.finish(sums, out)


def short_dots(source_hash: str, a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
    """One row times a few long ones, as in a `Gemv` of a tall matrix. K is compiled in."""
    sums = epilogue.sums_for(out, _sum_type(a))
    _run(source_hash, _dots, a, b, sums, width=_BLOCK_BYTES // sums.itemsize, depth=len(b))
    epilogue.finish(sums, out)


def _sum_type(x: Array) -> type:
    return np.float64 if x.itemsize == 8 else np.float32


def _run(
    source_hash: str, kernel: Callable[..., None], a: Array, b: Array, sums: Array, **sizes: int
) -> None:
    """An item is a block of `width` columns."""
    width, arrays = sizes["width"], [a.astype(sums.dtype), b, sums]
    fewest = _BYTES_FOR_A_THREAD // b[:, :width].nbytes + 1
    loops.run(source_hash, kernel, arrays, -(-b.shape[1] // width), fewest, **sizes)


def _dots(
    w: Writer, block: Number, a: Matrix, b: Matrix, sums: Matrix, *, width: int, depth: int
) -> None:
    left, factors = block * width, [a[0][k] for k in range(depth)]
    for j in w.span(left, (left + width).at_most(b.columns)):
        sums[0][j] = reduce(operator.add, (x * b[k][j] for k, x in enumerate(factors)))


def _add_block(w: Writer, block: Number, a: Matrix, b: Matrix, sums: Matrix, *, width: int) -> None:
    left, whole = block * width, b.rows & -_STREAMS
    right = (left + width).at_most(b.columns)
    for count, (first, end) in (_STREAMS, (0, whole)), (1, (whole, b.rows)):
        for k in w.span(first, end, count):
            for i in w.span(0, a.rows):
                factors = [a[i][k + stream] for stream in range(count)]
                for j in w.exactly(left, right):
                    total = sums[i][j]
                    for stream, factor in enumerate(factors):
                        total += factor * b[k + stream][j]
                    sums[i][j] = total
