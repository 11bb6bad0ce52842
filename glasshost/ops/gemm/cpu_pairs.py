"""bfloat16 rows times weights, on AVX-512's products of pairs. It needs llvmlite.

A library first rearranges the weights, which for a few dozen rows takes as long as the product.
This reads them where they lie, and transposes the rows instead, so that each has a lane.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from glasshost.cpu import loops
from glasshost.cpu.notation import Array, Chunk, Number, Variable, Writer
from glasshost.cpu.vectors import WORD
from glasshost.ops.gemm.cpu import numpy_product
from glasshost.ops.gemm.cpu_epilogue import Epilogue
from glasshost.ops.gemm.cpu_flushing import LEAST_NORMAL, LEAST_TERM

# An item has so many vectors of rows, and enough columns to repay transposing those.
_LANES, _VECTORS, _COLUMNS = 16, 4, 512
# About 200 microseconds of multiply-adds, which repays waking a thread.
_WORK_FOR_A_THREAD = 1 << 25


def product(source_hash: str, depth: int, a: Any, b: Any, out: Any, epilogue: Epilogue) -> None:
    """`b` is dense along K, which is a multiple of 32 up to `depth`, and has 16 columns or more."""
    is_plain = out.itemsize < 8 and out.strides[1] == out.itemsize and epilogue.is_empty
    sums, doubt = out if is_plain else np.empty(out.shape, np.float32), np.zeros(1, np.float32)
    # A pair is moved as one float32.
    arrays = [np.ascontiguousarray(a).view(np.float32), b.T.view(np.float32), sums, doubt]
    (m, n), rows = out.shape, _LANES * _VECTORS
    items = -(-m // rows) * -(-n // _COLUMNS)
    fewest = _WORK_FOR_A_THREAD // (rows * min(n, _COLUMNS) * len(b)) + 1
    loops.run(source_hash, _multiply, arrays, items, fewest, pairs=depth // 2)
    if doubt[0]:
        numpy_product(a, b, out, epilogue)
    elif not is_plain:
        epilogue.finish(sums, out)


def _multiply(
    w: Writer, item: Number, a: Array, weights: Array, out: Array, doubt: Array, *, pairs: int
) -> None:
    """`doubt` gets a NaN if the instruction may have taken a subnormal for zero."""
    across = (weights.rows + (_COLUMNS - 1)) // _COLUMNS
    top, first = item // across * (_LANES * _VECTORS), item % across * _COLUMNS
    count = ((a.rows - top + (_LANES - 1)) // _LANES).at_most(_VECTORS)
    packed, sums = w.scratch(_VECTORS, pairs, _LANES), w.scratch(_VECTORS, _LANES, _LANES)
    least_a, least_weight, lanes = _Least(w), _Least(w), w.chunk_with(w.constant(0))

    def rows_of(x: Array, vector: Number) -> list[Array]:
        """A row past the end repeats the last."""
        return [x[(top + vector * _LANES + i).at_most(x.rows - 1)] for i in range(_LANES)]

    for vector in w.span(0, count):
        for j in w.chunks(0, a.columns):
            for i, column in enumerate(w.transposed([x[j] for x in rows_of(a, vector)])):
                packed[vector][j + i][lanes] = column
                least_a.add(column)
    for wanted in w.span(first, (first + _COLUMNS).at_most(weights.rows), _LANES):
        left = wanted.at_most(weights.rows - _LANES)
        for vectors in range(1, _VECTORS + 1):
            with w.when((count <= vectors) & (count > vectors - 1)):
                _sum_columns(w, packed, weights.from_row(left), sums, vectors)
        for column in w.span(left, left + _LANES):
            for j in w.chunks(0, weights.columns):
                least_weight.add(weights[column][j])
        for vector in w.span(0, count):
            results = w.transposed([sums[vector][i][lanes] for i in range(_LANES)])
            for row, x in zip(rows_of(out, vector), results, strict=True):
                row[Chunk(w, left.value)] = x
    x, y = least_a.magnitude(), least_weight.magnitude()
    with w.when(~(~(x.at_most(y) < LEAST_NORMAL) & (x * y > LEAST_TERM))):
        doubt[0] = w.constant(math.nan)


def _sum_columns(w: Writer, packed: Array, weights: Array, sums: Array, vectors: int) -> None:
    """Sixteen of them, as many at a time as have their sums in half of the registers."""
    together, lanes = 8 if vectors <= 2 else 4, w.chunk_with(w.constant(0))
    for first in w.span(0, _LANES, together):
        own = [(first + i, vector, w.zeros()) for i in range(together) for vector in range(vectors)]
        for k in w.span(0, weights.columns):
            for column, vector, x in own:
                factors = packed[vector][k][lanes].value, w.splat(weights[column][k].value)
                operands = [x.value, *(w.bitcast(y, _PAIRS) for y in factors)]
                function = w.declared("x86.avx512bf16.dpbf16ps.512", w.reals, operands)
                x.set(Number(w, w.call(function, operands)))
        for column, vector, x in own:
            sums[vector][column][lanes] = x


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks it."""

    def __str__(self) -> str:
        return "bfloat"


_PAIRS, _BITS = ir.VectorType(_Bfloat(), 2 * _LANES), ir.VectorType(ir.IntType(16), 2 * _LANES)


class _Least:
    """The least magnitude but zero. Doubling drops the sign, and subtracting wraps zero round."""

    def __init__(self, w: Writer) -> None:
        self._w, self._bits = w, Variable(Number(w, _BITS(0xFEFF)))

    def add(self, pairs: Number) -> None:
        w, least = self._w, self._bits.value
        x = w.sub(w.shl(w.bitcast(pairs.value, _BITS), _BITS(1)), _BITS(1))
        self._bits.set(Number(w, w.select(w.icmp_unsigned("<", x, least), x, least)))

    def magnitude(self) -> Number:
        w, operands = self._w, [self._bits.value]
        least = w.call(w.declared("vector.reduce.umin.v32i16", _BITS.element, operands), operands)
        bits = w.shl(w.add(w.zext(least, WORD), WORD(1)), WORD(15))
        return Number(w, w.bitcast(bits, w.real))
