"""The cases of weights that lie outside float16's range, beside float16 activations."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.ops.quantize.cases.operands import ONE, Storage
from glasshost.ops.quantize.cases.schemes import CHECKPOINTS, Scheme, random_quantized
from glasshost.ops.quantize.formats import BLOCK
from glasshost.ops.quantize.op import Dequantize
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Case, Trial

# MX is a scheme too, once its block is spelt out.
RANGE_SCHEMES = {
    "MXFP4": Scheme("e2m1", (1, BLOCK), "uint8"),
    "MXFP8": Scheme("e4m3", (1, BLOCK), "uint8"),
    **{x: CHECKPOINTS[x] for x in ("block FP8", "AWQ", "W4A16", "MLX affine", "NVFP4")},
}
# By how many binades blocks are moved: to 0 in float16, among its subnormals, or past it.
_SHIFTS = (-30, -21, 17)


def _stated(trial: Trial, format: str, m: int) -> None:
    storage = Storage(format)
    for weight, activation, result in ((-26, 14, 0.015625), (17, -10, 8192)):
        b = storage.holding(
            np.full((24, 64), storage.code_of(1)), np.full((24, 2), ONE + weight), 0
        )
        trial.check(Gemm(np.full((m, 64), 2.0**activation, "float16"), b), equals=result)


def out_of_range(
    trial: Trial, scheme: Scheme, x: Values, like: Values
) -> Iterator[tuple[Values, Dequantize]]:
    """Activations and weights for `x @ like`, in which every third block along K is moved.

    The activations that meet those blocks move the other way, as far as float16 lets them, so that
    the blocks count in the sums. Ordinary blocks lie on either side, and in the other columns.
    """
    for shift in _SHIFTS:
        w = random_quantized(trial, scheme, like, -2, coarse=True)
        is_moved = np.arange(x.shape[-1]) // scheme.block[1] % 3 == 1
        _move_blocks(w, shift)
        # Even rows meet only the moved blocks, so that no other term hides those.
        moved = x * 2.0 ** np.clip(-shift, -12, 12)
        is_odd = np.arange(x.shape[-2])[:, None] % 2 == 1
        yield np.where(is_moved, moved, x * is_odd).astype(np.float16), w


def _move_blocks(w: Dequantize, shift: int) -> None:
    at = ..., slice(1, None, 3), slice(None, None, 2)
    if w.scales.dtype == np.uint8:
        w.scales[at] = np.where(w.scales[at] == 255, 255, w.scales[at].astype(int) + shift)
        return
    if w.factor is not None:  # E4M3 scales span 15 binades here, and the factor does the rest.
        ordinary, moved = (8, -7) if shift < 0 else (-7, 8)
        w.scales[...] = w.scales.astype(np.float64) * 2.0**ordinary
        w.factor, shift = 2.0 ** (shift - moved), moved - ordinary
    # A float16 scale stays within its own range, subnormals included. Its weights do not.
    shift = int(np.clip(shift, -22, 15)) if w.scales.dtype == np.float16 else shift
    for x in (w.scales, w.biases):
        if x is not None:
            x[at] = x[at].astype(np.float64) * 2.0**shift


def _mixed(trial: Trial, scheme: Scheme, m: int, n: int, k: int) -> None:
    for x, w in out_of_range(trial, scheme, trial.integers((m, k), "float64"), np.ones((k, n))):
        trial.check(Gemm(x, w, out_dtype="float32"))


def _matrix_of_gemv(trial: Trial, scheme: Scheme) -> None:
    for x, w in out_of_range(
        trial, scheme, trial.integers((2, 928), "float64"), np.ones((928, 264))
    ):
        rows = {name: y.T for name, y in w.arrays().items()}
        a = w.replacing({**rows, "block": scheme.block, "axis": -1})
        trial.check(Gemv(a, x, out_dtype="float32"))


def _small_codes(trial: Trial, m: int) -> None:
    """The scale is well within float16's range, but with FP8's least codes the weights are not."""
    codes = trial.choice(np.array([1, 2, 3, 5, 7, 0x81, 0x87]), (136, 384))
    w = RANGE_SCHEMES["block FP8"].holding(codes, -2, scales=np.full((2, 3), 1.375 * 2.0**-13))
    trial.check(
        Gemm(trial.integers((m, 384), "float16") * np.float16(1024), w, out_dtype="float32")
    )


def float16_range_cases() -> Iterator[Case]:
    title = "weights outside float16's range"
    for format, m in (("e4m3", 3), ("e2m1", 3), ("e4m3", 140), ("e2m1", 140), ("e5m2", 1100)):
        check = partial(_stated, format=format, m=m)
        yield Case(f"mx {title}: {m} rows by {format}", check, (format, m) != ("e4m3", 3))
    sweeps = [(name, m, 264, 928) for name in RANGE_SCHEMES for m in (6, 140)]
    sweeps += [("AWQ", 4, 24, 288), ("MXFP4", 1100, 264, 512), ("W4A16", 1100, 264, 512)]
    for name, m, n, k in sweeps:
        kind = "mx" if name.startswith("MX") else "quantized"
        mixed = partial(_mixed, scheme=RANGE_SCHEMES[name], m=m, n=n, k=k)
        yield Case(f"{kind} {title}, among others: {m} rows by {name}", mixed, huge=m > 4)
    for kind, name in (("mx", "MXFP4"), ("quantized", "block FP8")):
        check = partial(_matrix_of_gemv, scheme=RANGE_SCHEMES[name])
        yield Case(f"{kind} {title}: gemv of {name}", check, True, "gemv")
    for m in (6, 140):
        yield Case(f"quantized {title}: {m} rows by small codes", partial(_small_codes, m=m), True)
