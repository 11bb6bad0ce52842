"""The encoded factors of products' self-tests."""

import numpy as np

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import numpy_dtype
from glasshost.core.problem import Problem
from glasshost.ops.gemm.problem import GemmProblem, MxProblem
from glasshost.ops.quantize.cases.operands import Storage, random_mx
from glasshost.ops.quantize.cases.schemes import Scheme, random_quantized
from glasshost.ops.quantize.cases.self_tests import laid_out_like, layout_model, stored_integers
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.op import Dequantize
from glasshost.verify.layouts import resembling, transposed
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Trial


def self_test_factor(
    trial: Trial, p: Problem, encoded: Encoded, models: tuple[Layout, ...], plain: Values
) -> Dequantize:
    """To stand for `plain`, with arrays that are laid out like the `models`."""
    axis = -1 if (name := encoded.codes.name) == "a" else -2
    if encoded.is_mx:
        storage = Storage.of(encoded)
        parts = stored_integers(random_mx(trial, storage, plain, axis))
        factor = storage.wrapping(*map(resembling, models, parts))
    else:
        # Coarse values need no rounding, so the reference's bound is as tight as for plain ones.
        scheme = Scheme.of(encoded if name == "a" else encoded.T)
        factor = laid_out_like(models, random_quantized(trial, scheme, plain, axis, coarse=True))
    for x in p.expansions if isinstance(p, MxProblem) else ():
        if x.encoded.codes.name == name:
            out = np.full(plain.shape, np.nan, numpy_dtype(x.dtype))
            factor.out = transposed(out) if x.values.column_major == (name == "a") else out
    return factor


def largest_blocks(p: GemmProblem) -> tuple[int, int, int]:
    """Along m, n and k."""
    a, b = (x.block if x else (1, 1) for x in (p.a_encoded, p.b_encoded))
    # A block that spans all of k does so in any self-test, and must not hide the other's.
    return a[0], b[1], max((side for side in (a[1], b[0]) if side < p.k), default=1)


def matrix_models(encoded: Encoded, batch: tuple[int, ...], rank: int) -> tuple[Layout, ...]:
    """For a self-test of that rank, which has the last of the batch dimensions."""
    whole = [layout_model(x, batch) for x in encoded.parts]
    return tuple(Layout(x.shape[-rank:], x.strides[-rank:], x.dtype, x.alignment) for x in whole)
