"""Small self-tests of `Quantize` and `Dequantize`."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from glasshost.arrays import Layout
from glasshost.core.matrices import Matrices
from glasshost.errors import UnsupportedError
from glasshost.ops.quantize.cases.operands import NAN, Storage, random_mx, wide_ranging
from glasshost.ops.quantize.cases.schemes import Scheme, random_quantized
from glasshost.ops.quantize.formats import BLOCK
from glasshost.ops.quantize.op import Dequantize, Quantize
from glasshost.ops.quantize.problem import QuantizeProblem, ScalingProblem
from glasshost.ops.quantize.reference import quantized
from glasshost.verify.layouts import junk, resembling
from glasshost.verify.oracle import Values
from glasshost.verify.self_test import Attempt
from glasshost.verify.trial import Trial

# A side that has blocks is cut down by multiples of this, so that rows of scales stay as aligned.
MX_SIDE = 16 * BLOCK
_ROWS = 32
# With a longer side than this, the test is made at the real size, on samples.
_LONGEST = 4096


def check_scaling_self_test(p: ScalingProblem, trial: Trial) -> None:
    height, width = p.encoded.block
    rows = cut_side(p.values.rows, _ROWS, _ROWS, height)
    columns = cut_side(p.values.columns, MX_SIDE, MX_SIDE, width)
    shape = (*(min(n, 2) for n in p.batch), rows, columns)
    if p.encoded.is_mx:
        _check_mx(p, trial, shape)
    elif isinstance(p, QuantizeProblem):
        _check_block_quantize(p, trial, shape)
    else:
        _check_block_dequantize(p, trial, shape)


def cut_side(side: int, shortest: int, step: int, block: int = 1) -> int:
    """For a self-test: shorter by a multiple of `step`, but with two blocks if it has several."""
    if block < side:
        shortest = max(shortest, -(-2 * block // step) * step)
    if (cut := min(side, shortest + side % step)) > _LONGEST:
        raise UnsupportedError("its blocks are too large for a small self-test")
    return cut


def _check_block_quantize(p: QuantizeProblem, trial: Trial, shape: tuple[int, ...]) -> None:
    op = Quantize(
        wide_ranging(trial, shape, p.dtype), Storage.of(p.encoded).format, block=p.encoded.block
    )
    models = [layout_model(x, p.batch) for x in (p.values, *p.encoded.parts)]
    results = (junk(x.shape, x.dtype) for x in quantized(op))
    op.x, elements, scales = map(resembling, models, (op.x, *results))
    op.out = elements, scales
    trial.check(op)


def _check_block_dequantize(p: ScalingProblem, trial: Trial, shape: tuple[int, ...]) -> None:
    op = random_quantized(trial, Scheme.of(p.encoded), np.ones(shape), -1)
    op = laid_out_like([layout_model(x, p.batch) for x in p.encoded.parts], op)
    op.out = resembling(layout_model(p.values, p.batch), np.full(shape, np.nan))
    # A functional device makes results contiguous, so the axes go in their order in memory.
    if p.values.column_major and p.encoded.codes_per_item > 1:
        flipped = {name: x.swapaxes(-1, -2) for name, x in op.arrays().items()}
        op = op.replacing({**flipped, "block": p.encoded.T.block, "axis": -2})
    trial.check(op)


def laid_out_like(models: Iterable[Layout], op: Dequantize) -> Dequantize:
    """With a model for each of its arrays, whose type for the codes is a plain one."""
    arrays, typed = op.arrays(), op.elements.dtype
    arrays["elements"] = op.elements.view(f"u{typed.itemsize}")
    if "factor" in arrays:
        arrays["factor"] = op.factor[..., None, None]  # type: ignore[index]
    arrays = {
        name: resembling(model, x) for model, (name, x) in zip(models, arrays.items(), strict=True)
    }
    return op.replacing({**arrays, "elements": arrays["elements"].view(typed)})


def _check_mx(p: ScalingProblem, trial: Trial, shape: tuple[int, ...]) -> None:
    storage = Storage.of(p.encoded)
    # A functional device makes results contiguous, so the axes go in their order in memory.
    axis = -2 if (p.encoded.codes if p.op == "quantize" else p.values).column_major else -1

    def like(x: Matrices, values: Values) -> Values:
        return np.moveaxis(resembling(layout_model(x, p.batch), values), -1, axis)

    if isinstance(p, QuantizeProblem):
        x = wide_ranging(trial, shape, p.dtype)
        op = Quantize(x, storage.format, rounding=p.rounding)
        elements, scales = (np.full_like(each, NAN) for each in quantized(op))
        op.x, op.axis = like(p.values, x), axis
        op.out = like(p.encoded.codes, elements), like(p.encoded.scales, scales)
        trial.check(op)
    else:
        stored = random_mx(trial, storage, np.ones(shape), -1)
        codes, scales = stored_integers(stored)
        stored = storage.wrapping(like(p.encoded.codes, codes), like(p.encoded.scales, scales))
        stored.out = like(p.values, np.full(shape, np.nan))
        trial.check(stored)


def layout_model(x: Matrices, batch: tuple[int, ...]) -> Layout:
    strides = (*x.batch_strides, x.row_stride, x.column_stride)
    return Layout((*batch, x.rows, x.columns), strides, x.dtype, x.alignment)


def stored_integers(x: Dequantize) -> tuple[Values, Values]:
    return x.elements.view(f"u{x.elements.itemsize}"), x.scales.view(np.uint8)


def attempts(problem: ScalingProblem, selectors: list[str]) -> Iterable[Attempt]:
    return ((partial(check_scaling_self_test, problem), x) for x in selectors)
