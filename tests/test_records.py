"""A record must behave as the frozen dataclass that it stands for."""

import copy
import dataclasses
import pickle
from dataclasses import field

import pytest

from glasshost.records import cached_property, record, replace


@record
class Box:
    side: int
    depth: int = 2
    labels: tuple[str, ...] = field(default_factory=tuple, kw_only=True)

    @cached_property
    def volume(self):
        return self.side**2 * self.depth


@record
class Checked(Box):
    def __post_init__(self):
        if self.side < 0:
            raise ValueError("negative")


@dataclasses.dataclass(frozen=True)
class Ordinary(Box):
    weight: int = 0


def test_it_is_a_frozen_dataclass():
    box = Box(3)
    assert box.volume == 18
    assert dataclasses.asdict(box) == {"side": 3, "depth": 2, "labels": ()}
    assert {box, Box(3, 2, labels=()), copy.copy(box), pickle.loads(pickle.dumps(box))} == {box}
    with pytest.raises(dataclasses.FrozenInstanceError):
        box.side = 4
    with pytest.raises(TypeError, match=r"Box\(\) takes from 2 to 3 positional"):
        Box(3, 2, ())


@pytest.mark.parametrize("kind", [Box, Checked, Ordinary])
def test_a_copy_keeps_nothing_that_was_worked_out_from_the_old_fields(kind):
    box = kind(3)
    assert (box.volume, replace(box, side=1).volume, box.volume) == (18, 2, 18)
    assert replace(box, depth=5) == kind(3, 5)
    with pytest.raises(TypeError, match="volume"):
        replace(box, volume=1)


def test_a_copy_is_checked():
    with pytest.raises(ValueError, match="negative"):
        replace(Checked(1), side=-1)
