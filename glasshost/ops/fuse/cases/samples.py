"""Samples of a long batch, whose gathered arguments are read through their indices."""

from collections.abc import Iterator
from typing import Any

from glasshost.ops.linalg.cases import samples as plain
from glasshost.verify.inputs import Pick
from glasshost.verify.oracle import Values
from glasshost.verify.sampled import JointSample, Readable


class _Taken:
    """Reads as the gathered copy would, which may be too large to make."""

    def __init__(self, array: Readable, index: Readable) -> None:
        self._array, self._index = array, index
        self.shape = (*index.shape, *array.shape[1:])

    def take(self, *picks: Pick) -> Values:
        first_own = len(picks) - len(self._array.shape[1:])
        return self._array.take(self._index.take(*picks[:first_own]), *picks[first_own:])


def samples(op: Any) -> Iterator[JointSample]:
    return plain.samples(op.with_taken(_Taken))
