"""Linear layers with quantised weights: the suite `weights`, and the survey's kinds of them.

The peer has the same weights in bfloat16.
"""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch

from glasshost.bench.models import DECODERS
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.survey import OF_TORCH, SHARE_OF_MUST, Kinds, Workload, log_uniform
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import options, run
from glasshost.ops.gemm.bench.large import dense
from glasshost.ops.gemm.bench.mx import MM, require_every_block
from glasshost.ops.gemm.op import Gemm
from glasshost.ops.quantize.bench import whole_blocks
from glasshost.ops.quantize.bench_weights import CHECKPOINTS, bar_between, checkpoints_of, quantized
from glasshost.ops.quantize.op import Dequantize, Quantize

_BOTH_SIDES = "FP8 on both sides"
_ROWS = (1, 16, 32, 64, 128, 256, 1024, 4096)
# By the weights' bits, or for FP8 on both sides.
_MUSTS: dict[int | str, tuple[float, ...]] = {
    4: (1.85, 1.75, 1.40, 1.25, 1.0, 0.88, 0.88, 0.92),
    8: (1.5, 1.5, 1.35, 1.25, 1.0, 0.88, 0.88, 0.92),
    _BOTH_SIDES: (1.4, 1.4, 1.4, 1.4, 1.4, 1.4, 1.4, 1.5),
}
# With fewer weights, starting a kernel takes as long as reading them in bfloat16.
_LARGE_LAYER = 1 << 24
_MOST_MULTIPLIES = 1 << 39


def _must(form: str, rows: int) -> float:
    musts = _MUSTS[CHECKPOINTS[form].bits if form in CHECKPOINTS else form]
    return bar_between(dict(zip(_ROWS, musts, strict=True)), rows)


def _layer(bench: BenchContext, form: str, sides: tuple[int, int, int]) -> tuple[Gemm, Gemm]:
    """The op, and the peer's."""
    plain = dense(bench, *whole_blocks(bench, *sides))
    if form != _BOTH_SIDES:
        return plain.replacing({"b": quantized(bench, form, plain.b)}), plain
    codes, scales = run(Quantize(plain.a, "e4m3", block=(1, 128)))
    a = Dequantize(codes, scales, "e4m3", block=(1, 128))
    run(a.replacing({"out": plain.a}))
    return Gemm(a, quantized(bench, "block FP8", plain.b), out=plain.out), plain


def _race(bench: BenchContext, title: str, form: str, op: Gemm, plain: Gemm, must: float) -> Row:
    peers = {MM: partial(torch.mm, plain.a, plain.b, out=plain.out)}
    with options(precision="fast" if form == _BOTH_SIDES else "exact"):
        if form == _BOTH_SIDES:
            require_every_block(op)
        return bench.race(title, op, [Bar(MM, must)], peers)[0]


def _listed(bench: BenchContext, form: str, rows: int) -> list[Row]:
    op, plain = _layer(bench, form, (rows, 14336, 4096))
    return [_race(bench, f"{form} {rows}x14336x4096", form, op, plain, _must(form, rows))]


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    for form in (*CHECKPOINTS, _BOTH_SIDES):
        yield from (partial(_listed, bench, form, rows) for rows in _ROWS)


def _drawn(forms: list[str], is_large: bool, bench: BenchContext, random: Random) -> Workload:
    n = k = 0
    while not n or (n * k >= _LARGE_LAYER) != is_large:
        layer, n, k = random.choice(DECODERS)._replace(vocabulary=0).layer(random)
    form, m = random.choice(forms), log_uniform(random, 1, min(4096, _MOST_MULTIPLIES // (n * k)))
    op, plain = _layer(bench, form, (m, n, k))
    title = f"{layer}, {form} {m}x{n}x{k}"
    must = SHARE_OF_MUST * _must(form, m) if is_large else OF_TORCH
    peers = {MM: partial(torch.mm, plain.a, plain.b)}
    return Workload(title, op, peers, partial(_race, bench, title, form, op, plain, must))


def kinds() -> Kinds:
    return {
        **{f"layer with {x}-bit weights": partial(_drawn, checkpoints_of(x), True) for x in (4, 8)},
        f"layer with {_BOTH_SIDES}": partial(_drawn, [_BOTH_SIDES], True),
        "small layer with quantised weights": partial(_drawn, list(CHECKPOINTS), False),
    }
