"""One row of a tuning table."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.core.problem import Sizes
from glasshost.tables.key import TuningKey, Vocabulary

# As the value of "form" in `covers`.
ANY_FORM = "any"


@dataclass(frozen=True, kw_only=True)
class Row:
    arch: str
    cores: int
    # What was measured.
    op: str
    dtype: str
    form: str
    sizes: Sizes
    # What else it stands for: [lowest, highest or None] for some sizes, and perhaps any form.
    covers: Mapping[str, Any] = field(default_factory=dict)
    # A selector.
    winner: str
    # By selector: its time, or why it failed.
    microseconds: Mapping[str, float] = field(default_factory=dict)
    rejected: Mapping[str, str] = field(default_factory=dict)
    model: str = ""
    mocked: bool = False

    @classmethod
    def parse(cls, given: object) -> "Row":
        """Raises `ValueError`, which says what is wrong."""
        if not isinstance(given, dict):
            raise ValueError("is not an object")
        for key, value in given.items():
            if key not in _KEYS:
                raise ValueError(f"has the unknown key {key!r}")
            if not _KEYS[key][1](value):
                raise ValueError(f"its {key} is not {_KEYS[key][0]}")
        if missing := [key for key in _REQUIRED if key not in given]:
            raise ValueError(f"lacks {', '.join(missing)}")
        if strays := given.get("covers", {}).keys() - given["sizes"].keys() - {"form"}:
            raise ValueError(f"covers {', '.join(sorted(strays))}, which is not among its sizes")
        form = " ".join(sorted(given["form"].split()))
        return replace(cls(**given), arch=_arch_name(given["arch"]), form=form)

    def require_known(self, vocabulary: Vocabulary) -> None:
        if self.op not in vocabulary.ops:
            raise ValueError(f"its op is not one of {', '.join(sorted(vocabulary.ops))}")
        if not vocabulary.has_form(self.form):
            raise ValueError("its form is not made of known words")

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value or key in _REQUIRED}

    def __str__(self) -> str:
        if not self.microseconds:
            return f"names {self.winner}"
        best: dict[str, float] = {}
        for selector, time in sorted(self.microseconds.items(), key=lambda item: item[1]):
            best.setdefault(selector.partition(":")[0], time)
        sizes = " ".join(f"{name}={size}" for name, size in self.sizes.items())
        times = ", ".join(f"{name} {x:g} us" for name, x in best.items())
        is_fastest = self.winner.partition(":")[0] == next(iter(best))
        return f"measured {sizes}: {times}" + "; a near tie goes to the simpler" * (not is_fastest)

    @property
    def identity(self) -> tuple[object, ...]:
        """A new row takes the place of one that has the same."""
        machine = self.arch, self.cores, self.mocked
        return *machine, self.op, self.dtype, self.form, *sorted(self.sizes.items())

    def decides_for(self, candidate: str) -> bool:
        """Those that it measured. With no measurements it is somebody's order, and binds all."""
        selectors = (self.winner, *self.microseconds, *self.rejected)
        return not self.microseconds or candidate.lower() in _names_in(selectors)

    def distance(self, key: TuningKey) -> tuple[bool, float, float] | None:
        """How far it is from a key with the same sizes' names; None if that is not covered."""
        is_other_form = self.form != key.form
        if is_other_form and self.covers.get("form") != ANY_FORM:
            return None
        fixed, growing = self.apart(key.fixed), self.apart(key.growing)
        return None if fixed is None or growing is None else (is_other_form, fixed, growing)

    def edges(self, name: str) -> tuple[int, ...]:
        """The least value of a size that it covers, and the next that it does not, if any."""
        low, high = self.covers.get(name, (self.sizes[name],) * 2)
        return (low,) if high is None else (low, high + 1)

    def apart(self, sizes: Sizes) -> float | None:
        """How far it is from some of those sizes, by their ratios; None if one is not covered."""
        longer = shorter = 1
        for name, size in sizes.items():
            own = self.sizes[name]
            low, high = self.covers.get(name, (own, own))
            if size < low or (high is not None and size > high):
                return None
            longer, shorter = longer * (max(size, own) + 1), shorter * (min(size, own) + 1)
        return longer / shorter - 1


@lru_cache(maxsize=1024)
def _names_in(selectors: tuple[str, ...]) -> frozenset[str]:
    return frozenset(x.partition(":")[0].strip().lower() for x in selectors)


def _arch_name(text: str) -> str:
    """As targets spell it. Vendors' tools also write SM90, sm_90a or gfx942:xnack-."""
    name = text.strip().lower().partition(":")[0]
    return re.sub(r"^(?:sm|compute)[_ -]?(\d+)[af]?$", r"sm_\1", name)


def _is_text(x: object) -> bool:
    return isinstance(x, str)


def _text(is_valid: Callable[[str], bool]) -> Callable[[object], bool]:
    return lambda x: isinstance(x, str) and is_valid(x)


def _is_count(x: Any) -> bool:
    """People write 1e6, which JSON makes a float."""
    return _is_time(x) and x == int(x)


def _is_time(x: Any) -> bool:
    return type(x) in (int, float) and 0 <= x < math.inf


def _is_range(x: object) -> bool:
    if not isinstance(x, list) or len(x) != 2 or not _is_count(x[0]):
        return False
    return x[1] is None or (_is_count(x[1]) and x[0] <= x[1])


def _is_cover(x: object) -> bool:
    return isinstance(x, dict) and all(
        value == ANY_FORM if key == "form" else _is_range(value) for key, value in x.items()
    )


def _all(is_valid: Callable[[Any], bool]) -> Callable[[object], bool]:
    return lambda x: isinstance(x, dict) and all(map(is_valid, x.values()))


_KEYS: dict[str, tuple[str, Callable[[object], bool]]] = {
    "dtype": ("a type's full name, such as float32", _text(ITEMSIZE.__contains__)),
    **dict.fromkeys(("arch", "op", "form", "winner", "model"), ("text", _is_text)),
    "cores": ("a whole number", _is_count),
    "sizes": ("an object of whole numbers", _all(_is_count)),
    "covers": ('an object of [lowest, highest or null], and perhaps "form": "any"', _is_cover),
    "microseconds": ("an object of times", _all(_is_time)),
    "rejected": ("an object of reasons", _all(_is_text)),
    "mocked": ("true or false", lambda x: isinstance(x, bool)),
}
_REQUIRED = [x.name for x in fields(Row) if x.default is x.default_factory is MISSING]
