"""Builds MX tensors, and values to quantise, for cases and self-tests."""

from typing import NamedTuple

import numpy as np

from glasshost.arrays.dtypes import E8M0, numpy_dtype
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.formats import BLOCK, FORMATS
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.quantize.reference import code_values, packed
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Trial

ONE = 127  # As a scale.
NAN = 255


class Storage(NamedTuple):
    """How an MX tensor is kept."""

    # As `code_values` takes it.
    format: str
    # "uint8", "uint32", or "typed" for FP8's and E8M0's own types, which FNUZ always has.
    items: str = "uint8"
    # Whether each block is contiguous. If not, the other axis of the last two is.
    along_blocks: bool = True

    @classmethod
    def of(cls, encoded: Encoded) -> "Storage":
        return cls(encoded.format.rpartition("_")[2].removesuffix("fn"), encoded.codes.dtype)

    def __str__(self) -> str:
        items = {"uint8": "", "uint32": " words", "typed": " typed"}[self.items]
        return f"{self.format}{items}{'' if self.along_blocks else ' across'}"

    def holding(self, codes: Values, scales: Values, axis: int = -1) -> Dequantize:
        """Given unpacked codes and scale bytes whose blocks run along the last axis."""
        items, scales = np.ascontiguousarray(packed(codes, self.format)), scales.astype(np.uint8)
        parts = [items.view(np.uint32) if self.items == "uint32" else items, scales]
        if not self.along_blocks:
            parts = [x.swapaxes(-1, -2).copy().swapaxes(-1, -2) for x in parts]
        elements, scales = (np.moveaxis(x, -1, axis) for x in parts)
        return self.wrapping(elements, scales)

    def wrapping(self, elements: Values, scales: Values) -> Dequantize:
        if self.items != "typed" and self.format in FORMATS:
            return Dequantize(elements, scales, self.format)
        dtype = FORMATS.get(self.format, f"float8_{self.format}")
        return Dequantize(elements.view(numpy_dtype(dtype)), scales.view(numpy_dtype(E8M0)))

    def code_of(self, value: float) -> int:
        return int(np.flatnonzero(code_values(self.format) == value)[0])


def random_mx(
    trial: Trial, storage: Storage, like: Values, axis: int, *, coarse: bool = False
) -> Dequantize:
    """With unequal scales, and values that are normal in every 16-bit type.

    It has the shape of `like`, and NaN scales where that has NaN. Sums of `coarse` values are
    exact in float32 up to a K of 4096.
    """
    sizes = abs(code_values(storage.format))
    if coarse:
        allowed, scales = np.isin(sizes, (0, 0.5, 1, 1.5, 2, 3, 4)), range(ONE - 1, ONE + 3)
    else:
        allowed, scales = (sizes == 0) | (sizes >= 2**-9) & (sizes < 16), range(ONE - 3, ONE + 3)
    lines = np.moveaxis(like, axis, -1)
    is_unused = np.isnan(lines[..., ::BLOCK])
    codes = trial.choice(np.flatnonzero(allowed).astype(np.uint8), lines.shape)
    chosen = trial.choice(np.array(scales), is_unused.shape)
    return storage.holding(codes, np.where(is_unused, NAN, chosen), axis)


def every_code(storage: Storage, axis: int = -1) -> Dequantize:
    """Row e has the scale byte e, and each byte that codes can have."""
    every = np.arange(256)
    codes = np.stack([every % 16, every // 16], -1).ravel() if storage.format == "e2m1" else every
    scales = every[:, None].repeat(len(codes) // BLOCK, 1)
    return storage.holding(np.tile(codes, (256, 1)), scales, axis)


def wide_ranging(trial: Trial, shape: tuple[int, ...], dtype: str) -> Values:
    """Each block along the last axis has a size of its own, and every few values are a tie."""
    *batch, length = shape
    sizes = 2.0 ** trial.choice(np.arange(-12, 12), (*batch, -(-length // BLOCK)))
    values = trial.normal(shape, "float64")
    values[..., ::3] = np.round(values[..., ::3] * 16) / 16
    scaled: Values = values * sizes.repeat(BLOCK, -1)[..., :length]
    return scaled.astype(numpy_dtype(dtype))


def edge_blocks(format: str, dtype: str) -> Values:
    """Rows of one block: ties and their neighbours, and the limits of the scales and the type."""
    values = code_values(format)
    sizes = values[np.isfinite(values) & ~np.signbit(values)]
    halfway, top = (sizes[:-1] + sizes[1:]) / 2, sizes[-1]
    nudges = 1 + np.outer((-1, 1), (2.0**-7, 2.0**-10, 2.0**-23, 2.0**-52)).ravel()
    points = np.concatenate([sizes, -halfway, *(halfway * nudge for nudge in (1, *nudges))])
    points = np.resize(points, (len(points) // (BLOCK - 1) + 1, BLOCK - 1))
    rows = [np.insert(row, index % BLOCK, top) for index, row in enumerate(points)]

    ramp = np.linspace(-1, 0.9, BLOCK)
    exponents = (-1060, -160, *range(-149, -105, 3), -24, -20, -14, 0, 15, 100, 126, 127, 300)
    rows += [ramp * 2.0**exponent for exponent in exponents]
    largest = (*(top * nudges), *(64 * nudges), 5, 6.5, 7, 300, 480, 500, 65504, 3.389e38)
    rows += [ramp * value for value in largest]
    rows += [np.zeros(BLOCK), -np.zeros(BLOCK)]
    for place, special in ((0, np.nan), (31, -np.nan), (17, np.inf), (8, -np.inf)):
        rows.append(np.where(np.arange(BLOCK) == place, special, ramp))
    with np.errstate(over="ignore"):
        return np.array(rows).astype(numpy_dtype(dtype))
