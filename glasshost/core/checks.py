"""Checks on an op's arguments. Each error starts with the argument's name."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from numbers import Real
from typing import Any, SupportsFloat, cast

import numpy as np
from numpy.typing import NDArray

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import FLOATS, dtype_name
from glasshost.errors import OpError

INDICES = ("int32", "int64")
# The range of float32's normal numbers.
SMALLEST, LARGEST = 2.0**-126, float(np.finfo(np.float32).max)


def require(
    layouts: Mapping[str, Layout], name: str, shape: tuple[int | str, ...], dtypes: Iterable[str]
) -> Layout:
    """The operand's layout. A word in `shape` stands for any size."""
    if (layout := layouts.get(name)) is None:
        raise OpError(f"{name}: expected an array; got None")
    if not _fits(layout.shape, shape):
        expected = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise OpError(f"{name}: has shape {layout.shape}; expected ({expected})")
    if layout.dtype not in (allowed := dict.fromkeys(dtypes)):
        raise OpError(f"{name}: has type {layout.dtype}; expected {' or '.join(allowed)}")
    return layout


def _fits(shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
    if len(shape) != len(wanted):
        return False
    for size, expected in zip(shape, wanted, strict=True):
        if isinstance(expected, int) and size != expected:
            return False
    return True


def require_matrices(layouts: Mapping[str, Layout], name: str) -> tuple[int, ...]:
    """The shape of an operand with any batch dimensions."""
    rank = len(layouts[name].shape) if name in layouts else 0
    return require(layouts, name, (*["..."] * (rank - 2), "rows", "columns"), FLOATS).shape


def one_of(name: str, value: object, allowed: tuple[int, ...]) -> int:
    if not isinstance(value, int | np.integer) or value not in allowed:
        raise OpError(f"{name}: expected one of {', '.join(map(str, allowed))}; got {value!r}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise OpError(f"{name}: expected True or False; got {value!r}")
    return bool(value)


def count(name: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    # An array would do for `index`, but asking would wait for its device.
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise OpError(f"{name}: expected None or an integer of at least {least}; got {value!r}")
    return value if isinstance(value, int) else int(value)


def finite(name: str, value: object) -> float:
    """Kernels take it as a float32."""
    number = real_number(name, value)
    if not abs(number) <= LARGEST:
        raise OpError(f"{name}: expected a number that is finite in float32; got {number}")
    return number or 0.0


def positive(name: str, value: object) -> float:
    if (number := finite(name, value)) < SMALLEST:
        raise OpError(f"{name}: expected a positive number, at least 2^-126; got {number}")
    return number


def is_array(value: object) -> bool:
    return isinstance(value, Layout) or (
        hasattr(value, "__dlpack__") and not isinstance(value, np.generic)
    )


def real_number(role: str, value: object) -> float:
    # ml_dtypes does not register its scalars as numbers.
    if not isinstance(value, Real) and type(value).__name__ != "bfloat16":
        raise OpError(f"{role}: expected a real number; got {type(value).__name__}")
    try:
        return float(cast(SupportsFloat, value))
    except OverflowError:
        raise OpError(f"{role}: is too large for a float") from None


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise OpError(f"{name}: expected one of {', '.join(map(repr, allowed))}; got {value!r}")
    return value


def broadcast(role: str, batch: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    """A size may be a tracer's symbol, which is not compared with a plain 1."""
    if not batch or not other:
        return tuple(batch or other)
    if {*map(type, batch), *map(type, other)} == {int} and batch == other:
        return tuple(batch)

    def is_one(size: object) -> bool:
        return isinstance(size, int) and size == 1

    pairs = list(zip_longest(batch[::-1], other[::-1], fillvalue=1))[::-1]
    if any(not is_one(n) and not is_one(m) and n != m for n, m in pairs):
        raise OpError(f"{role}: its batch dimensions {other} do not broadcast with {batch}")
    return tuple(m if is_one(n) else n for n, m in pairs)


def chosen_dtype(name: str, out: Any, out_dtype: Any, default: str) -> str:
    """The type of `out`, which goes by `name`; else `out_dtype`; else the default."""
    if out_dtype is None:
        return out.dtype if out else default
    if (dtype := dtype_name(out_dtype, "out_dtype")) not in FLOATS:
        raise OpError(f"out_dtype: has type {dtype}; expected one of {', '.join(FLOATS)}")
    if out and out.dtype != dtype:
        raise OpError(f"{name}: has type {out.dtype}, but out_dtype is {dtype}")
    return dtype


def require_running_totals(name: str, values: NDArray[Any], most: int) -> None:
    require_within(name, values, 0, most)
    if (falls := np.flatnonzero(np.diff(values) < 0)).size:
        raise OpError(f"{name}: falls after entry {falls[0]}; expected running totals")


def require_within(name: str, values: NDArray[Any], low: int, high: int, whose: str = "") -> None:
    values = np.asarray(values, np.int64)
    if (bad := values[(values < low) | (values > high)]).size:
        raise OpError(f"{name}: has {bad[0]}{whose}; expected {low} to {high}")
