"""The cases of products whose operands are quantised, but not MX.

Each scheme, type and tile costs a compile. So every checkpoint's layout meets few rows and many,
but the types and the epilogues take turns.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from glasshost.dispatch import options, run
from glasshost.ops.gemm.cases.mx import FP4, Build, dense_build
from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.ops.quantize.cases.operands import Storage, random_mx
from glasshost.ops.quantize.cases.schemes import (
    AWQ,
    CHECKPOINTS,
    FP8_ACTIVATIONS,
    FP8_BLOCK,
    ODDITIES,
    SCHEMES,
    W4A16,
    Scheme,
    random_quantized,
)
from glasshost.ops.quantize.op import Dequantize, Quantize
from glasshost.verify.layouts import every_other, misaligned, reversed_axes, transposed
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial, guarded

HALVES = ("bfloat16", "float16")
_FP8_ROWS, _E5M2_ROWS, _MX = "FP8 by 128 inputs", "E5M2 by 128 inputs", "MXFP4"
_FACTORS: dict[str, Scheme | Storage] = {
    **SCHEMES,
    _FP8_ROWS: FP8_ACTIVATIONS,
    _E5M2_ROWS: FP8_ACTIVATIONS._replace(format="e5m2"),
    _MX: FP4,
}
# How many values of each line along K are not zero, where single weights are tested.
_FEW_TERMS = 3


class QuantizedSweep(NamedTuple):
    title: str
    # Makes the plain product, whose factors are then replaced.
    build: Build
    # A type, or the name of a scheme.
    a: str
    b: str
    # By operand. One for "a_out" or "b_out" has that factor materialised.
    layouts: Mapping[str, Callable[[Values], Values]] = {}
    precision: Literal["exact", "fast"] = "exact"
    huge: bool = False
    op: str = "gemm"

    def case(self) -> Case:
        kind = "" if self.op == "gemm" else f"{self.op.removesuffix('_gemm')}, "
        fast = ", fast" * (self.precision == "fast")
        name = f"quantized {kind}{self.title}: {self.a} by {self.b}{fast}"
        return Case(name, self.check, self.huge, self.op)

    def check(self, trial: Trial) -> None:
        """The bound for rounded weights is wide enough to hide a wrong term among thousands.

        So whole sums are tested on weights that need no rounding, and the rounding on few terms.
        """
        dtype = next((x for x in (self.a, self.b) if x not in _FACTORS), "float32")
        for make, coarse in ((trial.integers, True), (trial.normal, False)):
            op = self.build(partial(make, dtype=dtype))
            if not coarse:
                self._thin_out(trial, op)
            for name, scheme, axis in zip(op.operands, (self.a, self.b), (-1, -2), strict=False):
                if scheme in _FACTORS:
                    plain = getattr(op, name)
                    setattr(op, name, x := _random_factor(trial, scheme, plain, axis, coarse))
                    x.out = guarded(plain) if f"{name}_out" in self.layouts else None
            op = op.replacing({name: x(op.operand(name)) for name, x in self.layouts.items()})
            is_exact = self.precision == "exact" and op.activation in (None, "relu")
            with options(precision=self.precision):
                trial.check(op, exact=coarse and is_exact)

    def _thin_out(self, trial: Trial, op: Any) -> None:
        """Zeros most of the factor that is not the weights."""
        is_first = self.b in _FACTORS
        x = op.a if is_first else op.b
        k = x.shape[-1 if is_first or self.op == "gemv" else -2]
        x[(trial.choice(np.arange(k), x.shape) >= _FEW_TERMS) & ~np.isnan(x)] = 0


def _random_factor(trial: Trial, name: str, like: Values, axis: int, coarse: bool) -> Dequantize:
    if isinstance(scheme := _FACTORS[name], Storage):
        return random_mx(trial, scheme, like, axis, coarse=coarse)
    return random_quantized(trial, scheme, like, axis, coarse=coarse)


def _gemv(m: int, k: int, batch: tuple[int, ...] = (), *, bias: bool = False) -> tuple[str, Build]:
    def build(make: Callable[..., Values]) -> Gemv:
        return Gemv(make((*batch, m, k)), make((*batch, k)), bias=make((m,)) if bias else None)

    return "x".join(map(str, (*batch, m, k))), build


def _biased(m: int, n: int, k: int, dtype: str) -> tuple[str, Build]:
    def build(make: Callable[..., Values]) -> Gemm:
        bias = make((n,), dtype=dtype)
        return Gemm(make((m, k)), make((k, n)), alpha=0.75, bias=bias, out_dtype=dtype)

    return f"{m}x{n}x{k}, bias, to {dtype}", build


def _small_sweeps() -> Iterator[QuantizedSweep]:
    sweep, dense = QuantizedSweep, dense_build
    yield sweep(*dense(5, 200, 300), "bfloat16", "block FP8")
    yield sweep(*dense(1, 24, 416), "float16", "AWQ")
    yield sweep(*dense(70, 40, 288), "bfloat16", "W4A16")
    yield sweep(*dense(16, 40, 96), "bfloat16", "NVFP4")
    yield sweep(*dense(3, 24, 192), "float16", "MLX affine")
    yield sweep(*dense(9, 21, 70, ((2, 1), (3,)), epilogue="relu"), "float32", "odd blocks")
    yield sweep(*dense(33, 136, 272), _FP8_ROWS, "block FP8")
    yield sweep(*dense(70, 144, 272), _FP8_ROWS, "block FP8", precision="fast")
    yield sweep(*_gemv(40, 160, bias=True), "int8 by channel", "bfloat16", op="gemv")


def _huge_sweeps() -> Iterator[QuantizedSweep]:
    """Rows of codes are aligned to 16 bytes wherever K is a multiple of 32."""
    sweep, dense = QuantizedSweep, dense_build
    few = ((1, 203, 2880), (16, 520, 1056), (7, 136, 4096), (33, 264, 736))
    many = ((300, 203, 1184), (64, 392, 2048), (129, 136, 2880), (192, 264, 608), (257, 72, 1024))
    for place, name in enumerate(CHECKPOINTS):
        yield sweep(*dense(*few[place % len(few)]), HALVES[place % 2], name)
        yield sweep(*dense(*many[place % len(many)]), HALVES[1 - place % 2], name)
    for place, name in enumerate(ODDITIES):
        yield sweep(*dense((2, 150)[place % 2], 72, 352), HALVES[place // 2 % 2], name)
    # Enough columns for every core, and enough rows for the weights to be expanded.
    yield sweep(*dense(8, 9000, 1280), "bfloat16", "W4A16")
    yield sweep(*dense(48, 4100, 1152), "float16", "AWQ")
    yield sweep(*dense(1100, 520, 1024), "bfloat16", "W4A16")
    yield sweep(*dense(1100, 520, 640), "float16", "block FP8")
    yield sweep(*dense(40, 136, 1056), "float32", "AWQ")
    yield sweep(*dense(20, 136, 1056, epilogue="swish"), "bfloat16", "NVFP4")
    yield sweep(*dense(140, 136, 1056, epilogue="relu", out_dtype="float32"), "float16", "AWQ")
    yield sweep(*dense(203, 12, 1056), "W4A16", "bfloat16")
    yield sweep(*dense(40, 72, 416), _MX, "AWQ")
    for batches in (((5,), ()), ((), (5,)), ((2, 3), (2, 3))):
        yield sweep(*dense(7, 72, 416, batches), "bfloat16", "NVFP4 with an array of factors")
    for a in (_FP8_ROWS, "block FP8", "NVFP4 with an array of factors"):
        yield sweep(*dense(7, 72, 416, ((5,), ())), a, "bfloat16")
    for precision in ("exact", "fast"):
        both = partial(sweep, a=_FP8_ROWS, b="block FP8", precision=precision)
        yield both(*dense(300, 200, 1168, out_dtype="bfloat16"))
        yield both(*dense(256, 512, 2048, out_dtype="bfloat16"))
        yield both(*dense(5, 392, 4096))
        yield both(*dense(130, 200, 300))
        yield both(*dense(260, 136, 528, epilogue="relu"), a="block FP8")
        yield both(*dense(70, 136, 1040), a="FP8 by channel", b="FP8 by tensor")
    # With N a multiple of 16 a vendor's library may take them, though M is no multiple of 4.
    fast = partial(sweep, a=_FP8_ROWS, b="block FP8", precision="fast")
    yield fast(*dense(1031, 400, 656, out_dtype="bfloat16"))
    yield fast(*dense(131, 272, 1168, out_dtype="float16"), b="block FP8 with E8M0 scales")
    yield fast(*dense(133, 144, 528, epilogue="swish", out_dtype="bfloat16"), a="block FP8")
    yield fast(*dense(134, 208, 1040), a="FP8 by channel", b="FP8 by channel")
    yield fast(*dense(136, 208, 528), b="FP8 by channel")
    yield fast(*_biased(67, 144, 2064, "bfloat16"), a="FP8 by channel", b="FP8 by tensor")
    yield fast(*dense(44, 144, 384, ((3,), ())), b="FP8 by tensor")
    yield fast(*dense(132, 256, 512), layouts={"a_scales": transposed})
    yield fast(*_biased(262, 272, 400, "bfloat16"), a=_E5M2_ROWS)
    yield fast(*_biased(68, 144, 256, "float16"))
    gemv = partial(sweep, op="gemv")
    for place, name in enumerate(("block FP8", "AWQ", "NVFP4", "MLX affine", _MX)):
        yield gemv(*_gemv(520, 2880, bias=bool(place % 2)), name, HALVES[place % 2])
    yield gemv(*_gemv(72, 416, (3,)), "NVFP4 with an array of factors", "float32")
    awkward = {"a": transposed, "b": misaligned, "b_scales": every_other, "b_zeros": reversed_axes}
    yield sweep("awkward layouts", dense(9, 21, 264)[1], "bfloat16", "AWQ", awkward)
    yield sweep("materialised", dense(5, 40, 288)[1], "float16", "NVFP4", {"b_out": transposed})
    yield gemv("materialised", _gemv(40, 288)[1], "AWQ", "float16", {"a_out": np.copy})


def _nans(trial: Trial, m: int) -> None:
    """A NaN code or scale spoils its own columns, even where it meets zeros, and no others."""
    a = trial.integers((m, 416), "bfloat16")
    a[:, 128:256] = 0
    b = random_quantized(trial, FP8_BLOCK, np.ones((416, 264)), -2, coarse=True)
    b.elements[130, 3], b.elements[415, 127], b.scales[1, 2] = 0x7F, 0xFF, np.nan
    trial.check(Gemm(a, b), exact=True)
    for scheme in (W4A16, CHECKPOINTS["NVFP4"]):
        b = random_quantized(trial, scheme, np.ones((416, 72)), -2, coarse=True)
        b.scales[-1, 71] = b.scales[len(b.scales) // 3, 8] = np.nan
        trial.check(Gemm(a, b), exact=True)


def _nans_on_both_sides(trial: Trial) -> None:
    """K ends in a partial block, past which lies the next row's first code."""
    a = random_quantized(trial, FP8_ACTIVATIONS, np.ones((70, 400)), -1, coarse=True)
    b = random_quantized(trial, FP8_BLOCK, np.ones((400, 272)), -2, coarse=True)
    a.elements[5, 0], a.scales[69, 3], a.scales[8, 1] = 0x7F, np.nan, 0
    b.elements[0, 3], b.scales[0, 1] = 0xFF, np.nan
    with options(precision="fast"):
        trial.check(Gemm(a, b))


def _same_signs(trial: Trial) -> None:
    """FP8 units cut the terms beside an outlier, and nothing cancels that."""
    x, w = (trial.positive((rows, 1024), "float32") for rows in (132, 256))
    x[:, ::128] *= 200
    w[:, ::128] *= 20
    a, b = (run(Quantize(y, "e4m3", block=(rows, 128))) for y, rows in ((x, 1), (w, 128)))
    weights = Dequantize(b[0].T, b[1].T, "e4m3", block=(128, 128))
    with options(precision="fast"):
        trial.check(Gemm(Dequantize(a[0], a[1], "e4m3", block=(1, 128)), weights))


def _new_numbers(trial: Trial) -> None:
    """Each call's own `zeros` and `factor` count, though it finds the kernel of the last."""
    a = trial.integers((5, 288), "bfloat16")
    b = random_quantized(trial, W4A16._replace(factor=1), np.ones((288, 40)), -2, coarse=True)
    for zeros, factor in ((8, 1), (0, -4), (15, 0), (-3, 2.0**-40), (255, 1), (7.5, 2)):
        trial.check(Gemm(a, b.replacing({"zeros": zeros, "factor": factor})), exact=zeros != 255)


def _nothing(trial: Trial) -> None:
    for m, n, k in ((0, 8, 32), (3, 0, 32), (3, 8, 0)):
        b = random_quantized(trial, AWQ, np.ones((k, n)), -2)
        trial.check(Gemm(trial.normal((m, k), "float16"), b), equals=0)


def _invariance(trial: Trial) -> None:
    a, b = (
        trial.normal((300, 2880), "bfloat16"),
        random_quantized(trial, W4A16, np.ones((2880, 72)), -2),
    )
    with options(batch_invariant=True):
        rows = {trial.check(Gemm(a[:m], b, out_dtype="float32"))[0].tobytes() for m in (1, 17, 300)}
    if len(rows) > 1:
        raise Mismatch("a row's bits depend on how many rows there are")


def quantized_product_cases() -> Iterator[Case]:
    yield Case("quantized empty products", _nothing)
    yield Case("quantized zeros and factors change from call to call", _new_numbers, huge=True)
    yield Case("quantized batch invariance", _invariance, huge=True)
    for m in (4, 140):
        yield Case(f"quantized NaN codes and scales, {m} rows", partial(_nans, m=m), huge=True)
    yield Case("quantized NaN codes and scales on both sides, fast", _nans_on_both_sides, huge=True)
    yield Case("quantized terms of one sign on both sides, fast", _same_signs, huge=True)
    yield from (x.case() for x in _small_sweeps())
    yield from (x._replace(huge=True).case() for x in _huge_sweeps())
