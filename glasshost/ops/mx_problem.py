"""The problems that `Quantize` and `Dequantize` come to."""

from dataclasses import dataclass

from glasshost.ops.base import Problem
from glasshost.ops.gemm_problem import Encoded
from glasshost.ops.matrices import Matrices


@dataclass(frozen=True)
class ScalingProblem(Problem):
    """Between `values` and their encoding, as a batch of matrices whose rows are cut into blocks."""

    scalars = ()

    batch: tuple[int, ...]
    values: Matrices
    encoded: Encoded


@dataclass(frozen=True)
class QuantizeProblem(ScalingProblem):
    operands = ("x", "elements", "scales")

    rounding: str


@dataclass(frozen=True)
class DequantizeProblem(ScalingProblem):
    operands = ("elements", "scales", "out")
