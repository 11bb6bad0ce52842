"""Dense products with a small result and a long K, which kernels split and then add up."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.gemm.cases.sweeps import Size
from glasshost.ops.gemm.op import Gemm
from glasshost.verify.layouts import transposed
from glasshost.verify.trial import Case, Trial


def _sums(trial: Trial, size: Size, dtype: str, flipped: str = "") -> None:
    for make, exact in ((trial.normal, False), (trial.integers, True)):
        op = size.op(make, dtype)
        trial.check(op.replacing({x: transposed(op.arrays()[x]) for x in flipped}), exact=exact)


def _wide_partial_sums(trial: Trial, size: Size, dtype: str) -> None:
    """The halves nearly cancel, and each alone needs more than 16 bits or overflows them."""
    op = size.op(lambda shape, dtype: trial.integers(shape, "float32") + 9, dtype)
    half = size.k // 2
    op.a[:, half:], op.b[half:] = -op.a[:, :half][:, ::-1], op.b[:half][::-1]
    op.a[:, -1] += 1
    a, b = (x.astype(numpy_dtype(dtype)) for x in (op.a, op.b))
    trial.check(Gemm(a, b), exact=True, equals=b[-1])


def _same_sign(trial: Trial, size: Size, dtype: str) -> None:
    """Rounding errors pile up here and do not cancel. A float32 result hides none of them."""
    op = size.op(trial.positive, dtype, out_dtype="float64" if dtype == "float64" else "float32")
    # Row 1 is negative, since some units round down. Row 2 by column 0 adds one constant, which
    # rounds the same way each time.
    op.a[1], op.a[2] = -op.a[1], 0.1
    first_column = op.b if size.n is None else op.b[:, 0]
    first_column[:] = 0.7
    # Row 3 starts with a term so large that each of the others is just under half an ulp of it.
    op.a[3], first_column[0] = 2.0**-12, 1
    op.a[3, 0] = 2.0**12
    trial.check(op)


def _epilogue(trial: Trial, size: Size, dtype: str, in_place: bool = False) -> None:
    """Applied to each part, any of these would change the result."""
    c, bias = trial.integers(size.result, dtype), trial.integers(size.result[-1:], dtype)
    op = size.op(trial.integers, dtype, c=c, alpha=0.25, beta=3, bias=bias, activation="relu")
    op.out = c if in_place else transposed(np.full_like(c, np.nan))
    trial.check(op, exact=True)


def split_k_sweeps() -> Iterator[Case]:
    for title, check, size, dtype, huge in (
        ("sums", _sums, Size((), 5, 7, 301), "float32", False),
        ("b transposed", partial(_sums, flipped="b"), Size((), 1, 40, 7168), "float16", False),
        ("a transposed", partial(_sums, flipped="a"), Size((), 72, 40, 1100), "bfloat16", False),
        ("sums", _sums, Size((3, 2), 9, 24, 1000), "bfloat16", False),
        ("wide partial sums", _wide_partial_sums, Size((), 9, 24, 2056), "bfloat16", False),
        ("wide partial sums", _wide_partial_sums, Size((), 3, 8, 20008), "float16", False),
        ("one epilogue", _epilogue, Size((2,), 17, 19, 2051), "float32", False),
        ("one epilogue", _epilogue, Size((3,), 43, 68, 264), "bfloat16", False),
        ("one epilogue", _epilogue, Size((3, 7), 8, 3, 70), "float32", False),
        ("one epilogue", _epilogue, Size((2,), 6, 6, 9001), "bfloat16", False),
        ("a transposed", partial(_sums, flipped="a"), Size((5,), 6, 4, 700), "float32", False),
        ("a transposed", partial(_sums, flipped="a"), Size((), 8, 8, 3_000_001), "float64", True),
        ("out is c", partial(_epilogue, in_place=True), Size((), 9, 24, 1544), "bfloat16", False),
        ("one epilogue", _epilogue, Size((), 33, 40, 300_008), "bfloat16", True),
        ("same sign", _same_sign, Size((), 9, 24, 9939), "float16", False),
        ("same sign", _same_sign, Size((), 5, 7, 9939), "float32", False),
        ("same sign", _same_sign, Size((), 5, None, 9939), "float32", False),
        ("same sign", _same_sign, Size((), 5, 8, 9939), "float64", True),
        ("same sign", _same_sign, Size((), 264, 256, 9944), "float16", True),
        ("same sign", _same_sign, Size((), 136, 128, 65536), "bfloat16", True),
    ):
        yield Case(f"long k, {title}: {size} {dtype}", partial(check, size=size, dtype=dtype), huge)
