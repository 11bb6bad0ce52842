"""Builds quantised tensors that are not MX, for cases and self-tests."""

from typing import Any, NamedTuple

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.quantize.cases.operands import NAN, ONE, Storage
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.quantize.reference import code_bits, code_values, packed
from glasshost.verify.layouts import transposed
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Trial

# As the side of a block: as long as the matrix's.
WHOLE = 0


class Scheme(NamedTuple):
    """How matrices are quantised and kept. Their rows are a product's N, and their columns K."""

    # As `code_values` takes it.
    format: str
    block: tuple[int, int]
    # The types of the arrays. `items` may be FP8's own type, as FNUZ's must be.
    scales: str
    items: str = "uint8"
    # For each of these: the type of its array, or a number.
    zeros: str | float | None = None
    biases: str | None = None
    factor: str | float | None = None
    # Whether an item's codes are neighbours along K; and whether the items are, in memory.
    is_packed_along_k: bool = True
    is_stored_along_k: bool = True
    # Whether the scales, zeros and biases are stored `[K / G, N]`, as AWQ and GPTQ have them.
    has_transposed_scales: bool = False

    @classmethod
    def of(cls, x: Encoded) -> "Scheme":
        """Of an operand whose columns are K. Its numbers are such as to show a fault."""
        format = Storage.of(x).format
        zero = (128 if format == "uint8" else 8) - (not x.is_symmetric)
        return cls(
            format,
            x.block,
            x.scales.dtype,
            x.format if format.endswith("fnuz") else x.codes.dtype,
            zeros=x.zeros.dtype if x.zeros else zero if x.zeros_scalar else None,
            biases=x.biases.dtype if x.biases else None,
            factor=x.factor.dtype if x.factor else 0.5 if x.factor_scalar else None,
            is_packed_along_k=x.packed_axis == 1,
        )

    def sides_for(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Those of a block, for values `[..., N, K]`."""
        return self.block[0] or max(shape[-2], 1), self.block[1] or max(shape[-1], 1)

    def holding(self, codes: Values, axis: int, **parts: Any) -> Dequantize:
        """Given unpacked codes `[..., N, K]` and the other parts' values. K goes to `axis`."""
        along = -1 if self.is_packed_along_k else -2
        items = np.ascontiguousarray(packed(codes.swapaxes(along, -1), self.format))
        items = np.ascontiguousarray(items.view(numpy_dtype(self.items)).swapaxes(along, -1))
        arrays = {"elements": items if self.is_stored_along_k else transposed(items)}
        for name in ("scales", "zeros", "biases"):
            if isinstance(dtype := getattr(self, name), str):
                x = np.asarray(parts[name]).astype(numpy_dtype(dtype))
                arrays[name] = transposed(x) if self.has_transposed_scales else x
        block, factor = self.sides_for(codes.shape), parts.get("factor", self.factor)
        return Dequantize(
            None,
            None,
            self.format.removesuffix("fnuz"),
            block=block if axis == -1 else (block[1], block[0]),
            axis=along if axis == -1 else -3 - along,
            zeros=self.zeros,
            factor=np.asarray(factor, np.float32) if isinstance(self.factor, str) else factor,
        ).replacing({name: x.swapaxes(axis, -1) for name, x in arrays.items()})


# The layouts of checkpoints, as they come to a product.
FP8_BLOCK = Scheme("e4m3", (128, 128), "float32")
FP8_ACTIVATIONS = Scheme("e4m3", (1, 128), "float32")
AWQ = Scheme("uint4", (1, 128), "float16", "int32", zeros="uint8")
W4A16 = Scheme("uint4", (1, 128), "bfloat16", "int32", zeros=8)
NVFP4 = Scheme("e2m1", (1, 16), "float8_e4m3fn", factor=0.37)
MLX_AFFINE = Scheme("uint4", (1, 64), "bfloat16", "uint32", biases="bfloat16")
CHECKPOINTS = {
    "block FP8": FP8_BLOCK,
    "block FP8 with E8M0 scales": FP8_BLOCK._replace(scales="uint8", items="float8_e4m3fn"),
    "FP8 by channel": FP8_BLOCK._replace(block=(1, WHOLE)),
    "FP8 by tensor": FP8_BLOCK._replace(block=(WHOLE, WHOLE)),
    "AWQ": AWQ,
    "GPTQ as stored": W4A16._replace(
        scales="float16", is_stored_along_k=False, has_transposed_scales=True
    ),
    "W4A16": W4A16,
    "W8A16": W4A16._replace(format="uint8", zeros=128),
    "int8 by channel": Scheme("int8", (1, WHOLE), "bfloat16", "int8"),
    "NVFP4": NVFP4,
    "NVFP4 with an array of factors": NVFP4._replace(factor="float32"),
    "MLX affine": MLX_AFFINE,
    "MLX affine of 8 bits": Scheme("uint8", (1, 32), "float16", "uint32", biases="float16"),
}
# What the ops allow, though no checkpoint has it.
ODDITIES = {
    "odd blocks": Scheme("uint4", (3, 20), "float32", zeros="float32", biases="float16", factor=-3),
    "codes packed along N": AWQ._replace(is_packed_along_k=False, is_stored_along_k=False),
    "a scale for each value": Scheme("e5m2", (1, 1), "float16", zeros=0.5),
    "MX's blocks across K": Scheme("e2m1", (32, 1), "uint8"),
    "FNUZ": FP8_BLOCK._replace(format="e4m3fnuz", items="float8_e4m3fnuz"),
    "int8 with zeros": Scheme("int8", (1, 64), "float32", "int32", zeros="int32"),
}
SCHEMES = CHECKPOINTS | ODDITIES


def random_quantized(
    trial: Trial, scheme: Scheme, like: Values, axis: int, *, coarse: bool = False
) -> Dequantize:
    """With the shape of `like`, K along `axis`, scales of both signs, and NaN where that has it.

    `coarse` values are exact in both 16-bit types, and so are their sums in float32. Otherwise the
    scales use all their bits, and a code is 0 wherever `like` is.
    """
    lines = like.swapaxes(axis, -1)
    rows, columns = scheme.sides_for(lines.shape)
    is_unused = np.isnan(lines[..., ::rows, ::columns])
    shape, values = is_unused.shape, code_values(scheme.format)
    is_integer = "int" in scheme.format
    is_wide = is_integer and code_bits(scheme.format) == 8

    if coarse:
        allowed = is_integer | np.isin(abs(values), (0, 0.5, 1, 1.5, 2, 3, 4))
        sizes = (2**-5, 2**-4) if is_wide else (0.25, 0.5, 0.75) if is_integer else (0.5, 1, 1.5)
        scales = trial.choice(np.array(sizes), shape)
    else:
        allowed = abs(values) < 512
        scales = trial.positive(shape, "float64") * trial.choice(np.array([1, 2, 4]), shape)
        scales *= 2.0 ** -np.frexp(values[allowed].max())[1] * (4 if is_wide else 1)
    codes = trial.choice(np.flatnonzero(allowed).astype(np.uint8), lines.shape)
    if not coarse:
        codes[lines == 0] = 0
    if scheme.scales == "uint8":
        exponents = np.frexp(scales)[1] - 1
        scales, stored = 2.0**exponents, np.where(is_unused, NAN, ONE + exponents)
    else:
        scales *= trial.choice(np.array([1, 1, -1]), shape)
        stored = np.where(is_unused, np.nan, scales)

    points = {"uint4": range(16), "uint8": range(120, 128)}.get(scheme.format, range(4))
    zeros = trial.choice(np.array(points), shape) + 0.5 * (
        "float" in str(scheme.zeros) and not is_wide
    )
    steps = trial.choice(np.arange(-100 if is_wide else -8, 1), shape)
    biases = scales * (steps if coarse else steps * trial.positive(shape, "float64"))
    parts: dict[str, Any] = {
        "scales": stored,
        "zeros": zeros,
        "biases": np.where(is_unused, np.nan, biases),
    }
    if isinstance(scheme.factor, str):
        factors = np.resize([0.5, -2, 0.25] if coarse else [0.37, -1.9, 0.11], shape[:-2])
        parts["factor"] = np.where(is_unused.all((-1, -2)) & bool(like.size), np.nan, factors)
    elif scheme.factor and coarse:
        parts["factor"] = 0.5
    return scheme.holding(codes, axis, **parts)
