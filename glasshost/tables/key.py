"""A problem, as a table knows it. These words and names are a part of the tables' format."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from glasshost.core.definition import OpDefinition
from glasshost.core.problem import Problem, Sizes

# The words that any op's form may have. "name=value" is a setting of an op with a plain problem.
_COMMON_WORDS = re.compile(r"plain|fast|misaligned|to_\w+|\w+=\S+")


class Vocabulary(NamedTuple):
    """The names of the ops that are installed, and the words of their forms."""

    ops: frozenset[str]
    words: frozenset[str]

    @classmethod
    def of(cls, definitions: Iterable[OpDefinition]) -> "Vocabulary":
        each = list(definitions)
        words = frozenset().union(*(x.features | x.form_words for x in each))
        return cls(frozenset(x.name for x in each), words)

    def has_form(self, text: str) -> bool:
        words = text.split()
        return bool(words) and all(x in self.words or _COMMON_WORDS.fullmatch(x) for x in words)


class TuningKey(NamedTuple):
    op: str
    dtype: str
    # All else that is not a size, as sorted words.
    form: str
    fixed: Sizes
    # Those that change as a program runs: batches and lengths.
    growing: Sizes

    @property
    def sizes(self) -> Sizes:
        return self.fixed | self.growing

    @property
    def bucket(self) -> tuple[object, ...]:
        """Equal for problems whose growing sizes are within a factor of two."""
        lengths = (x.bit_length() for x in self.growing.values())
        return self.op, self.dtype, self.form, *self.fixed.values(), *lengths


def tuning_dtype(problem: Problem) -> str:
    return getattr(problem, "dtype", problem.result.dtype)


def tuning_key(problem: Problem) -> TuningKey:
    dtype = tuning_dtype(problem)
    words = {*problem.features, *problem.form_words} - {dtype, "batch"}
    if problem.result.dtype != dtype:
        words.add(f"to_{problem.result.dtype}")
    if problem.numerics.precision != "exact":
        words.add(problem.numerics.precision)
    return TuningKey(problem.op, dtype, " ".join(sorted(words)) or "plain", *problem.tuning_sizes)
