"""What a fused function sees in place of an array, while it is traced.

It holds an array of references into the graph. Indexing and assignment are NumPy's own operations
on that array, so views alias as they do in NumPy. All else goes by name to a rule.
"""

import operator
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasshost.core.checks import real_number
from glasshost.errors import OpError
from glasshost.ops.fuse.advice import FOR_TABLES
from glasshost.ops.fuse.calls import (
    RULES,
    Rule,
    StandIn,
    call,
    constant_values,
    has_stand_in,
    replaced,
)
from glasshost.ops.fuse.tracer import Category, Tracer, UntraceableError, current
from glasshost.ops.linalg.graph import Refs

_NO_BRANCH = (
    "`if`, `while`, `and`, `or`, `not`, `min` and `max` cannot test a value that depends on the "
    "arguments; write np.where(condition, a, b), `&`, `|`, `~`, np.minimum or np.maximum"
)
_NO_NUMBER = (
    "a traced value is no Python number; write np.sin(x) for math.sin(x), leave out float() and "
    "np.float64(), and assign only into arrays that np.array, np.zeros or the like made in this "
    "function, such as np.array(C) in place of C.copy()"
)
_NO_INTEGER = (
    "a traced value cannot become an integer, be a count, or go into an array of integers; write "
    "np.floor(x) for int(x), keep counts out of the arguments, and make arrays with dtype=float; "
    + FOR_TABLES
)
_NO_ARRAY = (
    "a traced value has no elements for code that cannot be traced, such as SciPy's, or for an "
    "index; use NumPy's or torch's functions, and wrap a list of traced values in np.array. Leave "
    "out np.float64(). For an outside array C, write C @ x for C.dot(x), and np.array(C) for a "
    "C.copy() that you assign to"
)
_NO_INDEX = (
    f"an index or a mask cannot be a traced value; write np.where(condition, a, b), or {FOR_TABLES}"
)
_CATEGORIES = {
    "b": Category.BOOL,
    "i": Category.INTEGER,
    "u": Category.INTEGER,
    "f": Category.REAL,
}


class _Size(int):
    """NumPy's `x.size`, and torch's `x.size()`."""

    shape: tuple[int, ...]

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


class Traced(StandIn):
    __hash__ = None  # type: ignore[assignment]

    # Constants are made on the host, wherever the arguments are.
    device = "cpu"

    def __init__(self, refs: Any, category: Category = Category.REAL) -> None:
        self.refs: Refs = np.asarray(refs)
        self.category = category
        self.tracer: Tracer = current()
        # With no axes it stands for a NumPy scalar, unless it is a 0-d array or a Python number.
        self.is_array = self.is_number = False
        self.tracer.made.append(weakref.ref(self))

    @property
    def stands_for(self) -> type:
        """The type that the undecorated function would have here."""
        if self.is_number:
            return (bool, int, float)[self.category]
        torch, origin = sys.modules.get("torch"), (self.refs < 0).all() and self.origin
        if torch and (origin.is_tensor if origin else self.tracer.follows_torch):
            return torch.Tensor  # type: ignore[no-any-return]
        if self.ndim or self.is_array:
            return np.ndarray
        is_wide = self.category is Category.REAL and self.tracer.is_uniform(self.refs)
        return np.float64 if is_wide else self.numpy_dtype.type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this, and so does `np.isscalar`.

        torch's C++ trusts the answer, and would read this object's memory as a tensor's. So the
        question for a tensor is answered in makers.py.
        """
        return Traced if (kind := self.stands_for).__module__ == "torch" else kind

    @property
    def is_bool(self) -> bool:
        return self.category is Category.BOOL

    @property
    def shape(self) -> tuple[int, ...]:
        return self.refs.shape

    @property
    def ndim(self) -> int:
        return self.refs.ndim

    @property
    def size(self) -> _Size:
        size = _Size(self.refs.size)
        size.shape = self.shape
        return size

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype((bool, np.int64, self.tracer.dtype)[self.category])

    @property
    def dtype(self) -> Any:
        own, torch = self.numpy_dtype, sys.modules.get("torch")
        return getattr(torch, own.name) if torch and self.tracer.follows_torch else own

    @property
    def T(self) -> Any:
        return call("numpy", "transpose", np.transpose, self)

    @property
    def mT(self) -> Any:
        return call("numpy", "swapaxes", np.swapaxes, self, -1, -2)

    def plain(self, otherwise: str = _NO_ARRAY, dtype: Any = None) -> NDArray[Any]:
        """Its values, if they are constants. They are read-only, since a write would be lost."""
        if (values := self.tracer.builder.values(self.refs)) is None:
            raise UntraceableError(otherwise)
        made = values.astype(dtype or (bool, np.int64, np.float64)[self.category])
        made.flags.writeable = False
        self.tracer.aliases.note(self.refs, made)
        return made

    @classmethod
    def of(cls, value: Any) -> Any:
        """An operand of any kind, as a value of this thread's trace."""
        tracer = current()
        if isinstance(value, cls):
            if value.tracer is tracer:
                return value
            value = value.plain(
                "a traced value was kept from another trace; pass it as an argument"
            )
        if isinstance(value, list | tuple) and has_stand_in(value):
            parts = [*map(cls.of, value)]
            if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
                raise UntraceableError(f"a list has items of unequal shapes, {[*shapes]}")
            return cls(np.array([x.refs for x in parts]), promoted(*parts))
        values = constant_values(value)
        return cls(tracer.constant(values), _CATEGORIES[values.dtype.kind])

    def __getitem__(self, index: Any) -> Any:
        return call("operator", "getitem", operator.getitem, self, _plain_index(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        call("operator", "setitem", None, self, _plain_index(index), value)

    def __len__(self) -> int:
        return len(self.refs)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.plain(_NO_BRANCH))

    def __float__(self) -> float:
        if sys._getframe(1).f_code is real_number.__code__ and (self.refs >= 0).any():
            # `run` tries an op's scalars before it sees a traced operand. That refuses nothing.
            raise OpError("a traced value can be an op's scalar only beside a traced operand")
        return float(self.plain(_NO_NUMBER))

    def __int__(self) -> int:
        return int(self.plain(_NO_INTEGER))

    def __index__(self) -> int:
        return operator.index(self.plain(_NO_INTEGER))

    def __round__(self, ndigits: int | None = None) -> Any:
        if (self.refs < 0).all():
            return round(float(self), ndigits)
        made = call("numpy", "round", None, self, ndigits or 0)
        made.is_number = self.is_number
        return made

    def __format__(self, spec: str) -> str:
        return format(self.plain(_NO_NUMBER), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __getattr__(self, name: str) -> Any:
        real = None if name.startswith("_") else getattr(np.ndarray, name, None)
        if name in RULES["method"] or callable(real):
            self.tracer.follows_torch |= real is None
            return partial(call, "method", name, real, self)
        if real is not None:
            return getattr(self.plain(f".{name} cannot be traced"), name)
        raise AttributeError(f".{name} cannot be traced; docs/fuse.md lists what can", name=name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.plain().astype(dtype or self.plain().dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        out = keywords.pop("out", None)
        result = call("numpy", name, getattr(ufunc, method), *inputs, **keywords)
        return result if out is None else call("operator", "store", None, *out, result)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return call("numpy", name, function, *arguments, **keywords)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return RULES["operator"]["namespace"]()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is sys.modules["torch"].Tensor.where:  # It takes its condition second.
            return call("method", "where", None, *arguments, **keywords or {})
        return call("torch", function.__name__, function, *arguments, **keywords or {})

    def __glasshost_run__(self, op: Any, **keywords: Any) -> Any:
        """`run` calls this for an op that has a traced operand."""
        given = {name: x for name, x in keywords.items() if x is not None}
        return call("op", type(op).__name__, None, op, **given)


lift = Traced.of
# Assigning to `__class__` would find the property.
set_class = vars(object)["__class__"].__set__


def promoted(*values: Traced) -> Category:
    return max((x.category for x in values), default=Category.REAL)


def as_number(x: Any) -> Any:
    """A view in which True is 1."""
    x = lift(x)
    return Traced(x.refs, max(x.category, Category.INTEGER))


def is_number(x: Any) -> bool:
    """Whether the undecorated function would have a Python number here."""
    return x.is_number if isinstance(x, Traced) else type(x) in (bool, int, float)


def _plain_index(index: Any) -> Any:
    return replaced(index, lambda x: x.plain(_NO_INDEX))


def _define_operators() -> None:
    def forward(name: str) -> Rule:
        def operate(*operands: Any) -> Any:
            are_numbers = all(map(is_number, operands))
            if are_numbers and name not in ("and", "or", "xor"):  # In Python, True + True is 2.
                operands = tuple(as_number(x) for x in operands)
            result = call("operator", name, getattr(operator, f"__{name}__"), *operands)
            if are_numbers and isinstance(result, Traced):
                result.is_number = True
            return result

        return operate

    def reflected(name: str) -> Rule:
        return lambda x, y: forward(name)(y, x)

    def in_place(name: str) -> Rule:
        def update(x: Traced, y: Any) -> Any:
            result = forward(name)(x, y)
            # A NumPy scalar or a Python number cannot change, but a 0-d tensor can.
            is_array = x.ndim or x.is_array or (x.tracer.follows_torch and not x.is_number)
            return call("operator", "store", None, x, result) if is_array else result

        return update

    for name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Traced, f"__{name}__", forward(name))
    arithmetic = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
    for name in (*arithmetic, "and", "or", "xor"):
        for prefix, make in (("", forward), ("r", reflected), ("i", in_place)):
            setattr(Traced, f"__{prefix}{name}__", make(name))


_define_operators()
