"""The fields that kernels' argument structs are built from."""

from collections.abc import Container, Iterable, Sequence
from functools import lru_cache

from glasshost.arrays.layout import Layout
from glasshost.core.kernel import Argument, Constant, Stride, Value, error_flag
from glasshost.core.matrices import Matrices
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
    return {name: Constant(int(value), "int32") for name, value in values.items()}


def int64s(**values: int) -> dict[str, Argument]:
    return {name: Constant(int(value)) for name, value in values.items()}


def strides_of(x: Layout | None, rank: int) -> tuple[int, ...]:
    """With 0 for an axis of size 1, and for the leading axes that it lacks."""
    own = [0 if n == 1 else step for n, step in zip(x.shape, x.strides, strict=True)] if x else []
    return (*[0] * (rank - len(own)), *own)


def head_strides(
    x: Layout | None,
    axes: Sequence[str] = ("outer", "token", "head", "element"),
    lazy: str | None = None,
) -> Struct:
    """`axes` is the array's order. `lazy` names an operand that is read at its real strides."""
    steps = dict(zip(axes, strides_of(x, 4), strict=True))
    fields = {
        axis: Stride(lazy, steps[axis]) if lazy else Constant(steps[axis])
        for axis in ("outer", "token", "head", "element")
    }
    return Struct("HeadStrides", fields, header="vectors.h")


def indices(x: Layout | None) -> Struct:
    words = x.itemsize // 4 if x else 0
    row, column, *_ = (*strides_of(x, len(x.shape) if x else 0), 0, 0)
    fields = int64s(words=words, row_stride=row * words, column_stride=column * words)
    return Struct("Indices", fields, header="vectors.h")


def reals(x: Layout | None) -> Struct:
    fields = int64s(type=_REAL_TYPES.index(x.dtype if x else None), stride=strides_of(x, 1)[-1])
    return Struct("Reals", fields, header="vectors.h")


def errors(op: str | None, **operands: str) -> Struct:
    """The error flag. Each keyword is the enumerator by which the kernel reports that operand.

    Without an op the flag is null, for a launch that has nothing to check.
    """
    address, code = error_flag(op, *operands.values()) if op else (Constant(0), Constant(0))
    fields = {"address": address, "first_code": code}
    return Struct("ErrorFlag", fields, header="error_flag.h", enumerators=tuple(operands))


def batch(count: int, sizes: Sequence[int], rank: int) -> Struct:
    """The sizes are padded with ones to the rank, which is at least 1."""
    return _batch(count, tuple(sizes), max(rank, 1))


@lru_cache(maxsize=256)
def _batch(count: int, sizes: tuple[int, ...], rank: int) -> Struct:
    padded: list[Argument] = [Constant(n) for n in (*sizes, *[1] * rank)[:rank]]
    return Struct(f"Batch<{rank}>", {"count": Constant(count), "sizes": padded}, header="batch.h")


def strides(x: Matrices | None, rank: int, is_lazy: bool = False) -> Struct:
    """Padded with zeros to the rank. If `is_lazy`, a lazy array is read at its real strides."""
    own = (x.row_stride, x.column_stride, *x.batch_strides) if x else ()
    return _strides(own, max(rank, 1), x.name if x and is_lazy else None)


# A new row count or batch length mostly comes with the same strides.
@lru_cache(maxsize=1024)
def _strides(own: tuple[int, ...], rank: int, lazy: str | None) -> Struct:
    steps: list[Argument] = [
        Constant(step) if lazy is None else Stride(lazy, step)
        for step in (*own, *[0] * (2 + rank - len(own)))
    ]
    fields = {"row": steps[0], "column": steps[1]}
    return Struct(f"Strides<{rank}>", {**fields, "batch": steps[2:]}, header="batch.h")
