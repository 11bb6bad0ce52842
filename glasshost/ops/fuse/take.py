"""A gathered argument of a fused function."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from glasshost.arrays import Array


# It is no tuple, since a trace would stack a tuple's two arrays.
@dataclass(eq=False, slots=True)
class Take:
    """Stands for `numpy.take(array, index, axis=0)` as an argument of a fused function.

    The kernel reads each problem's entry of `array` where it lies, so no copy is made. `index`
    is int32 or int64, and its shape is the argument's batch. A negative index is out of range.
    """

    array: Array
    index: Array


def flattened(arguments: Iterable[Any]) -> list[Any]:
    """In the order of the op's fields: with its array for each `Take`, and then the indices."""
    given = list(arguments)
    indices = [x.index for x in given if isinstance(x, Take)]
    return [x.array if isinstance(x, Take) else x for x in given] + indices
