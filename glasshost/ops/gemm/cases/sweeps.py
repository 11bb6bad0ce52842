"""Each rule for dense products, over the sizes, types and layouts that reach different kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np

from glasshost.arrays.dtypes import FLOATS, numpy_dtype
from glasshost.dispatch import options
from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.verify.layouts import LAYOUTS, batch_innermost, misaligned, transposed
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial


class Size(NamedTuple):
    """A Gemv has no `n`."""

    batch: tuple[int, ...]
    m: int
    n: int | None
    k: int

    @property
    def result(self) -> tuple[int, ...]:
        return (*self.batch, self.m) if self.n is None else (*self.batch, self.m, self.n)

    def op(
        self, make: Callable[[tuple[int, ...], str], Values], dtype: str, **rest: Any
    ) -> Gemm | Gemv:
        a = make((*self.batch, self.m, self.k), dtype)
        if self.n is None:
            return Gemv(a, make((*self.batch, self.k), dtype), **rest)
        return Gemm(a, make((*self.batch, self.k, self.n), dtype), **rest)

    def __str__(self) -> str:
        sides = f"gemv {self.m}x{self.k}" if self.n is None else f"gemm {self.m}x{self.n}x{self.k}"
        return f"{sides} batch {'x'.join(map(str, self.batch))}" if self.batch else sides


# One size for each kind of kernel. The batches end in a block that is only partly full.
TINY = Size((301,), 6, 8, 4)
SMALL = Size((7,), 32, 40, 24)
LARGE = Size((2,), 72, 80, 136)
LONG_GEMV = Size((3,), 70, None, 264)
KINDS = (TINY, SMALL, LARGE, LONG_GEMV)

_SIZES = (
    Size((261,), 3, 3, 3),
    Size((133,), 6, 6, 6),
    Size((19,), 14, 7, 14),
    Size((5,), 31, 33, 17),
    Size((3,), 64, 64, 64),
    Size((), 65, 66, 67),
    Size((), 136, 128, 520),
    Size((261,), 7, None, 7),
    Size((), 130, None, 1027),
)
_MORE_SIZES = (
    Size((), 1, 1, 1),
    Size((300,), 1, 1, 1),
    Size((), 17, 24, 40),
    Size((9,), 1, 64, 3),
    Size((9,), 64, 2, 1),
    Size((9,), 2, 3, 64),
    Size((21,), 16, 16, 16),
    Size((3,), 63, 62, 61),
    Size((3,), 48, 50, 34),
    Size((3,), 47, 49, 35),
    Size((), 1, 200, 300),
    Size((), 300, 1, 200),
    Size((), 16, 24, 8200),
    Size((11,), 64, None, 64),
    Size((), 1, None, 9001),
    Size((), 1030, None, 2),
)
_ONE_LONG_SIDE = (
    (Size((), 1204, 3, 3), "float32"),
    (Size((3,), 301, 2, 7), "bfloat16"),
    (Size((2,), 3, 530, 4), "float32"),
    (Size((19,), 6, 6, 201), "float64"),
)
# A block takes a panel of rows, and the last two panels overlap.
_PANELS = Size((3,), 111, 70, 67)
# More tiles than cores, with an edge on every side.
_MANY_TILES = Size((2,), 1096, 2120, 200)
_HUGE_SIZES = (
    Size((), 1024, 1032, 2048),
    Size((), 1283, 1301, 1299),
    Size((), 64, 64, 70000),
    Size((), 8, 4096, 4096),
    Size((70001,), 2, 2, 65),
    Size((), 4096, None, 4096),
)


def _sums(trial: Trial, size: Size, dtype: str) -> None:
    trial.check(size.op(trial.normal, dtype))
    trial.check(size.op(trial.integers, dtype), exact=True)


def _rounds_once(trial: Trial, size: Size, dtype: str) -> None:
    """The sums need more bits than the result has, so a second rounding would show."""
    c, bias = trial.integers(size.result, dtype), trial.integers(size.result[-1:], dtype)
    for rest in (
        {"bias": bias},
        {"c": c, "bias": bias, "alpha": 3, "beta": 5, "activation": "relu"},
    ):
        op = size.op(lambda shape, dtype: abs(trial.integers(shape, dtype)) * 3, dtype, **rest)
        trial.check(
            op.replacing(
                {"a": op.a.astype(numpy_dtype(dtype)), "b": op.b.astype(numpy_dtype(dtype))}
            ),
            exact=True,
        )


def _laid_out(trial: Trial, size: Size, dtype: str, layout: Callable[[Values], Values]) -> None:
    c, bias = trial.integers(size.result, dtype), trial.integers(size.result[-1:], dtype)
    op = size.op(trial.integers, dtype, c=c, bias=bias, out=np.full_like(c, np.nan))
    if layout is misaligned:
        trial.check(op, exact=True)  # So that there is an aligned kernel to be wrongly reused.
    trial.check(op.replacing({name: layout(x) for name, x in op.arrays().items()}), exact=True)


def _one_transposed(trial: Trial, size: Size, dtype: str, name: str) -> None:
    op = size.op(trial.integers, dtype, c=trial.integers(size.result, dtype))
    trial.check(op.replacing({name: transposed(op.arrays()[name])}), exact=True)


def _one_interleaved(trial: Trial, size: Size, dtype: str, name: str) -> None:
    c = trial.integers(size.result, dtype)
    op = size.op(trial.integers, dtype, c=c, out=np.full_like(c, np.nan))
    trial.check(op.replacing({name: batch_innermost(op.arrays()[name])}), exact=True)


def _whole_range_of_gelu(trial: Trial) -> None:
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, 1e30, np.inf, np.nan]])
    trial.check(Gemv(x.astype("float32")[:, None], np.ones(1, "float32"), activation="gelu"))


def _activated(trial: Trial, size: Size, dtype: str, activation: str | Clamp) -> None:
    c, bias = trial.normal(size.result, dtype), trial.normal(size.result[-1:], dtype)
    scale = size.k**-0.5  # The activations bend near zero.
    trial.check(
        size.op(trial.normal, dtype, c=c, bias=bias, alpha=scale, beta=-0.7, activation=activation)
    )


def _mixed_types(trial: Trial, size: Size, dtype: str, result: str, extras: str) -> None:
    c, bias = trial.normal(size.result, extras), trial.normal(size.result[-1:], extras)
    trial.check(size.op(trial.normal, dtype, c=c, bias=bias, out_dtype=result))


def _broadcast(trial: Trial, size: Size, dtype: str) -> None:
    op = size._replace(batch=(3, 2)).op(trial.integers, dtype)
    c = trial.integers((2, *size.result[len(size.batch) : -1], 1), dtype)
    trial.check(op.replacing({"a": op.a[:, :1], "b": op.b[0], "c": c}), exact=True)
    trial.check(op.replacing({"b": op.b[0, 0], "c": trial.integers((), dtype)}), exact=True)


def _in_place(trial: Trial, size: Size, dtype: str) -> None:
    c = trial.integers(size.result, dtype)
    trial.check(size.op(trial.integers, dtype, c=c, out=c), exact=True)


def _odd_rows(trial: Trial) -> None:
    """As a language model's last layer: the inputs are aligned, and the result is not."""
    op = Size((), 600, 8003, 136).op(trial.integers, "bfloat16")
    for op.bias in (None, trial.integers((8003,), "bfloat16")):
        trial.check(op.replacing({"b": transposed(op.b)}), exact=True)


def _special_values(trial: Trial, size: Size, dtype: str) -> None:
    op = size.op(trial.integers, dtype)
    op.a[0, 1, 2], op.a[-1, -1, -1], op.b[-1, 0] = np.nan, np.inf, -np.inf
    trial.check(op, exact=True)
    for activation in ("relu", Clamp(-1, 2)):
        trial.check(op.replacing({"activation": activation}))
    op.alpha = 0.0  # BLAS skips the product then, but 0 x NaN is NaN.
    trial.check(op, exact=True)


def _batch_invariant(
    trial: Trial, n: int | None, k: int, dtype: str, heights: tuple[int, ...]
) -> None:
    tallest = Size((3,), max(heights), n, k).op(trial.normal, dtype, activation="swish")
    a, b = tallest.a, tallest.b
    with options(batch_invariant=True):
        rows = [trial.check(tallest)[1, 0]]
        rows += [
            trial.check(tallest.replacing({"a": a[1, :m].copy(), "b": b[1]}))[0] for m in heights
        ]
        rows.append(trial.check(tallest.replacing({"a": misaligned(a[1, :1]), "b": b[1]}))[0])
    if len({row.tobytes() for row in rows}) > 1:
        raise Mismatch("a row's bits depend on the rows and problems beside it")


def _invariant_sums(trial: Trial, dtype: str) -> None:
    """Few rows and many may run on different units. A float32 result hides none of their bits."""
    op = Size((), 1100, 1032, 1000).op(trial.normal, dtype, out_dtype="float32")
    # Terms of many sizes, down to float16's subnormals.
    op.a = (op.a * np.exp2(np.arange(1000) * 7 % 19 - 16.0)).astype(op.a.dtype)
    with options(batch_invariant=True):
        tall = trial.check(op)
        for m in (1, 17, 100):
            if trial.check(op.replacing({"a": op.a[:m].copy()})).tobytes() != tall[:m].tobytes():
                raise Mismatch("a row's bits depend on the number of rows")


def _invariant_zero(trial: Trial) -> None:
    """Every product underflows to -0, and a kernel that pads k would make that +0."""
    a, b = np.full((65, 3), 1e-30, np.float32), np.full((3, 4), -1e-30, np.float32)
    with options(batch_invariant=True):
        if len({trial.check(Gemm(a[:m], b))[0].tobytes() for m in (1, 65)}) > 1:
            raise Mismatch("the sign of a zero depends on the number of rows")


def dense_sweeps() -> Iterator[Case]:
    def case(title: str, check: Callable[..., None], size: Size, dtype: str, **rest: Any) -> Case:
        bound = partial(check, size=size, dtype=dtype, **rest)
        return Case(f"{title}: {size} {dtype}", bound, huge=size in (*_HUGE_SIZES, _MANY_TILES))

    # Five long, against four kinds of size, so that every kind meets every type.
    dtypes = cycle((*FLOATS, "float32"))
    for size, dtype in (
        *product(_SIZES, FLOATS),
        *zip(_MORE_SIZES, dtypes, strict=False),
        *_ONE_LONG_SIDE,
    ):
        yield case("sums", _sums, size, dtype)
    for size, dtype in product(_HUGE_SIZES, ("float32", "bfloat16")):
        yield case("sums", _sums, size, dtype)
    # Here cuBLASDx orders its warps in two ways, and a square would not tell them apart.
    for size in (Size((5,), 48, 32, 32), Size((3,), 64, 32, 32)):
        yield case("sums", _sums, size, "float64")
    for size in (
        SMALL,
        LARGE,
        LONG_GEMV,
        Size((), 1, 200, 300),
        Size((), 65, 66, 67),
        *_HUGE_SIZES,
    ):
        yield case("one rounding", _rounds_once, size, "bfloat16")
    for (name, layout), size in product(LAYOUTS.items(), KINDS):
        yield case(name, _laid_out, size, next(dtypes), layout=layout)
    for name, size in product("abc", (TINY, SMALL, LARGE)):
        yield case(f"{name} transposed", _one_transposed, size, next(dtypes), name=name)
    for name in ("a", "out"):
        size = Size((70,), 12, 9, 5)
        yield case(f"{name} interleaved", _one_interleaved, size, "float32", name=name)
    for size, dtype in ((_PANELS, "float32"), (Size((2,), 3, 530, 4), "float32")):
        yield case("gelu", _activated, size, dtype, activation="gelu")
    for dtype in ("float32", "bfloat16"):
        yield case("out is c", _in_place, _PANELS, dtype)
    yield Case("gelu over its whole range", _whole_range_of_gelu)
    for activation, size in product(
        ("relu", "gelu", "gelu_tanh", "swish", Clamp(-0.5, 1.25)), KINDS
    ):
        yield case(str(activation), _activated, size, next(dtypes), activation=activation)
    for dtype in FLOATS:
        yield case(
            "gelu_tanh, unbatched",
            _activated,
            LARGE._replace(batch=()),
            dtype,
            activation="gelu_tanh",
        )
    for (dtype, result, extras), size in product(_MIXED_TYPES, (TINY, LARGE)):
        yield case(
            f"{extras} added, {result} out", _mixed_types, size, dtype, result=result, extras=extras
        )
    for (title, check), size in product(_ON_EVERY_KIND.items(), KINDS):
        yield case(title, check, size, next(dtypes))
    for name, dtype in zip("ab", ("float16", "bfloat16"), strict=True):
        yield case(f"{name} transposed", _one_transposed, _MANY_TILES, dtype, name=name)
    yield case("swish", _activated, _MANY_TILES, "bfloat16", activation="swish")
    yield case("out is c", _in_place, _MANY_TILES, "float16")
    yield Case("rows of odd length: bfloat16", _odd_rows, huge=True)
    yield Case("batch invariant: the sign of zero", _invariant_zero)
    for n, k, dtype, heights in _INVARIANT:
        check = partial(_batch_invariant, n=n, k=k, dtype=dtype, heights=heights)
        yield Case(f"batch invariant: {Size((), max(heights), n, k)} {dtype}", check)
    for dtype in ("float16", "bfloat16"):
        yield Case(
            f"batch invariant: many tiles, {dtype}", partial(_invariant_sums, dtype=dtype), True
        )


# The inputs' type, the result's, and that of c and bias.
_MIXED_TYPES = (
    ("bfloat16", "float32", "float32"),
    ("float16", "float16", "float32"),
    ("float16", "bfloat16", "float16"),
    ("float32", "float64", "float64"),
    ("float64", "bfloat16", "float32"),
)
_ON_EVERY_KIND = {"broadcast": _broadcast, "out is c": _in_place, "NaN and Inf": _special_values}
_INVARIANT = (
    (40, 48, "bfloat16", (1, 17, 64, 512)),
    (40, 48, "float32", (1, 17, 512)),
    (72, 200, "bfloat16", (1, 17, 512)),
    (72, 100, "float32", (1, 17, 200)),
    (8, 6, "float64", (1, 6, 100)),
    (None, 48, "float32", (1, 17, 512)),
    (None, 1000, "float32", (1, 17, 512)),
)
