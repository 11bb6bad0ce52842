"""Synthetic operands that may be quantised."""

from typing import Any

import numpy as np

from glasshost.ops.quantize.cases.operands import ONE
from glasshost.ops.quantize.cases.schemes import Scheme
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.formats import INTEGER_BITS
from glasshost.ops.quantize.op import Dequantize
from glasshost.verify.inputs import Inputs, Synthetic


class ScalingInputs(Inputs):
    def make(
        self, op: Any, problem: Any, name: str, random: np.random.Generator, is_even: bool
    ) -> Synthetic:
        made = super().make(op, problem, name, random, is_even)
        if isinstance(op, Dequantize):
            fill_part(made.stretch, name, problem.encoded, random)
        return made

    def with_telling_scalars(self, op: Any, problem: Any) -> Any:
        return op.replacing(telling_numbers(problem.encoded))


def fill_part(
    values: Any, part: str, x: Encoded, random: np.random.Generator, shift: int = 0
) -> None:
    """Makes random `values` suit that operand of a `Dequantize`, for weights near 2^-shift.

    The weights are exact in 16 bits, so that the reference need not allow for rounding them.
    """
    count, bits = len(values), INTEGER_BITS.get(x.format, 0)
    # The least scale is twice 2^exponent. E4M3 scales must stay normal.
    exponent = max(-1 - shift - max(bits, 1), -7 if x.scales.dtype == "float8_e4m3fn" else -99)
    if part == "elements" and bits:
        values.view(np.uint8)[...] = random.integers(0, 256, values.nbytes, np.uint8)
    elif part == "scales" and x.scales.dtype == "uint8":
        powers = (
            random.integers(1, 3, count) + exponent
            if bits
            else random.integers(-2, 2, count) - shift
        )
        values.view(np.uint8)[...] = ONE + powers
    elif part == "scales":
        sizes = random.choice([2, 4] if bits == 8 else [2, 3, 4, 6], count)
        values[...] = sizes * random.choice([1, -1], count) * 2.0**exponent
    elif part == "zeros":
        values[...] = random.integers(0, 16 if bits else 2, count) + 112 * (x.format == "uint8")
    elif part == "biases":
        values[...] = random.integers(-16, 1, count) * 2.0 ** (exponent + 2)
    elif part == "factor":
        values[...] = np.resize([0.5, -1, 2], count)


def telling_numbers(x: Encoded, prefix: str = "") -> dict[str, Any]:
    """For the `zeros` and the `factor` that are numbers: values that would show a fault."""
    return {prefix + part: getattr(Scheme.of(x), part) for part in x.scalars}
