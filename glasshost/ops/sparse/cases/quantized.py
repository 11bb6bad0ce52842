"""The cases of grouped and gather products whose weights are quantised, but not MX.

Idle experts have NaN in their scales, biases and factors.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from glasshost.ops.gemm.cases.float16_range import RANGE_SCHEMES, out_of_range
from glasshost.ops.gemm.cases.quantized import HALVES, QuantizedSweep
from glasshost.ops.quantize.cases.schemes import AWQ, CHECKPOINTS, Scheme, random_quantized
from glasshost.ops.sparse.cases.examples import spoil, spoil_offsets
from glasshost.ops.sparse.cases.mx import groups, picks
from glasshost.ops.sparse.cases.operands import gathered, grouped
from glasshost.verify.layouts import every_other
from glasshost.verify.trial import Case, Trial

_BY_EXPERT = "NVFP4 with an array of factors"


def _sweeps() -> Iterator[QuantizedSweep]:
    group, gather = (partial(QuantizedSweep, op=x) for x in ("grouped_gemm", "gather_gemm"))
    yield group(*groups((0, 1, 3, 0, 17), 40, 96, bias=True), "bfloat16", _BY_EXPERT)
    yield gather(*picks(1, 24, 288, 5, bias=True), "float16", "AWQ")

    group, gather = partial(group, huge=True), partial(gather, huge=True)
    counts = (1, 0, 2, 1, 0, 0, 4, 1), (300, 0, 1, 129, 64), (17, 0, 40, 8, 1, 16, 0, 3) * 2
    for place, name in enumerate(CHECKPOINTS):
        n, k = ((203, 1056), (264, 736))[place % 2]
        build = groups(counts[place % 3], n, k, bias=place % 4 < 2)
        yield group(*build, HALVES[place // 3 % 2], name)
    for name, dtype in (("block FP8", "bfloat16"), ("AWQ", "float16"), (_BY_EXPERT, "bfloat16")):
        yield group(*groups((70, 0, 200, 9), 136, 2880, bias=True, activation="relu"), dtype, name)
    yield group(*groups((2, 0, 35), 40, 120), "float32", "odd blocks")
    for name, m, count, dtype in (
        ("block FP8", 1, 300, "bfloat16"),
        ("W4A16", 1, 4, "bfloat16"),
        (_BY_EXPERT, 1, 40, "float16"),
        ("MLX affine", 140, 5, "bfloat16"),
        ("codes packed along N", 19, 3, "float16"),
    ):
        yield gather(*picks(m, 136, 1056, count, bias=True), dtype, name)
    strided = {"b_factor": every_other, "b_scales": every_other}
    yield gather(*picks(2, 72, 96, 7, b_batch=(2, 2)), "bfloat16", _BY_EXPERT, strided)
    yield gather(*picks(2, 72, 96, 4, b_index=None), "bfloat16", _BY_EXPERT)
    yield group("materialised", groups((2, 0, 5), 40, 288)[1], "float16", "AWQ", {"w_out": np.copy})


def _out_of_range(trial: Trial, scheme: Scheme, counts: tuple[int, ...]) -> None:
    make = partial(trial.integers, dtype="float64")
    rows = grouped(make, counts, 264, 928, out_dtype="float32")
    for x, w in out_of_range(trial, scheme, rows.x, rows.w):
        trial.check(rows.replacing({"x": x, "w": w}))
    picked = gathered(make, (2, 72, 416), (3,), (4,), b_index=[3, 0, 3], out_dtype="float32")
    for a, b in out_of_range(trial, scheme, picked.a, picked.b):
        trial.check(picked.replacing({"a": a, "b": b}))


def _bad_indices(trial: Trial) -> None:
    make = partial(trial.normal, dtype="float16")
    op = grouped(make, (2, 1, 30, 1), 203, 576)
    op.w = random_quantized(trial, AWQ, op.w, -2, coarse=True)
    spoil_offsets(trial, op)
    picked = gathered(make, (1, 72, 288), (5,), (4,), b_index=[3, 0, -1, 3, 2])
    picked.b = random_quantized(trial, AWQ, picked.b, -2, coarse=True)
    spoil(trial, picked, "b_index", (1, 4, 1), (4, -2, 4))


def quantized_cases() -> Iterator[Case]:
    yield from (x.case() for x in _sweeps())
    yield Case("quantized bad indices", _bad_indices, True, "grouped_gemm")
    for kind, name, counts in (
        ("mx", "MXFP4", (3, 0, 6)),
        ("quantized", "AWQ", (3, 0, 6)),
        ("quantized", "block FP8", (90, 0, 140)),
    ):
        check = partial(_out_of_range, scheme=RANGE_SCHEMES[name], counts=counts)
        yield Case(f"{kind} experts outside float16's range: {name}", check, True, "grouped_gemm")
