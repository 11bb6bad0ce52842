"""The products that `cpu.llvm` computes with vectors along a row. It needs llvmlite."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.cpu import llvm
from glasshost.cpu.threads import share
from glasshost.cpu.vectors import INDEX, Vectors
from glasshost.ops.gemm.cpu import Product
from glasshost.ops.gemm.cpu_epilogue import Array, Epilogue

# Given `a`, `b`, dense `sums`, and for each product its places in `a` and in `b`, and its K.
IndexedProduct = Callable[[Array, Array, Array, Array, Array, Array], None]

# The kernel's int64 tables, which have an entry for each product.
_TABLES = "a_places", "b_places", "depths"
# Strides count bytes. Each kernel takes a range of its outer loop, so that threads can share it.
_PARAMETERS = {
    "_dots": ("first", "last", "w", "w_row", "x", "x_row", "sums", "sums_row", "k"),
    "_small": (
        *("first", "last", "rows", "a", "a_batch", "a_row", "a_column"),
        *("b", "b_batch", "b_row", "sums", "sums_batch", "sums_row"),
    ),
}
_PARAMETERS["_indexed"] = (*_PARAMETERS["_small"], *(y for x in _TABLES for y in (x, f"{x}_batch")))
# Rows of weights are read side by side, as far as their sums fit in half of the registers.
_MOST_STREAMS = 4
# So many rows of a small product share each load from `b`, and hide the latency of their sums.
_ROWS_TOGETHER = 4
# About 200 microseconds of traffic, which repays waking a thread.
_BYTES_FOR_A_THREAD = 1 << 22
# The K of each part of a deep product.
_SPLIT = 256


class _Kernel:
    """It owns the machine code that `call` runs."""

    def __init__(self, write: Callable[..., Vectors], source_hash: str, *settings: Any) -> None:
        name, key = write.__name__, (source_hash, *map(str, settings))
        self._code = llvm.Function(name, key, lambda: write(*settings).module)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(_PARAMETERS[name]))
        self.call = signature(self._code.address)


_kernel = lru_cache(maxsize=256)(_Kernel)


def few_rows(dtype: str, counts: range, source_hash: str) -> Product:
    """Rows times weights that are dense along k, which is a multiple of 16.

    It compiles a kernel for each of those counts of rows, and takes the rows that many at a time.
    """
    lanes, step = llvm.vector_bytes() // np.dtype(_sum_type(dtype)).itemsize, counts[-1]
    kernels = {rows: _kernel(_dots, source_hash, dtype, rows, lanes) for rows in counts}

    def multiply(a: Array, b: Array, sums: Array) -> None:
        call, k = kernels[len(a)].call, len(b)
        rest = _address(b), b.strides[1], _address(a), a.strides[0], _address(sums), sums.strides[0]
        fewest = _BYTES_FOR_A_THREAD // (a.itemsize * k) + 1
        share(lambda first, last: call(first, last, *rest, k), b.shape[1], fewest)

    def product(a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
        a, sums = np.ascontiguousarray(a), np.empty(out.shape, _sum_type(dtype))
        for first in range(0, len(a), step):
            multiply(a[first : first + step], b, sums[first : first + step])
        epilogue.finish(sums, out)

    return product


def small_matrices(dtype: str, stored: str, m: int, k: int, n: int, source_hash: str) -> Product:
    """A batch with one axis. The rows of `out` are dense. Sums are rounded to `stored`."""
    kernel = _kernel(_small, source_hash, dtype, stored, min(m, _ROWS_TOGETHER), k, n)

    def product(a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
        b = _with_dense_rows(b)
        sums, (count, rows, _) = epilogue.sums_for(out, numpy_dtype(stored)), out.shape
        rest = rows, *_walk(a), *_walk(b)[:3], *_walk(sums)[:3]
        fewest = _BYTES_FOR_A_THREAD // (a.itemsize * (rows * (k + n) + k * n)) + 1
        share(lambda first, last: kernel.call(first, last, *rest), count, fewest)
        epilogue.finish(sums, out)

    return product


def indexed(dtype: str, stored: str, m: int, n: int, source_hash: str) -> IndexedProduct:
    """A place counts an operand's matrices or, if it has no batch axis, steps along K.

    A product whose K is 0 or less reads nothing, and gives zeros.
    """
    kernel = _kernel(_indexed, source_hash, dtype, stored, min(m, _ROWS_TOGETHER), n)

    def multiply(a: Array, b: Array, sums: Array, *given: Array) -> None:
        b = _with_dense_rows(b)
        tables = [x.astype(np.int64, copy=False) for x in given]
        a_step = a.strides[0 if a.ndim > 2 else 1]
        rest = [sums.shape[1], _address(a), a_step, *a.strides[-2:]]
        rest += _address(b), b.strides[0], b.strides[-2], *_walk(sums)[:3]
        rest += (y for x in tables for y in _walk(x))
        depth = len(b) // len(sums) + 1 if b.ndim == 2 else b.shape[1]
        fewest = _BYTES_FOR_A_THREAD // (a.itemsize * (depth * (m + n) + m * n)) + 1
        share(lambda first, last: kernel.call(first, last, *rest), len(sums), fewest)

    return multiply


def split_k(multiply: IndexedProduct) -> Product:
    """One deep product, as a sum of short ones."""

    def product(a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
        firsts = np.arange(0, len(b), _SPLIT)
        parts = np.empty((len(firsts), *out.shape), _sum_type(a.dtype))
        multiply(a, b, parts, firsts, firsts, np.minimum(len(b) - firsts, _SPLIT))
        epilogue.finish(parts.sum(axis=0), out)

    return product


def _sum_type(dtype: Any) -> str:
    return "float64" if dtype == "float64" else "float32"


def _with_dense_rows(x: Array) -> Array:
    return x if x.shape[-1] == 1 or x.strides[-1] == x.itemsize else np.ascontiguousarray(x)


def _address(x: Array) -> int:
    return int(x.ctypes.data)


def _walk(x: Array) -> tuple[int, ...]:
    return _address(x), x.strides[0] * (len(x) > 1), *x.strides[1:]


def _dots(dtype: str, rows: int, lanes: int) -> Vectors:
    """Each element is widened as it is loaded, so subnormals count."""
    v = Vectors(ir.Module(), "_dots", _PARAMETERS["_dots"], _sum_type(dtype), lanes)
    given, size = v.given, numpy_dtype(dtype).itemsize

    # Each stream has its own stretch of the weights, which the prefetcher can then follow.
    streams = min(_MOST_STREAMS, lanes * v.itemsize // 4 // rows)
    count, most = v.sub(given["last"], given["first"]), v.sub(given["last"], INDEX(1))
    stretch = v.udiv(v.add(count, INDEX(streams - 1)), INDEX(streams))
    with v.counting(given["first"], v.add(given["first"], stretch)) as first:
        wanted = (v.add(first, v.mul(stretch, INDEX(i))) for i in range(streams))
        # A column past the end repeats the last, whose sums are then stored again.
        columns = [v.smaller(x, most) for x in wanted]
        weights = [_step(v, "w", row=x) for x in columns]
        inputs = [_step(v, "x", row=INDEX(i)) for i in range(rows)]
        end, before = v.mul(given["k"], INDEX(size)), v.block
        with v.counting(0, end, size * lanes) as offset:
            with v.goto_block(offset.parent):
                v.position_after(offset)
                sums = {x: v.phi(v.reals) for x in np.ndindex(rows, streams)}
            x, w = (
                [v.load_widened(v.add(y, offset), dtype, is_vector=True) for y in own]
                for own in (inputs, weights)
            )
            for (row, stream), own in sums.items():
                own.add_incoming(v.reals(0.0), before)
                own.add_incoming(v.intrinsic("fma", x[row], w[stream], own), v.block)
        for (row, stream), own in sums.items():
            v.store(v.total(own), v.at(_step(v, "sums", row=INDEX(row)), v.real, columns[stream]))
    v.ret_void()
    return v


def _small(dtype: str, stored: str, together: int, k: int, n: int) -> Vectors:
    """A row of `b` is one vector, and each row of the result is a sum of multiples of those."""
    v = Vectors(ir.Module(), "_small", _PARAMETERS["_small"], _sum_type(dtype), n)
    with _some_rows(v, together) as (batch, rows):
        sums = [v.reals(0.0)] * together
        a, b = [_step(v, "a", batch=batch, row=x) for x in rows], _step(v, "b", batch=batch)
        for _ in range(k):
            sums = _add_outer_product(v, dtype, a, b, sums)
            a, b = [v.add(x, v.given["a_column"]) for x in a], v.add(b, v.given["b_row"])
        _store_rows(v, stored, batch, rows, sums)
    v.ret_void()
    return v


def _indexed(dtype: str, stored: str, together: int, n: int) -> Vectors:
    """As `_small`, with each product's operands and K from the tables."""
    v = Vectors(ir.Module(), "_indexed", _PARAMETERS["_indexed"], _sum_type(dtype), n)
    with _some_rows(v, together) as (batch, rows):
        a_place, b_place, depth = (v.load(v.at(_step(v, x, batch=batch), INDEX)) for x in _TABLES)
        a, b = [_step(v, "a", batch=a_place, row=x) for x in rows], _step(v, "b", batch=b_place)
        # LLVM would carry a vector of another length round the loop an element at a time.
        before, whole = v.block, ir.VectorType(v.real, 1 << (n - 1).bit_length())
        with v.counting(0, depth) as k:
            with v.goto_block(k.parent):
                v.position_after(k)
                carried = [v.phi(whole) for _ in rows]
            sums = [v.shuffled(x, x, range(n)) for x in carried]
            a_offset, b_offset = (v.mul(k, v.given[x]) for x in ("a_column", "b_row"))
            added = _add_outer_product(
                v, dtype, [v.add(x, a_offset) for x in a], v.add(b, b_offset), sums
            )
            for own, x in zip(carried, added, strict=True):
                own.add_incoming(whole(0.0), before)
                own.add_incoming(v.shuffled(x, x, range(whole.count)), v.block)
        _store_rows(v, stored, batch, rows, [v.shuffled(x, x, range(n)) for x in carried])
    v.ret_void()
    return v


@contextmanager
def _some_rows(v: Vectors, together: int) -> Iterator[tuple[Any, list[Any]]]:
    """Loops over the products, and over their rows so many at a time. The last may repeat."""
    most = v.sub(v.given["rows"], INDEX(1))
    with (
        v.counting(v.given["first"], v.given["last"]) as batch,
        v.counting(0, v.given["rows"], together) as first,
    ):
        yield batch, [v.smaller(v.add(first, INDEX(i)), most) for i in range(together)]


def _add_outer_product(v: Vectors, dtype: str, a: list[Any], b: Any, sums: list[Any]) -> list[Any]:
    """Of the elements at the addresses `a`, and the row at `b`."""
    b_row = v.load_widened(b, dtype, is_vector=True)
    factors = (v.splat(v.load_widened(x, dtype)) for x in a)
    return [v.intrinsic("fma", x, b_row, y) for x, y in zip(factors, sums, strict=True)]


def _store_rows(v: Vectors, dtype: str, batch: Any, rows: list[Any], sums: list[Any]) -> None:
    for row, x in zip(rows, sums, strict=True):
        v.store_rounded(_step(v, "sums", batch=batch, row=row), dtype, x)


def _step(v: Vectors, name: str, **indices: Any) -> Any:
    """The address in that operand at those indices."""
    address = v.given[name]
    for axis, index in indices.items():
        address = v.add(address, v.mul(index, v.given[f"{name}_{axis}"]))
    return address
