"""What to tune."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from glasshost.arrays import Array, spec
from glasshost.dispatch import options
from glasshost.dispatch.operands import Operands
from glasshost.ops import Gemm, Gemv, Op, Problem
from glasshost.plugin import Device
from glasshost.tables import Subject, subject_of
from glasshost.tables.row import ANY_FORM

_SIDES = range(3, 65)
# Enough to fill a device, but not its memory's queues.
_MIDDLING_BATCH = 256


@dataclass(frozen=True)
class Job:
    # Made of specs, with its results among them.
    op: Op
    problem: Problem
    covers: Mapping[str, Any]
    # What its row covers as well, if the simplest contestant wins.
    neighbours: Mapping[str, Any] = field(default_factory=dict)
    # The caller's own arrays, whose indices and masks say what the work is like.
    originals: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, operands: Operands, device: Device) -> "Job":
        problem = operands.problem_on(device.target)
        results = {
            name: problem.outputs[name] for name in operands.op.results if operands.op.has_out
        }
        growing = subject_of(problem).growing
        return cls(
            operands.op.replacing(results | operands.layouts),
            problem,
            covers={name: [(size + 1) // 2, 2 * size] for name, size in growing.items()},
            originals={name: operands.arrays[name] for name in operands.views},
        )

    @property
    def subject(self) -> Subject:
        return subject_of(self.problem)

    def options(self) -> AbstractContextManager[None]:
        precision: Any = self.problem.numerics.precision
        return options(precision=precision, batch_invariant=False, checked=False)


def small_squares(device: Device) -> Iterator[Job]:
    """In float32: alone, in a middling batch, and in one that no cache holds."""
    for n in _SIDES:
        for kind, b_sides, elements in ((Gemm, (n, n), 3 * n * n), (Gemv, (n,), n * n + 2 * n)):
            large = max(device.cache_bytes // (4 * elements), 4)
            middling = min(_MIDDLING_BATCH, large // 2)
            for count, batches in ((1, [1, 1]), (middling, [2, large]), (large, [middling, None])):
                op = kind(spec((count, n, n)), spec((count, *b_sides)))
                job = Job.of(Operands(op, allow_specs=True), device)
                nearby = [n // 2, min(2 * n, _SIDES[-1])]
                sides = dict.fromkeys(job.subject.sizes.keys() - {"batch"}, nearby)
                neighbours = {**dict(sorted(sides.items())), "form": ANY_FORM}
                yield replace(job, covers={"batch": batches}, neighbours=neighbours)
