"""All of an operand's layout that a generated kernel is compiled for, and where it is staged."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.core.checks import INDICES
from glasshost.core.matrices import Matrices
from glasshost.kit.sizes import VECTOR_BYTES, run_of
from glasshost.kit.stage import Stage, is_one_stretch


class Form(NamedTuple):
    """Nothing in it depends on the batch's size."""

    dtype: str
    rows: int
    columns: int
    column_major: bool
    is_shared: bool
    # Whether its matrices are one stretch of memory.
    is_packed: bool
    # In bytes: of that stretch, or else of every run that can be copied at once.
    alignment: int
    # Whether the same element of neighbouring problems is adjacent.
    is_interleaved: bool
    # Whether each matrix by itself is one stretch of memory.
    is_dense: bool = True
    # For a gathered argument and for its index: that index's place among the indices.
    gather: int | None = None

    @classmethod
    def of(cls, x: Matrices, batch: tuple[int, ...]) -> "Form":
        is_shared = bool(batch) and x.is_shared
        is_packed = is_one_stretch(x, batch)
        alignment = x.alignment if is_packed else run_of(x) * x.itemsize
        matrix = x.dtype, x.rows, x.columns, x.column_major
        return cls(*matrix, is_shared, is_packed, alignment, x.is_interleaved, x.is_dense)

    @classmethod
    def of_pool(cls, x: Matrices, gather: int) -> "Form":
        """Neighbouring problems may pick any matrices, so each is copied by itself."""
        alignment = run_of(x) * x.itemsize
        matrix = x.dtype, x.rows, x.columns, x.column_major
        return cls(*matrix, False, False, alignment, x.is_interleaved, x.is_dense, gather)

    @property
    def nbytes(self) -> int:
        """That each problem moves."""
        return 0 if self.is_shared else self.rows * self.columns * ITEMSIZE[self.dtype]

    def gains_by_staging(self, lanes: int) -> bool:
        """Not if the threads' own accesses are neighbours already."""
        return self.rows * self.columns > 1 and not (self.is_interleaved and lanes == 1)

    def stage(self, problems: int, lanes: int, warp_size: int) -> Stage:
        """Padded for lanes that each read their own line, and for teams that all read one."""
        rows, columns = self.rows, self.columns
        steps = (1, rows * (columns > 1)) if self.column_major else (columns, 1)
        batch_step = 0 if self.is_shared else VECTOR_BYTES
        x = Matrices("", self.dtype, rows, columns, *steps, (batch_step,), self.alignment)
        seats = [divmod(thread, lanes) for thread in range(warp_size)]
        lines = [(p, min(lane, x.lines - 1)) for p, lane in seats] + [(p, 0) for p, _ in seats]
        accesses = [(p, 0, line) if x.column_major else (p, line, 0) for p, line in lines]
        tight = Stage.tight(x, self.is_packed, problems, self.is_interleaved, self.is_dense)
        padded = tight.spread(accesses, VECTOR_BYTES // x.itemsize, align_lines=False)
        # Shared memory leaves the first cache little room, but gathered matrices may repeat.
        return replace(padded, bypasses_cache=self.is_packed)


def traffic(forms: Sequence[Form | None]) -> int:
    """In bytes, for each problem."""
    return sum(x.nbytes for x in forms if x)


def array_count(forms: Sequence[Form | None]) -> int:
    """A kernel that reads a gathered argument takes its index too, even if it checks none."""
    arrays = [x for x in forms if x]
    indices = {x.gather for x in arrays} - {None}
    return len(indices) + sum(x.gather is None or x.dtype not in INDICES for x in arrays)


def staged_bytes(forms: Sequence[Form | None], argument_count: int, lanes: int) -> int:
    """For each problem. The results take the arguments' place."""
    staged = [x if x and x.gains_by_staging(lanes) else None for x in forms]
    return max(traffic(staged[:argument_count]), traffic(staged[argument_count:]))
