"""Samples of large conversions: some whole blocks, or some values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from glasshost.ops.quantize.formats import BLOCK
from glasshost.ops.quantize.reference import decoded, decoding_reference, exactly, quantized
from glasshost.verify.oracle import Values
from glasshost.verify.sampled import MOST_LINES, Sample, spread

# Along an axis, fewer blocks are taken if they would have more values than this.
_MOST_VALUES = 2048


def quantize_samples(op: Any) -> Iterator[Sample]:
    (elements, scales), rank = op.out, len(op.x.shape)
    sides = [BLOCK if i == op.axis % rank else 1 for i in range(rank)]
    if op.block is not None:
        sides = [*[1] * (rank - 2), *op.block]
    blocks = [
        spread(n, max(min(_most_lines(rank), _MOST_VALUES // side), 3))
        for n, side in zip(scales.shape, sides, strict=True)
    ]

    def items(shape: tuple[int, ...]) -> tuple[Values, ...]:
        """Those blocks of an array, whose items may hold several codes."""
        sizes = zip(blocks, sides, shape, op.x.shape, strict=True)
        return tuple(_lines(at, min(side, whole) * n // whole, n) for at, side, n, whole in sizes)

    part = op.replacing({"x": op.x.take(*items(op.x.shape)), "elements": None, "scales": None})
    codes, expected = quantized(part)
    yield Sample("elements", items(elements.shape), codes)
    yield Sample("scales", tuple(blocks), exactly(expected))


def dequantize_samples(op: Any, name: str = "out") -> Iterator[Sample]:
    picks = tuple(spread(n, _most_lines(len(op.out.shape), 1 << 17)) for n in op.out.shape)
    expected = decoding_reference(op, decoded(op, *picks), str(op.out.dtype))
    yield Sample(name, picks, expected._replace(has_signed_zeros=False))


def _most_lines(rank: int, total: int = MOST_LINES**2) -> int:
    return max(int(total ** (1 / rank)), 3)


def _lines(blocks: Values, side: int, length: int) -> Values:
    lines = np.add.outer(blocks * side, np.arange(side)).ravel()
    return np.asarray(lines[lines < length])
