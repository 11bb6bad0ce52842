"""Whether arrays share elements. Exact, so that interleaved slices of one array pass."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from glasshost.arrays.layout import Layout

# The question is NP-hard. Past this many steps of NumPy's solver we assume the worst.
_MAX_WORK = 1_000_000

# Only the distance between two arrays matters, so they are compared at a made-up address.
_ORIGIN = 1 << 56


@lru_cache(maxsize=1024)
def share_elements(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two arrays overlap when `second` starts `distance` bytes after `first`."""
    try:
        return np.shares_memory(first.view(_ORIGIN), second.view(_ORIGIN + distance), _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(layout: Layout) -> bool:
    """Whether two indices name one element."""
    if layout.is_contiguous or layout.size == 0 or _axes_nest(layout):
        return False
    # Two such indices first differ on some axis, and shifting both puts one of them at 0 there.
    for axis, (n, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        inner, strides = layout.shape[axis + 1 :], layout.strides[axis:]
        head = replace(layout, shape=(1, *inner), strides=strides)
        rest = replace(head, shape=(n - 1, *inner))
        if share_elements(head, rest, stride * layout.itemsize):
            return True
    return False


def _axes_nest(layout: Layout) -> bool:
    """Whether each axis steps over all the shorter ones, as those of a slice do."""
    reach = 0
    for stride, n in _byte_axes(layout):
        if abs(stride) <= reach:
            return False
        reach += abs(stride) * (n - 1)
    return not any(n > 1 and not x for n, x in zip(layout.shape, layout.strides, strict=True))


def lies_within(part: Layout, whole: Layout) -> bool:
    """Whether `part` is surely made of bytes of `whole`'s elements, if both start at one address.

    Each of its axes must step along one of `whole`'s, as those of a slice or a reshape do.
    """
    if not part.size or not whole.size:
        return not part.size
    steps, own = _byte_axes(part), _byte_axes(whole)
    if steps == own:
        return True
    # Each stride of `whole`, and how many more steps it allows. Axes that follow on are merged.
    room: list[list[int]] = []
    for stride, n in own:
        if before := next((x for x in room if x[0] * (x[1] + 1) == stride), None):
            before[1] = (before[1] + 1) * n - 1
        else:
            room.append([stride, n - 1])
    for stride, n in steps:
        for axis in reversed(room):
            if stride % axis[0] == 0 and 0 < (reach := stride // axis[0] * (n - 1)) <= axis[1]:
                axis[1] -= reach
                break
        else:
            return False
    return True


def _byte_axes(x: Layout) -> list[tuple[int, int]]:
    """The stride in bytes and the length of each axis that moves, an element's bytes among them."""
    axes = zip((1, *(x.itemsize * y for y in x.strides)), (x.itemsize, *x.shape), strict=True)
    return sorted((y for y in axes if y[0] and y[1] > 1), key=lambda y: (abs(y[0]), y))
