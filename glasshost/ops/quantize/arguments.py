"""The declarations of the arguments that describe a format: `block`, `zeros` and `factor`."""

from collections.abc import Hashable
from typing import Any, TypeGuard

import numpy as np

from glasshost.core.checks import SMALLEST, finite
from glasshost.core.fields import Operand, Setting
from glasshost.errors import OpError

# Kernels hold a block's sides in 32 bits.
_LONGEST_BLOCK = 2**31 - 1


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_symmetric(zero: float) -> bool:
    """Whether a zero point is that of symmetric codes. Its product with a scale is then exact."""
    return zero in (0, 8, 128)


def block_sides(value: Any) -> tuple[int, int]:
    match value:
        case (rows, columns) if all(is_integer(n) and 0 < n <= _LONGEST_BLOCK for n in value):
            return int(rows), int(columns)
    raise OpError(
        f"block: expected (rows, columns), two integers from 1 to 2^31 - 1; got {value!r}"
    )


def _split_block(op: object, value: object) -> tuple[Hashable]:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return (value,)  # The usual case, in every call. Validation checks their range.
    return (None if value is None else block_sides(value),)


def _split_zeros(op: object, value: object) -> tuple[Hashable, float]:
    if value is None:
        return None, 0.0
    if isinstance(value, bool):  # A config's `zero_point` only says whether there are any.
        raise OpError(f"zeros: expected a number or an array; got {value}")
    number = float(value) if type(value) is int and 0 <= value < 256 else finite("zeros", value)
    return is_symmetric(number), number


def _split_factor(op: object, value: object) -> tuple[Hashable, float]:
    if value is None:
        return None, 1.0
    if 0 < abs(number := finite("factor", value)) < SMALLEST:
        raise OpError(f"factor: is {number}; expected a number in float32's normal range")
    return True, number


BLOCK_SETTING = Setting(_split_block, {"": "int[]?"})
ZEROS = Operand("read", number=Setting(_split_zeros, {"zeros_value": "float?"}, ("zeros_value",)))
FACTOR = Operand(
    "read", number=Setting(_split_factor, {"factor_value": "float?"}, ("factor_value",))
)
