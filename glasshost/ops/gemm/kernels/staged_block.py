"""The shared memory of a block of small problems, as small_gemm.h takes it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from glasshost.core.frame import Declined
from glasshost.core.kernel import Launch
from glasshost.core.matrices import Matrices
from glasshost.core.target import Target
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div
from glasshost.kit.source import Config, Dialect, settled
from glasshost.kit.stage import Stage, Unstaged, is_one_stretch
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.gemm.problem import GemmProblem


@dataclass(frozen=True)
class StagedBlock:
    """Nothing in it depends on the batch's size."""

    problems: int
    a: Stage | Unstaged
    b: Stage | Unstaged
    c: Stage | Unstaged | None
    out: Stage | Unstaged

    @classmethod
    def tight(cls, p: GemmProblem, problems: int, unstaged: Collection[str] = ()) -> "StagedBlock":
        def stage(x: Matrices) -> Stage | Unstaged:
            packed = is_one_stretch(x, p.batch)
            alignment = x.alignment if packed else x.line_alignment
            stride = 0 if x.is_shared else VECTOR_BYTES
            operand = replace(x, batch_strides=(stride,), alignment=alignment)
            if x.name in unstaged:
                return Unstaged(replace(operand, alignment=x.line_alignment))
            return Stage.tight(operand, packed, problems, x.is_interleaved, x.is_dense)

        return cls(problems, stage(p.a), stage(p.b), stage(p.c) if p.c else None, stage(p.out))

    def map(self, change: Callable[[Stage], Stage]) -> "StagedBlock":
        """With `change` applied to those that are staged."""

        def changed(x: Stage | Unstaged) -> Stage | Unstaged:
            return change(x) if isinstance(x, Stage) else x

        c = self.c and changed(self.c)
        return StagedBlock(self.problems, changed(self.a), changed(self.b), c, changed(self.out))

    @property
    def nbytes(self) -> int:
        return self._arranged[1]

    def launch(
        self,
        dialect: Dialect,
        name: str,
        p: GemmProblem,
        target: Target,
        config: Config,
        threads: int,
        blocks: int | None = None,
        **more: Any,
    ) -> Launch:
        if self.nbytes > target.shared_memory:
            raise Declined(
                f"needs more than this device's {target.shared_memory} bytes of shared memory"
            )
        sizes = {"kM": p.m, "kN": p.n, "kK": p.k, "kProblems": self.problems}
        return launch(
            dialect,
            name,
            p,
            {**sizes, **config, **self._arranged[0]},
            blocks=blocks or ceil_div(p.count, self.problems),
            threads=threads,
            shared_memory=self.nbytes,
            **more,
        )

    @cached_property
    def _arranged(self) -> tuple[Config, int]:
        """a and b, then the result in their place; c; then the tables of the unpacked operands."""
        end = max(self.a.nbytes + self.b.nbytes, self.out.nbytes)
        places = {
            "StageA": (self.a, 0),
            "StageB": (self.b, self.a.nbytes),
            "StageC": (self.c, end),
            "StageOut": (self.out, 0),
        }
        end += self.c.nbytes if self.c else 0
        specs: dict[str, Any] = {
            "kHasStarts": any(x and x.starts_nbytes for x, _ in places.values())
        }
        for name, (stage, offset) in places.items():
            if stage:
                specs[name] = stage.config(offset, end)
                end += stage.starts_nbytes
        specs.setdefault("StageC", {**specs["StageOut"], "kPacked": True})
        return settled(specs), end
