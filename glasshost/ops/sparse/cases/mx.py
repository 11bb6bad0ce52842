"""The cases of grouped and gather products whose weights are MX."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from glasshost.ops.gemm.cases.mx import E4M3, E5M2, FP4, WORDS, Build, MxSweep, across
from glasshost.ops.quantize.cases.operands import random_mx
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.sparse.cases.examples import spoil, spoil_offsets
from glasshost.ops.sparse.cases.operands import gathered, grouped
from glasshost.verify.layouts import every_other
from glasshost.verify.trial import Case, Trial


def groups(counts: tuple[int, ...], n: int, k: int, **rest: Any) -> tuple[str, Build]:
    build = partial(grouped, counts=counts, n=n, k=k, padding=(1, 2), **rest)
    return " ".join([f"{sum(counts)}x{n}x{k}", *rest]), build


def picks(m: int, n: int, k: int, count: int, **rest: Any) -> tuple[str, Build]:
    b_index = np.resize([3, 0, -1, 3, 2], count)
    sizes = {"a_batch": (count,), "b_batch": (4,), "b_index": b_index}
    build = partial(gathered, sides=(m, n, k), **{**sizes, **rest})
    return " ".join([f"{count} of {m}x{n}x{k}", *rest]), build


def _sweeps() -> Iterator[MxSweep]:
    group, gather = partial(MxSweep, op="grouped_gemm"), partial(MxSweep, op="gather_gemm")
    yield group(*groups((0, 1, 3, 0, 17), 40, 96, bias=True), "bfloat16", FP4)
    yield group(*groups((131, 0, 66), 37, 64), "float16", E4M3)
    yield gather(*picks(1, 40, 96, 5, bias=True), "bfloat16", FP4)
    yield gather(*picks(19, 21, 64, 3), "float16", across(E5M2))

    group, gather = partial(group, huge=True), partial(gather, huge=True)
    for storage, dtype in ((FP4, "bfloat16"), (WORDS, "float16"), (across(E4M3), "float32")):
        for counts in ((1, 0, 2, 1, 0, 0, 4, 1), (300, 0, 1, 129, 64)):
            yield group(*groups(counts, 203, 2880, bias=True, activation="relu"), dtype, storage)
        for m, count in ((1, 4), (1, 300), (140, 5)):
            yield gather(*picks(m, 136, 2880, count, bias=True, activation="relu"), dtype, storage)
    yield group(*groups((17, 0, 40, 8, 1, 16, 0, 3) * 3, 700, 576, bias=True), "bfloat16", FP4)
    yield gather(*picks(2, 72, 96, 6, a_index=[0, 5, 5, -1, 2, 1]), "bfloat16", FP4)
    yield gather(*picks(2, 72, 96, 4, b_index=None), "bfloat16", FP4)
    yield gather(*picks(2, 72, 96, 7, b_batch=(2, 2)), "bfloat16", FP4, {"b_scales": every_other})
    yield group("materialised", groups((2, 0, 5), 40, 96)[1], "bfloat16", FP4, {"w_out": np.copy})
    yield gather("materialised", picks(2, 40, 96, 5)[1], "bfloat16", FP4, {"b_out": np.copy})


def _checkpoint(trial: Trial) -> None:
    """gpt-oss keeps `[E, N, K / 32, 16]` and `[E, N, K / 32]`."""
    op = grouped(partial(trial.normal, dtype="bfloat16"), (2, 0, 3), 24, 2880, bias=True)
    blocks = trial.choice(np.arange(256, dtype="uint8"), (3, 24, 90, 16))
    scales = trial.choice(np.arange(118, 124, dtype="uint8"), (3, 24, 90))
    op.w = Dequantize(blocks.reshape(3, 24, -1).swapaxes(1, 2), scales.swapaxes(1, 2), "e2m1")
    trial.check(op)


def _bad_indices(trial: Trial, counts: tuple[int, ...], n: int, k: int) -> None:
    make = partial(trial.normal, dtype="bfloat16")
    op = grouped(make, counts, n, k)
    op.w = random_mx(trial, FP4, op.w, -2)
    spoil_offsets(trial, op)
    picked = gathered(make, (1, n, k), (5,), (4,), b_index=[3, 0, -1, 3, 2])
    picked.b = random_mx(trial, FP4, picked.b, -2)
    spoil(trial, picked, "b_index", (1, 4, 1), (4, -2, 4))


def mx_cases() -> Iterator[Case]:
    yield Case("mx grouped, gpt-oss's blocks", _checkpoint, op="grouped_gemm")
    for counts, n, k in (
        ((2, 1, 3, 0, 17), 40, 96),
        ((2, 1, 3, 1), 203, 576),
        ((90, 70, 99), 256, 576),
    ):
        bad = partial(_bad_indices, counts=counts, n=n, k=k)
        yield Case(f"mx bad indices, {sum(counts)}x{n}x{k}", bad, k > 96, "grouped_gemm")
    yield from (x.case() for x in _sweeps())
