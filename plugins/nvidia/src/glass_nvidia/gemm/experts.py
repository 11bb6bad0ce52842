"""The host's side of experts.h."""

from collections.abc import Mapping
from typing import NamedTuple

from glasshost.kit import arguments as pack
from glasshost.kit.structs import Fields
from glasshost.ops.sparse.kernels.arguments import pool_struct
from glasshost.ops.sparse.problem import Pool
from glasshost.plugin import GemmProblem, GroupedProblem, Layout


class Experts(NamedTuple):
    """The matrices of weights. A plain GEMM has one, and no offsets."""

    pool: Pool
    layouts: Mapping[str, Layout]

    @classmethod
    def of(cls, problem: GemmProblem | GroupedProblem) -> "Experts":
        if isinstance(problem, GemmProblem):
            return cls(Pool((), ()), {})
        return cls(problem.experts, problem.index_layouts)

    @property
    def number(self) -> int:
        return self.pool.count

    def stride(self, name: str) -> int:
        """From one expert's part of that operand to the next's."""
        return sum(sum(x.batch_strides) for x in self.pool.members if x.name == name)

    @property
    def arrays(self) -> Fields:
        return pack.optional_reads(["offsets"], self.layouts)

    @property
    def params(self) -> Fields:
        return {
            "offsets": pack.indices(self.layouts.get("offsets")),
            "pool": pool_struct(self.pool, 1),
            "error": pack.errors("grouped_gemm" if self.layouts else None, kBadOffset="offsets"),
        }
