"""The cases of `Quantize` and `Dequantize` with a `block`. Each scheme costs a compile."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.quantize.cases.operands import edge_blocks, wide_ranging
from glasshost.ops.quantize.cases.schemes import FP8_BLOCK, SCHEMES, Scheme, random_quantized
from glasshost.ops.quantize.op import Dequantize, Quantize
from glasshost.verify.layouts import every_other, misaligned, oddly_padded, reversed_axes
from glasshost.verify.oracle import Mismatch
from glasshost.verify.trial import Case, Trial, guarded

# These go to emulators too.
_SMALL = ("block FP8", "AWQ", "NVFP4 with an array of factors", "odd blocks")


def _values(trial: Trial, scheme: Scheme, axis: int, dtype: str) -> None:
    """Three matrices with partial blocks both ways. One has NaN scales."""
    like = np.ones((3, 136, 296)).swapaxes(axis, -1)
    like[1] = np.nan
    trial.check(random_quantized(trial, scheme, like, axis).replacing({"out_dtype": dtype}))


def _formula(trial: Trial) -> None:
    """The first code has the lowest bits, and the steps come in the stated order."""
    op = Dequantize(
        np.array([[0xF6543210]], "uint32").view("int32"),
        np.array([[2, -0.5]], "float32"),
        "uint4",
        block=(1, 5),
        axis=-1,
        zeros=np.array([[1, 4]], "float32"),
        biases=np.array([[10, 0.25]], "float16"),
        factor=3,
    )
    trial.check(op, equals=[[24, 30, 36, 42, 48, -0.75, -2.25, -15.75]])


def _every_code(trial: Trial, scheme: Scheme) -> None:
    """NaN and Inf among them, by scales that include zero, Inf and NaN."""
    scales = np.array([[1], [-0.3], [0], [2.0**-100], [2.0**100], [np.inf], [np.nan]])
    codes = np.tile(np.arange(256), (len(scales), 1))
    trial.check(scheme._replace(block=(1, 256)).holding(codes, -1, scales=scales))


def _awkward_dequantize(trial: Trial) -> None:
    like = np.ones((2, 3, 40, 7), numpy_dtype("bfloat16"))
    op = random_quantized(trial, SCHEMES["odd blocks"]._replace(factor="float32"), like, -2)
    layouts = misaligned, every_other, reversed_axes, oddly_padded, every_other
    pairs = zip(layouts, op.arrays().items(), strict=True)
    op = op.replacing({name: lay_out(x) for lay_out, (name, x) in pairs})
    trial.check(op.replacing({"out": oddly_padded(guarded(like))}))


def _nothing(trial: Trial) -> None:
    for shape in ((0, 300), (3, 0), (0, 2, 5)):
        elements, scales = trial.check(Quantize(np.ones(shape, "float32"), "e4m3", block=(1, 128)))
        trial.check(Dequantize(elements, scales, "e4m3", block=(1, 128)))


def _amax(trial: Trial) -> None:
    x = np.zeros((2, 130), "float32")
    x[0, [0, 1, 129]] = 896, -2, 7
    elements, scales = trial.check(Quantize(x, "e4m3", block=(1, 128)))
    codes = elements[0, [0, 1, 129]].tolist()
    if (codes, scales.tolist()) != ([0x7E, 0xB8, 0x7E], [[2, 2**-6], [0, 0]]):
        raise Mismatch(f"gave the codes {codes} and scales {scales.tolist()}")


def _blocks(
    trial: Trial, shape: tuple[int, ...], block: tuple[int, int], format: str, dtype: str
) -> None:
    trial.check(Quantize(wide_ranging(trial, shape, dtype), format, block=block))


def _edges(trial: Trial, format: str, dtype: str) -> None:
    """Each row is one partial block."""
    trial.check(Quantize(edge_blocks(format, dtype), format, block=(1, 128)))


def _awkward_quantize(trial: Trial) -> None:
    x = oddly_padded(wide_ranging(trial, (2, 70, 9), "float32")).swapaxes(1, 2)
    out = every_other(np.zeros((2, 9, 70), "uint8")), misaligned(np.zeros((2, 3, 4), "float32"))
    trial.check(Quantize(x, "e4m3", block=(4, 20), out=out))


def block_cases() -> Iterator[Case]:
    def case(op: str, title: str, check: Callable[[Trial], None], huge: bool = False) -> Case:
        return Case(f"quantized {op}: {title}", check, huge, op)

    dequantize, quantize = partial(case, "dequantize"), partial(case, "quantize")
    yield dequantize("the formula", _formula)
    for place, (name, scheme) in enumerate(SCHEMES.items()):
        axis, dtype = -1 - place % 2, ("bfloat16", "float32", "float16")[place % 3]
        check = partial(_values, scheme=scheme, axis=axis, dtype=dtype)
        yield dequantize(f"{name} to {dtype}, K along axis {axis}", check, name not in _SMALL)
    double = partial(_values, scheme=SCHEMES["odd blocks"], axis=-1, dtype="float64")
    yield dequantize("odd blocks to float64", double, True)
    for format in ("e4m3", "e5m2", "int8"):
        check = partial(_every_code, scheme=FP8_BLOCK._replace(format=format))
        yield dequantize(f"every code of {format}", check, format != "e4m3")
    yield dequantize("awkward layouts", _awkward_dequantize, True)

    yield quantize("a scale is amax / 448", _amax)
    yield quantize("empty", _nothing)
    for format, dtype in (("e4m3", "float32"), ("e4m3", "bfloat16"), ("e5m2", "float16")):
        check = partial(_edges, format=format, dtype=dtype)
        yield quantize(f"edges, {format} {dtype}", check, dtype != "float32")
    for shape, block, dtype, huge in (
        ((3, 5, 300), (1, 128), "bfloat16", False),
        ((200, 300), (128, 128), "bfloat16", False),
        ((300, 7168), (1, 128), "bfloat16", True),
        ((2, 520, 1160), (128, 128), "float16", True),
        ((37, 4104), (1, 4104), "bfloat16", True),
        ((300, 1000), (1000, 1000), "float32", True),
        ((300, 33), (128, 1), "float32", True),
    ):
        check = partial(_blocks, shape=shape, block=block, format="e4m3", dtype=dtype)
        yield quantize(f"{shape} of {dtype} in blocks of {block}", check, huge)
    yield quantize("awkward layouts", _awkward_quantize, True)
