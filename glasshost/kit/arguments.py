"""The fields that kernels' argument structs are built from."""

from collections.abc import Container, Iterable, Sequence
from functools import cache, lru_cache

from glasshost.arrays.layout import Layout
from glasshost.core.kernel import Argument, Constant, Stride, Value, error_flag
from glasshost.core.matrices import Matrices
from glasshost.core.symbols import traceable_cache
from glasshost.kit.source import TYPES
from glasshost.kit.structs import Pointer, Struct

_NULL = Constant(0, "address")
# The values of `Reals::Type`.
_REAL_TYPES = (None, "float32", "float16", "bfloat16")


@lru_cache(maxsize=1024)
def reads(name: str | None, dtype: str | None = None) -> Pointer:
    """A pointer to const. It is null without a name, and `void` without a dtype."""
    pointer = writes(name, dtype)
    return pointer._replace(element=f"const {pointer.element}")


@lru_cache(maxsize=1024)
def writes(name: str | None, dtype: str | None = None) -> Pointer:
    header = "float8.h" if dtype and dtype.startswith("float8") else None
    return Pointer(Value(name) if name else _NULL, TYPES[dtype] if dtype else "void", header)


def optional_reads(names: Iterable[str], present: Container[str]) -> dict[str, Pointer]:
    """An untyped field for each name, which is null unless that array is present."""
    return {name: reads(name if name in present else None) for name in names}


def int32s(**values: int) -> dict[str, Argument]:
    return {name: Constant(value, "int32") for name, value in values.items()}


def int64s(**values: int) -> dict[str, Argument]:
    return {name: Constant(value) for name, value in values.items()}


def strides_of(x: Layout | None, rank: int) -> tuple[int, ...]:
    """With 0 for an axis of size 1, and for the leading axes that it lacks."""
    own = x.steps if x else ()
    return (0,) * (rank - len(own)) + own


def head_strides(
    x: Layout | None,
    axes: Sequence[str] = ("outer", "token", "head", "element"),
    lazy: str | None = None,
) -> Struct:
    """`axes` is the array's order. `lazy` names an operand that is read at its real strides."""
    return _head_strides(strides_of(x, 4), tuple(axes), lazy)


@traceable_cache(maxsize=1024)
def _head_strides(own: tuple[int, ...], axes: tuple[str, ...], lazy: str | None) -> Struct:
    steps = dict(zip(axes, own, strict=True))
    fields = {
        axis: Stride(lazy, steps[axis]) if lazy else Constant(steps[axis])
        for axis in ("outer", "token", "head", "element")
    }
    return Struct("HeadStrides", fields, header="vectors.h")


@traceable_cache(maxsize=1024)
def divisor(by: int) -> Struct:
    shift = 30 + (by - 1).bit_length()
    return Struct(
        "Divisor", int32s(multiplier=-(-(1 << shift) // by), shift=shift), header="vectors.h"
    )


def indices(x: Layout | None) -> Struct:
    return _indices(x.itemsize // 4, *strides_of(x, 0)[:2]) if x else _indices(0)


@traceable_cache(maxsize=1024)
def _indices(words: int, row: int = 0, column: int = 0) -> Struct:
    fields = int64s(words=words, row_stride=row * words, column_stride=column * words)
    return Struct("Indices", fields, header="vectors.h")


def reals(x: Layout | None) -> Struct:
    return _reals(x.dtype, strides_of(x, 1)[-1]) if x else _reals(None, 0)


@lru_cache(maxsize=1024)
def _reals(dtype: str | None, stride: int) -> Struct:
    return Struct("Reals", int64s(type=_REAL_TYPES.index(dtype), stride=stride), header="vectors.h")


@lru_cache(maxsize=1024)
def errors(op: str | None, **operands: str) -> Struct:
    """The error flag. Each keyword is the enumerator by which the kernel reports that operand.

    Without an op the flag is null, for a launch that has nothing to check.
    """
    address, code = error_flag(op, *operands.values()) if op else (Constant(0), Constant(0))
    fields = {"address": address, "first_code": code}
    return Struct("ErrorFlag", fields, header="error_flag.h", enumerators=tuple(operands))


def batch(count: int, sizes: Sequence[int], rank: int) -> Struct:
    """The sizes are padded with ones to the rank, which is at least 1."""
    rank = max(rank, 1)
    return _batch(rank).holding(count, *(*sizes, *[1] * rank)[:rank])


@cache
def _batch(rank: int) -> Struct:
    sizes: list[Argument] = [Constant(1)] * rank
    return Struct(f"Batch<{rank}>", {"count": Constant(1), "sizes": sizes}, header="batch.h")


def strides(x: Matrices | None, rank: int, is_lazy: bool = False) -> Struct:
    """Padded with zeros to the rank. If `is_lazy`, a lazy array is read at its real strides."""
    own = (x.row_stride, x.column_stride, *x.batch_strides) if x else ()
    return _strides(own, max(rank, 1), x.name if x and is_lazy else None)


# A new row count or batch length mostly comes with the same strides.
@traceable_cache(maxsize=1024)
def _strides(own: tuple[int, ...], rank: int, lazy: str | None) -> Struct:
    steps: list[Argument] = [
        Constant(step) if lazy is None else Stride(lazy, step)
        for step in (*own, *[0] * (2 + rank - len(own)))
    ]
    fields = {"row": steps[0], "column": steps[1]}
    return Struct(f"Strides<{rank}>", {**fields, "batch": steps[2:]}, header="batch.h")
