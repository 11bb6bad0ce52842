"""The problems of `Quantize` and `Dequantize`."""

import math
from dataclasses import dataclass

from glasshost.arrays import Layout
from glasshost.core.matrices import Matrices
from glasshost.core.problem import Problem, Sizes
from glasshost.ops.quantize.encoded import Encoded


@dataclass(frozen=True)
class ScalingProblem(Problem):
    """Between a batch of matrices of `values` and their encoding, which is packed along rows."""

    batch: tuple[int, ...]
    values: Matrices
    encoded: Encoded

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def dtype(self) -> str:
        return self.values.dtype

    @property
    def dtypes(self) -> dict[str, str]:
        return {x.name: x.dtype for x in (self.values, *self.encoded.parts)}

    @property
    def features(self) -> frozenset[str]:
        return super().features | {self.dtype, self.encoded.scheme, self.encoded.format}

    @property
    def kind(self) -> str:
        return super().kind if self.encoded.is_mx else f"{super().kind} {self.encoded.kind}"

    @property
    def form_words(self) -> set[str]:
        return {"transposed"} if self.values.column_major else set()

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        return {"n": self.values.columns}, {"m": self.values.rows, "batch": self.count}

    def __str__(self) -> str:
        batch = f", batch {self.count}" if self.count != 1 else ""
        sides = f"{self.values.rows}x{self.values.columns}"
        extras = sorted(self.features - {self.dtype, "mx"})
        return ", ".join([f"{self.op} {sides}{batch}", self.dtype, *extras])


@dataclass(frozen=True)
class QuantizeProblem(ScalingProblem):
    """`result` is the layout of the elements, and `scales_result` that of the scales."""

    operands = ("x", "elements", "scales")
    scalars = ()

    rounding: str
    scales_result: Layout

    @property
    def outputs(self) -> dict[str, Layout]:
        return {"elements": self.result, "scales": self.scales_result}

    @property
    def features(self) -> frozenset[str]:
        return super().features | ({self.rounding} - {"floor"})


@dataclass(frozen=True)
class DequantizeProblem(ScalingProblem):
    operands = ("elements", "scales", "zeros", "biases", "factor", "out")
    scalars = ("zeros_value", "factor_value")

    @property
    def outputs(self) -> dict[str, Layout]:
        return {self.values.name: self.result}
