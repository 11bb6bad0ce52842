"""One masked product, as dense products of the blocks that count."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from glasshost.ops.gemm.cpu import Product
from glasshost.ops.gemm.cpu_epilogue import Array, Epilogue

# Of `out`, `a` and `b`.
Masks = tuple[Array, Array, Array]

# Gathering blocks makes a term about so many times as dear as it is in one large product, for the
# smallest blocks. Larger ones are gathered less often.
_GATHER_COST, _SMALLEST_BLOCK = 3, 32


def masked_product(
    a: Array, b: Array, out: Array, masks: Masks, size: int, product: Product
) -> None:
    mask_out, mask_a, mask_b = masks
    counts = mask_a.astype(np.float32) @ mask_b.astype(np.float32)
    cost = (1 + _GATHER_COST * _SMALLEST_BLOCK / size) * (2 if a.itemsize == 2 else 1)
    is_dense = cost * (counts * mask_out).sum() > mask_out.size * len(mask_b)
    if is_dense and _multiplied_whole(a, b, out, masks, size, product):
        return
    out[...] = 0
    # A row of blocks of `a` takes one product only if all the columns want the same blocks of `b`.
    if mask_a.all() and not mask_b.all():
        _by_block_rows(b.T, a.T, out.T, (mask_out.T, mask_b.T, mask_a.T), size, product)
    else:
        _by_block_rows(a, b, out, masks, size, product)


def _multiplied_whole(
    a: Array, b: Array, out: Array, masks: Masks, size: int, product: Product
) -> bool:
    """With zeros for the masked blocks. That fails if they would meet Inf or NaN."""
    mask_out, mask_a, mask_b = masks
    a, b = (x if mask.all() else _masked(x, mask, size) for x, mask in ((a, mask_a), (b, mask_b)))
    if not ((mask_a.all() or _is_finite(b)) and (mask_b.all() or _is_finite(a))):
        return False
    product(a, b, out, Epilogue())
    if not mask_out.all():
        _masked(out, mask_out, size, out)
    return True


def _masked(x: Array, mask: Array, size: int, out: Array | None = None) -> Array:
    """It works on the bits, since zero times NaN is NaN."""
    out = np.empty_like(x) if out is None else out
    bits, target = (y.view(f"i{x.itemsize}") for y in (x, out))
    if abs(x.strides[0]) < abs(x.strides[1]):
        bits, target, mask = bits.T, target.T, mask.T
    kept = -mask.astype(bits.dtype).repeat(size, 1)[:, : bits.shape[1]]
    for i, row in enumerate(kept):
        rows = slice(i * size, (i + 1) * size)
        np.bitwise_and(bits[rows], row, out=target[rows])
    return out


def _is_finite(x: Array) -> bool:
    if x.itemsize > 2:
        return bool(np.isfinite(x).all())
    # NumPy would convert each element. Inf and NaN have the greatest bits of either sign.
    infinity = int(np.array(np.inf, x.dtype).view(np.int16))
    return bool(x.view(np.int16).max() < infinity and x.view(np.uint16).max() < infinity + 2**15)


def _by_block_rows(
    a: Array, b: Array, out: Array, masks: Masks, size: int, product: Product
) -> None:
    mask_out, mask_a, mask_b = masks
    for i in range(len(mask_out)):
        rows = slice(i * size, (i + 1) * size)
        for along_k, along_n in _equal_rows(mask_out[i, :, None] & mask_a[i] & mask_b.T):
            depth, columns = _elements(along_k, size, len(b)), _elements(along_n, size, b.shape[1])
            right = b[depth][:, columns] if isinstance(depth, slice) else b[:, columns][depth]
            if isinstance(columns, slice):
                product(a[rows, depth], right, out[rows, columns], Epilogue())
            else:
                values = np.empty((len(out[rows]), len(columns)), out.dtype)
                product(a[rows, depth], right, values, Epilogue())
                out[rows, columns] = values


def _elements(blocks: Array, size: int, length: int) -> Any:
    """The index of those blocks' elements: a slice, which copies nothing, if they are adjacent."""
    numbers = np.flatnonzero(blocks)
    if numbers[-1] - numbers[0] < len(numbers):
        return slice(numbers[0] * size, (numbers[-1] + 1) * size)
    return np.flatnonzero(blocks.repeat(size)[:length])


def _equal_rows(flags: Array) -> Iterator[tuple[Array, Array]]:
    """Each distinct row that has a flag set, with a mask of the rows that equal it."""
    for row in {row.tobytes(): row for row in flags[flags.any(axis=1)]}.values():
        yield row, (flags == row).all(axis=1)
