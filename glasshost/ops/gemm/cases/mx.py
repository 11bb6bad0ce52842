"""The cases of products with MX operands.

Each format, type, order and epilogue costs a compile, so the small cases share as many as they can.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.dispatch import options
from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.gemm.op import Gemm
from glasshost.ops.quantize.cases.operands import NAN, ONE, Storage, random_mx
from glasshost.ops.quantize.formats import BLOCK, FORMATS
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.quantize.reference import code_values
from glasshost.verify.layouts import LAYOUTS, every_other, misaligned, transposed
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial, guarded

FP4, E4M3, E5M2 = Storage("e2m1"), Storage("e4m3"), Storage("e5m2")
WORDS = Storage("e2m1", "uint32")
_TYPES = ("bfloat16", "float16", "float32")

# Makes a plain product, given a function from a shape to values.
Build = Callable[[Callable[..., Values]], Any]
_Layouts = Mapping[str, Callable[[Values], Values]]


def across(storage: Storage) -> Storage:
    return storage._replace(along_blocks=False)


class MxSweep(NamedTuple):
    title: str
    # Makes the plain product, whose factors are then replaced.
    build: Build
    # A type, or how the factor is kept.
    a: str | Storage
    b: str | Storage
    # By operand. One for "a_out" or "b_out" has that factor materialised.
    layouts: _Layouts = {}
    huge: bool = False
    op: str = "gemm"

    def case(self) -> Case:
        kind = "" if self.op == "gemm" else self.op.replace("_gemm", ", ")
        return Case(f"mx {kind}{self.title}: {self.a} by {self.b}", self.check, self.huge, self.op)

    def check(self, trial: Trial) -> None:
        dtype = next((x for x in (self.a, self.b) if isinstance(x, str)), "float32")
        for make, coarse in ((trial.normal, False), (trial.integers, True)):
            op = self.build(partial(make, dtype=dtype))
            for name, storage, axis in zip(op.operands, (self.a, self.b), (-1, -2), strict=False):
                if isinstance(storage, Storage):
                    plain = getattr(op, name)
                    setattr(op, name, x := random_mx(trial, storage, plain, axis, coarse=coarse))
                    if f"{name}_out" in self.layouts:
                        x.out = guarded(plain)
            op = op.replacing({name: x(op.operand(name)) for name, x in self.layouts.items()})
            trial.check(op, exact=coarse and op.activation not in ("gelu", "gelu_tanh", "swish"))


def dense_build(
    m: int,
    n: int,
    k: int,
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ()),
    *,
    epilogue: str | Clamp | None = None,
    **rest: Any,
) -> tuple[str, Build]:
    def build(make: Callable[..., Values]) -> Gemm:
        op = Gemm(make((*batches[0], m, k)), make((*batches[1], k, n)), **rest)
        if epilogue:
            op.c, op.bias, op.activation = make((m, n)), make((n,)), epilogue
            op.alpha, op.beta = 0.25, 3.0
        return op

    batch = " batches {} and {}".format(*batches) if any(batches) else ""
    extras = [*([str(epilogue)] if epilogue else []), *(f"to {x}" for x in rest.values())]
    return ", ".join([f"{m}x{n}x{k}{batch}", *extras]), build


def _small_sweeps() -> Iterator[MxSweep]:
    yield MxSweep(*dense_build(1, 24, 2880), "bfloat16", FP4)
    yield MxSweep(*dense_build(16, 40, 96), "float16", E4M3)
    yield MxSweep(*dense_build(33, 37, 96), "bfloat16", WORDS)
    yield MxSweep(*dense_build(131, 70, 160), "bfloat16", FP4)
    yield MxSweep(*dense_build(33, 24, 32), "float32", across(E5M2))
    yield MxSweep(*dense_build(40, 3, 96, ((2, 1), (3,)), epilogue="relu"), FP4, "float16")
    yield MxSweep(*dense_build(35, 40, 288), E5M2, FP4)
    # The two layouts of amd.hipblaslt_mx.
    typed = Storage("e4m3", "typed")
    yield MxSweep(*dense_build(32, 48, 256, out_dtype="bfloat16"), typed, typed)
    yield MxSweep(*dense_build(48, 16, 256), across(E4M3), across(E5M2))
    awkward = {"a": transposed, "b": misaligned, "b_scales": every_other}
    yield MxSweep("awkward layouts", dense_build(9, 21, 64)[1], "bfloat16", FP4, awkward)
    both: _Layouts = {"a_out": np.copy, "b_out": transposed}
    yield MxSweep("materialised", dense_build(16, 32, 128)[1], E4M3, E4M3, both)


def _huge_sweeps() -> Iterator[MxSweep]:
    formats = FP4, E4M3, E5M2
    for (storage, dtype), m in product(product(formats, _TYPES), (1, 16, 33, 300)):
        yield MxSweep(*dense_build(m, 203, 2880), dtype, storage)
    for a, b in product(formats, repeat=2):
        yield MxSweep(*dense_build(200, 136, 1056), a, b)
    for storage, m in product(formats, (2, 150)):
        yield MxSweep(*dense_build(m, 136, 96), "bfloat16", across(storage))
        yield MxSweep(*dense_build(m, 77, 2880), "float16", storage._replace(items="uint32"))
        yield MxSweep(*dense_build(203, m, 2880), storage, "bfloat16")
    for storage, m in product((Storage("e4m3fnuz"), Storage("e5m2fnuz")), (1, 140)):
        yield MxSweep(*dense_build(m, 72, 160), "bfloat16", storage)
    for dtype in _TYPES:
        yield MxSweep(*dense_build(256, 272, 512, out_dtype=dtype), E5M2, E4M3)
        yield MxSweep(*dense_build(256, 272, 512, out_dtype=dtype), across(E4M3), across(E4M3))
    for batches, m in product((((5,), ()), ((), (5,)), ((2, 3), (2, 3))), (1, 70)):
        yield MxSweep(*dense_build(m, 72, 96, batches), "bfloat16", FP4)
        yield MxSweep(*dense_build(m, 72, 96, batches), E4M3, FP4)
    activations: tuple[str | Clamp, ...] = "gelu", "swish", Clamp(-7, 7)
    for activation, m in product(activations, (4, 260)):
        yield MxSweep(*dense_build(m, 136, 2880, epilogue=activation), "bfloat16", FP4)
    for (title, layout), m in product(LAYOUTS.items(), (3, 140)):
        every = dict.fromkeys(("a", "b", "b_scales"), layout)
        yield MxSweep(f"{m} rows, {title}", dense_build(m, 50, 160)[1], "bfloat16", E4M3, every)
    for storage in (FP4, E4M3):
        yield MxSweep(*dense_build(1024, 1024, 1024), "bfloat16", storage)
    yield MxSweep(*dense_build(1024, 1024, 1024), E4M3, E4M3)
    # A few rows, and enough columns for every core.
    for m, n, k in ((16, 6100, 1088), (7, 8000, 576), (9, 15003, 320)):
        yield MxSweep(*dense_build(m, n, k), "bfloat16", FP4)
    yield MxSweep(*dense_build(13, 4100, 1088), E4M3, E4M3)
    written = {"b_out": every_other}
    yield MxSweep("materialised", dense_build(5, 40, 96, ((), (3,)))[1], "float16", FP4, written)
    yield MxSweep("materialised, no rows", dense_build(0, 40, 96)[1], "float16", FP4, written)


def _ones(*shape: int) -> Values:
    return np.ones(shape, numpy_dtype("bfloat16"))


def _constant(trial: Trial, m: int, depths: tuple[int, ...]) -> None:
    for k in depths:
        elements, scales = (
            np.full((24, k // 2), 0x22, "uint8"),
            np.full((24, k // 32), ONE, "uint8"),
        )
        trial.check(Gemm(_ones(m, k), Dequantize(elements.T, scales.T, "e2m1")), equals=k)


def _nan_scale(trial: Trial) -> None:
    codes = np.full((3, BLOCK), E4M3.code_of(1))
    b = E4M3.holding(codes[:1], np.array([[ONE]]), 0)
    codes[2] = 0
    a = E4M3.holding(codes, np.array([[134], [NAN], [NAN]]))
    trial.check(Gemm(a, b), equals=[[4096], [np.nan], [np.nan]])


def _whole_range(trial: Trial, storage: Storage, m: int) -> None:
    """One element a column: each code, then each scale, with codes that keep the value normal."""
    every, count, k = np.arange(256), len(code_values(storage.format)), 2 * BLOCK
    scaled = np.where(every < ONE, storage.code_of(4), storage.code_of(1))
    codes = np.zeros((count + 256, k), int)
    codes[np.arange(len(codes)), np.arange(len(codes)) % k] = [*range(count), *scaled]
    b = storage.holding(codes, np.array([*[ONE] * count, *every])[:, None].repeat(2, 1), 0)
    trial.check(Gemm(_ones(m, k), b), exact=True)


def _nothing(trial: Trial) -> None:
    for m, n, k in ((0, 8, 32), (3, 0, 32), (3, 8, 0)):
        trial.check(Gemm(_ones(m, k), random_mx(trial, FP4, np.ones((k, n)), -2)), equals=0)


def _invariance(trial: Trial) -> None:
    a, b = trial.normal((512, 2880), "bfloat16"), random_mx(trial, FP4, np.ones((2880, 72)), -2)
    with options(batch_invariant=True):
        rows = {trial.check(Gemm(a[:m], b, out_dtype="float32"))[0].tobytes() for m in (1, 17, 512)}
    if len(rows) > 1:
        raise Mismatch("a row's bits depend on how many rows there are")


def _same_sign(trial: Trial, m: int, a: str | Storage, b: Storage) -> None:
    """Rounding errors pile up here and do not cancel. A float32 result hides none of them."""
    k = 9984

    def positive(storage: Storage, lines: int, axis: int) -> Dequantize:
        values = code_values(storage.format)
        codes = trial.choice(np.flatnonzero((values > 0.25) & (values < 16)), (lines, k))
        scales = trial.choice(np.arange(ONE - 3, ONE + 3), (lines, k // BLOCK))
        return storage.holding(codes, scales, axis)

    left = trial.positive((m, k), a) if isinstance(a, str) else positive(a, m, -1)
    trial.check(Gemm(left, positive(b, 128, -2), out_dtype="float32"))


def mx_product_cases() -> Iterator[Case]:
    yield Case("mx bytes 0x22 sum to K, one row", partial(_constant, m=1, depths=(32, 96, 2880)))
    many = partial(_constant, m=32769, depths=(32, 96, 2880))
    yield Case("mx bytes 0x22 sum to K, 32769 rows", many, huge=True)
    yield Case("mx a NaN scale, even on zeros", _nan_scale)
    for format, m in product((*FORMATS, "e4m3fnuz"), (1, 40)):
        check = partial(_whole_range, storage=Storage(format), m=m)
        yield Case(
            f"mx every code and scale: {m} rows by {format}", check, (format, m) != ("e2m1", 1)
        )
    yield Case("mx empty products", _nothing)
    yield Case("mx batch invariance", _invariance, huge=True)
    pairs: list[tuple[str | Storage, Storage]] = [
        ("bfloat16", FP4),
        ("float16", E4M3),
        (E4M3, E4M3),
    ]
    for m, (a, b) in product((16, 144), pairs):
        check = partial(_same_sign, m=m, a=a, b=b)
        yield Case(f"mx same sign, long k, {m} rows: {a} by {b}", check, huge=True)
    yield from (x.case() for x in _small_sweeps())
    yield from (x._replace(huge=True).case() for x in _huge_sweeps())
