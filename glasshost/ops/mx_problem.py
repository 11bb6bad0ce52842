"""The problems of `Quantize` and `Dequantize`, and of the products that have MX operands."""

import math
from dataclasses import dataclass, field

from glasshost.arrays import Layout
from glasshost.ops.base import Problem
from glasshost.ops.gemm_problem import Encoded, GemmProblem
from glasshost.ops.matrices import Matrices
from glasshost.ops.sparse_problem import GatherProblem, GroupedProblem


@dataclass(frozen=True)
class ScalingProblem(Problem):
    """Between `values` and their encoding: a batch of matrices whose rows are cut into blocks."""

    scalars = ()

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
        return super().features | {self.dtype, "mx", self.encoded.format}

    def __str__(self) -> str:
        batch = f", batch {self.count}" if self.count != 1 else ""
        sides = f"{self.values.rows}x{self.values.columns}"
        extras = sorted(self.features - {self.dtype, "mx"})
        return ", ".join([f"{self.op} {sides}{batch}", self.dtype, *extras])


@dataclass(frozen=True)
class QuantizeProblem(ScalingProblem):
    """`result` is the layout of the elements, and `scales_result` that of the scales."""

    operands = ("x", "elements", "scales")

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
    operands = ("elements", "scales", "out")

    @property
    def outputs(self) -> dict[str, Layout]:
        return {self.values.name: self.result}


@dataclass(frozen=True)
class MxProblem(Problem):
    """A product with an MX operand. It has its plain kin's `op`, and more operands."""

    # One for each `Dequantize` that has an `out`, on the product's operands: "a", "a_scales" and
    # "a_out". A candidate must write them too, even if the product's own result is empty.
    expansions: tuple[DequantizeProblem, ...] = field(default=(), kw_only=True)

    @property
    def outputs(self) -> dict[str, Layout]:
        return super().outputs | {x.values.name: x.result for x in self.expansions}

    @property
    def dtypes(self) -> dict[str, str]:
        return super().dtypes | {x.values.name: x.dtype for x in self.expansions}

    @property
    def features(self) -> frozenset[str]:
        return super().features | ({"materialised"} if self.expansions else set())


@dataclass(frozen=True)
class MxGemmProblem(MxProblem, GemmProblem):
    operands = ("a", "b", "c", "bias", "a_scales", "b_scales", "a_out", "b_out", "out")


@dataclass(frozen=True, kw_only=True)
class MxGatherProblem(MxProblem, GatherProblem):
    operands = ("a", "b", "bias", "a_index", "b_index", "b_scales", "b_out", "out")


@dataclass(frozen=True, kw_only=True)
class MxGroupedProblem(MxProblem, GroupedProblem):
    operands = ("a", "b", "bias", "offsets", "b_scales", "b_out", "out")
