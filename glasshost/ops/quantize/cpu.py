"""Quantising and dequantising, a piece at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from glasshost.core.checks import SMALLEST
from glasshost.core.device import Device
from glasshost.core.frame import Frame, Launcher, Values
from glasshost.core.numpy_step import CPU_CANDIDATE
from glasshost.core.recipe import Recipe
from glasshost.ops.quantize.cpu_decoding import E8M0_BIAS, E8M0_NAN, Array, EncodedArray
from glasshost.ops.quantize.formats import BLOCK, FP4
from glasshost.ops.quantize.problem import QuantizeProblem, ScalingProblem


@dataclass(frozen=True)
class Scaling:
    """The step that computes a `QuantizeProblem` or a `DequantizeProblem`."""

    problem: ScalingProblem

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        p, encoded = self.problem, self.problem.encoded
        arrays = [
            (x.name, x.layout(p.batch), frame.index(x.name)) for x in (p.values, *encoded.parts)
        ]
        scalars = [(name, frame.index(name)) for name in encoded.scalars.values()]
        wide = "float64" if p.dtype == "float64" else "float32"

        def launch(values: Values, stream: int) -> None:
            arguments = {name: layout.view(values[index]) for name, layout, index in arrays}
            x = arguments[p.values.name]
            stored = EncodedArray.of(encoded, arguments | {name: values[i] for name, i in scalars})
            with np.errstate(all="ignore"):
                if isinstance(p, QuantizeProblem):
                    _encode(x, stored, p.rounding)
                else:
                    for rows in stored.pieces():
                        x[..., rows, :] = stored.values(rows, wide)

        return launch


def _encode(x: Array, stored: EncodedArray, rounding: str) -> None:
    encoding, codes, scales = stored.encoding, stored.parts["codes"], stored.parts["scales"]
    height = encoding.block[0]
    for rows in stored.pieces(height):
        piece = x[..., rows, :].astype(np.float32)
        blocks = slice(rows.start // height, rows.stop // height)
        codes[..., rows, :], scales[..., blocks, :] = (
            quantize(piece, encoding.format, rounding)
            if encoding.is_mx
            else quantize_blocks(piece, encoding.format, encoding.block)
        )


def quantize(x: Array, format: str, rounding: str) -> tuple[Array, Array]:
    """The MX codes and scales of float32 or float64 rows."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
    largest = np.abs(blocks).max(axis=-1, keepdims=True)
    fraction, exponent = np.frexp(largest)
    top_fraction, top = np.frexp(float(_info(format).max))
    shift = exponent - top + ((fraction > top_fraction) if rounding == "rceil" else 0)
    shift = np.where(largest == 0, -E8M0_BIAS, np.clip(shift, -E8M0_BIAS, E8M0_BIAS))

    is_finite = np.isfinite(largest)
    codes = np.where(is_finite, _nearest_codes(np.ldexp(blocks, -shift), format), 0)
    codes = codes.astype(np.uint8).reshape(x.shape)
    if format == FP4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes, np.where(is_finite, shift + E8M0_BIAS, E8M0_NAN)[..., 0]


def quantize_blocks(x: Array, format: str, block: tuple[int, int]) -> tuple[Array, Array]:
    """The FP8 codes and the float32 scales of float32 matrices."""
    largest = np.abs(x)
    for axis, side in zip((-2, -1), block, strict=True):
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], side), axis)
    scales = np.maximum(largest / np.float32(_info(format).max), np.float32(SMALLEST))
    scales[~np.isfinite(largest)] = np.nan
    divisors = scales
    for axis, side in zip((-2, -1), block, strict=True):
        divisors = divisors.take(np.arange(x.shape[axis]) // side, axis)
    codes = np.where(np.isnan(divisors), 0, _nearest_codes(x / divisors, format))
    return codes.astype(np.uint8), np.where(largest == 0, 0, scales)


def _nearest_codes(x: Array, format: str) -> Array:
    """Ties go to even, and what is too large saturates."""
    info = _info(format)
    sizes = np.minimum(np.abs(x), float(info.max))
    # Codes rise with the values, so a mantissa that rounds up carries into the exponent.
    binade = np.frexp(np.maximum(sizes, 2.0**info.minexp))[1] - 1
    steps = np.rint(np.ldexp(sizes, info.nmant - binade)).astype(np.int32)
    codes: Array = ((binade - info.minexp) << info.nmant) + steps + (np.signbit(x) << info.bits - 1)
    return codes


def _info(format: str) -> Any:
    import ml_dtypes

    return ml_dtypes.finfo(getattr(ml_dtypes, format))  # type: ignore[no-untyped-call]


def recipe(problem: ScalingProblem) -> Recipe:
    return Recipe(CPU_CANDIDATE, problem, (Scaling(problem),), details={"algorithm": "by_rows"})
