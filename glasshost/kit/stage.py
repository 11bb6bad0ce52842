"""Where one operand of a block of small problems goes in shared memory: stage.h's Spec."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glasshost.core.matrices import Matrices
from glasshost.kit.sizes import VECTOR_BYTES, round_up, run_of
from glasshost.kit.source import TYPES, Config

_BANKS, _BANK_BYTES = 32, 4

# Where each lane of a warp first reads or writes: (problem, row, column).
Accesses = Sequence[tuple[int, int, int]]


def is_one_stretch(x: Matrices, batch: Sequence[int]) -> bool:
    """Whether a block's matrices lie together in global memory, as `Stage.packed` means."""
    return x.is_packed(batch) or (x.is_shared and x.is_dense)


@dataclass(frozen=True)
class Stage:
    """`matrices` matrices, `slot` elements apart, with their lines `pitch` elements apart."""

    operand: Matrices
    # Whether the block's matrices are one stretch of global memory.
    packed: bool
    matrices: int
    pitch: int
    slot: int
    # Whether the same element of neighbouring problems is adjacent in global memory.
    interleaved: bool = False
    # Whether each matrix is one stretch of global memory.
    dense: bool = False
    # Copies through the first cache wait for room in it, which only pays if they are read again.
    bypasses_cache: bool = False

    @classmethod
    def tight(
        cls, operand: Matrices, packed: bool, problems: int, interleaved: bool, dense: bool = False
    ) -> "Stage":
        matrices, size = 1 if operand.is_shared else problems, operand.lines * operand.length
        return cls(
            operand, packed, matrices, operand.length, size, interleaved and not packed, dense
        )

    @property
    def nbytes(self) -> int:
        return round_up(self.matrices * self.slot * self.operand.itemsize, VECTOR_BYTES)

    @property
    def starts_nbytes(self) -> int:
        """For the table of where each matrix starts in global memory."""
        return 0 if self.packed else round_up(8 * self.matrices, VECTOR_BYTES)

    @property
    def vector(self) -> int:
        """The elements in the widest access that every line's start allows."""
        return math.gcd(VECTOR_BYTES // self.operand.itemsize, self.pitch, self.slot)

    @property
    def run(self) -> int:
        """The elements in the widest copy between global and shared memory."""
        x = self.operand
        if self.interleaved:
            return 1
        if not self.packed:
            return math.gcd(run_of(x), self.vector)
        size = x.lines * x.length
        if self.pitch != x.length:
            unbroken = math.gcd(x.length, self.vector)
        elif self.slot != size:
            unbroken = math.gcd(size, self.slot)
        else:
            unbroken = 0 if x.is_shared else self.matrices * size
        return math.gcd(x.alignment // x.itemsize, unbroken)

    @property
    def is_cached(self) -> bool:
        """Whether its copies pass through the first cache, as the prelude's Copy explains."""
        x = self.operand
        is_padded = self.slot != x.lines * x.length
        return x.is_shared or ((is_padded or not self.packed) and not self.bypasses_cache)

    def padded(self, lines: int, length: int, unit: int) -> "Stage":
        """With room for `lines` of `length`, an odd multiple of `unit` elements apart."""
        pitch = (round_up(length, unit) // unit | 1) * unit
        return replace(self, pitch=pitch, slot=lines * pitch)

    def spread(self, accesses: Accesses, width: int, align_lines: bool) -> "Stage":
        """With the least padding that gives these accesses the fewest bank conflicts.

        Padding that would narrow the copies is left out, unless `align_lines` asks for it.
        """
        x, unit = self.operand, VECTOR_BYTES // self.operand.itemsize
        aligned = round_up(x.length, unit)
        pitches = (aligned, aligned + unit) if align_lines or aligned == x.length else (x.length,)
        options = [
            replace(self, pitch=pitch, slot=x.lines * pitch + gap * unit)
            for pitch in pitches
            for gap in range(8 if x.lines * pitch % unit == 0 and self.matrices > 1 else 1)
            if gap * unit <= max(unit, x.lines * pitch // 4)
        ]
        return min(options, key=lambda option: (option.conflicts(accesses, width), option.slot))

    def conflicts(self, accesses: Accesses, width: int) -> int:
        """The cycles that shared memory takes to give each lane up to `width` elements."""
        x = self.operand
        nbytes = max(min(width, self.vector) * x.itemsize, _BANK_BYTES)
        offsets = [
            problem % self.matrices * self.slot
            + (column * self.pitch + row if x.column_major else row * self.pitch + column)
            for problem, row, column in accesses
        ]
        lanes = _BANKS * _BANK_BYTES // nbytes  # That many are served together.
        cycles = 0
        for first in range(0, len(offsets), lanes):
            words = {offset * x.itemsize // nbytes for offset in offsets[first : first + lanes]}
            cycles += max(Counter(word % lanes for word in words).values())
        return cycles

    def config(self, data_offset: int, starts_offset: int) -> Config:
        x = self.operand
        return {
            "T": TYPES[x.dtype],
            "kIsStaged": True,
            "kLines": x.lines,
            "kLength": x.length,
            "kColumnMajor": x.column_major,
            "kShared": x.is_shared,
            "kPacked": self.packed,
            "kIsDense": self.dense,
            "kIsCached": self.is_cached,
            "kInterleaved": self.interleaved,
            "kPitch": self.pitch,
            "kSlot": self.slot,
            "kVector": self.vector,
            "kRun": self.run,
            "kDataOffset": data_offset,
            "kStartsOffset": starts_offset,
        }


@dataclass(frozen=True)
class Unstaged:
    """An operand that stays in global memory: unstaged.h's Spec."""

    operand: Matrices
    nbytes = starts_nbytes = 0

    def spread(self, accesses: Accesses, width: int, align_lines: bool) -> "Unstaged":
        return self

    def config(self, data_offset: int, starts_offset: int) -> Config:
        x = self.operand
        return {
            "T": TYPES[x.dtype],
            "kIsStaged": False,
            "kColumnMajor": x.column_major,
            "kIsDense": x.element_stride == 1,
            "kVector": run_of(x),
        }
