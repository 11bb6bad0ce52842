"""The suite `sparse`, of split-K, block-sparse and indexed GEMMs, and their rows in other suites.

Weights are stored [N, K]. The functions that make an op take its real sizes, and do not use
`bench.scale`.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import COPY, UNIT, BenchContext, Work
from glasshost.dispatch import candidates, plan
from glasshost.ops.gemm.bench.large import dense
from glasshost.ops.quantize.bench import mx_weights, whole_blocks
from glasshost.ops.quantize.bench_weights import quantized
from glasshost.ops.sparse.op import GatherGemm, GroupedGemm, MaskedGemm, SegmentedGemm

MM, DENSE_MM, GROUPED_MM = "torch.mm", "dense torch.mm", "torch._grouped_mm"
# Against bfloat16 weights, by the rows of each expert.
FOUR_BIT_MUSTS = {32: 1.8, 128: 1.1, 512: 0.88}
MM_LOOP = "a loop of torch.mm"
OUR_GROUPED = "our GroupedGemm"

_EXPERTS = _SEGMENTS = 32
_BLOCK, _POOL = 128, 10_000
_SMALL = Bar(COPY, 0.55, 0.9)


def masked(
    bench: BenchContext,
    m: int,
    n: int,
    k: int,
    *,
    block_size: int = _BLOCK,
    kept: float = 0.25,
    dtype: str = "bfloat16",
) -> MaskedGemm:
    """That share of the result's blocks is `kept`, chosen at random."""
    rows, columns = (-(-side // block_size) for side in (m, n))
    mask = torch.randperm(rows * columns, generator=_seeded()) < round(kept * rows * columns)
    mask = mask.view(rows, columns).to(bench.torch_device)
    op = dense(bench, m, n, k, dtype=dtype)
    return MaskedGemm(op.a, op.b, block_size=block_size, mask_out=mask, out=op.out)


def grouped(
    bench: BenchContext,
    tokens: int,
    n: int,
    k: int,
    *,
    experts: int = _EXPERTS,
    dtype: str = "bfloat16",
) -> GroupedGemm:
    """Each token has an expert at random."""
    ends = _choices(tokens, experts).bincount(minlength=experts).cumsum(0)
    x, weights = bench.random((tokens, k), dtype), bench.random((experts, n, k), dtype)
    offsets = bench.indices([0, *ends.tolist()])
    return GroupedGemm(x, weights.mT, offsets, out=bench.empty((tokens, n), dtype))


def gather(
    bench: BenchContext,
    count: int,
    n: int,
    k: int,
    *,
    rows: int = 1,
    experts: int = _EXPERTS,
    dtype: str = "bfloat16",
) -> GatherGemm:
    """The experts are those that `grouped` gives to as many tokens, but in no order."""
    a, weights = bench.random((count, rows, k), dtype), bench.random((experts, n, k), dtype)
    index = bench.indices(_choices(count, experts))
    return GatherGemm(a, weights.mT, b_index=index, out=bench.empty((count, rows, n), dtype))


def segmented(
    bench: BenchContext,
    m: int,
    n: int,
    k: int,
    *,
    segments: int = _SEGMENTS,
    unit: int = UNIT,
    dtype: str = "bfloat16",
) -> SegmentedGemm:
    """K is cut at random multiples of `unit`."""
    cuts = unit * (1 + torch.randperm(k // unit - 1, generator=_seeded())[: segments - 1])
    bounds = list(pairwise([0, *sorted(cuts.tolist()), k]))
    a, weights = bench.random((m, k), dtype), bench.random((n, k), dtype)
    out = bench.empty((len(bounds), m, n), dtype)
    return SegmentedGemm(a, weights.T, bench.indices(bounds), out=out)


def grouped_peer(op: GroupedGemm) -> tuple[str, Work]:
    """Its name and its work: torch's own op, or where that refuses, a product for each expert."""
    try:
        work = partial(torch._grouped_mm, op.x, op.w, offs=op.offsets[1:].clone())
        work()
    except (AttributeError, RuntimeError):
        groups = zip(op.w, pairwise(op.offsets.tolist()), strict=True)
        return _products(((op.x[i:j], w, op.out[i:j]) for w, (i, j) in groups if i < j), op.out)
    return GROUPED_MM, work


def segmented_peer(op: SegmentedGemm) -> tuple[str, Work]:
    """Its name and its work."""
    parts = zip(op.segments.tolist(), op.out, strict=True)
    return _products(((op.a[:, i:j], op.b[i:j], out) for (i, j), out in parts), op.out)


def _products(operands: Iterable[tuple[Any, Any, Any]], result: Any) -> tuple[str, Work]:
    """`torch.mm` on each `(a, b, out)`. The outs are parts of `result`."""
    calls = list(operands)

    def loop() -> Any:
        for a, b, out in calls:
            torch.mm(a, b, out=out)
        return result

    return MM_LOOP, loop


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _choices(tokens: int, experts: int) -> torch.Tensor:
    return torch.randint(experts, (tokens,), generator=_seeded())


def _fewer(bench: BenchContext, count: int) -> int:
    """Of experts or segments, for each of which a peer may make a call."""
    return bench.sides(count, unit=4)[0]


def _race_split(bench: BenchContext) -> list[Row]:
    op = dense(bench, *bench.sides(64, 64, 262144))
    splitters = (
        x.name
        for x in candidates()
        if x.platform == bench.device.target.platform and x.name.endswith(".splitk")
    )
    bars = [Bar(MM, 0.9), Bar(COPY, None, 0.9)]
    peers = {MM: lambda: torch.mm(op.a, op.b, out=op.out)}
    return bench.race("64x64x262144", op, bars, peers, next(splitters, None))


def _race_masked(bench: BenchContext, must: float) -> list[Row]:
    # An even number of blocks a side, so that exactly a quarter can be kept.
    op = masked(bench, *bench.sides(4096, 4096, 4096, unit=2 * _BLOCK))
    peers = {DENSE_MM: lambda: torch.mm(op.a, op.b, out=op.out)}
    return bench.race("masked 4096x4096x4096", op, [Bar(DENSE_MM, must, 3.5)], peers)


def _race_few_tokens(bench: BenchContext) -> list[Row]:
    op = grouped(bench, *bench.sides(256, 2048, 2048))
    return bench.race("grouped 256x2048x2048", op, [Bar(COPY, 0.75, 0.93)], {})


def _race_many_tokens(bench: BenchContext, must: float, goal: float | None = None) -> list[Row]:
    op = grouped(bench, *bench.sides(16384, 2048, 2048), experts=_fewer(bench, _EXPERTS))
    peer, work = grouped_peer(op)
    return bench.race("grouped 16384x2048x2048", op, [Bar(peer, must, goal)], {peer: work})


def _race_gather(bench: BenchContext) -> list[Row]:
    sizes = bench.sides(256, 2048, 2048)
    op, peers = gather(bench, *sizes), {OUR_GROUPED: plan(grouped(bench, *sizes))}
    return bench.race("gather 256 of 1x2048x2048", op, [Bar(OUR_GROUPED, 0.7, 0.95)], peers)


def _race_segmented(bench: BenchContext) -> list[Row]:
    op = segmented(bench, *bench.sides(2048, 2048, 16384), segments=_fewer(bench, _SEGMENTS))
    peer, work = segmented_peer(op)
    return bench.race("segmented 2048x2048x16384", op, [Bar(peer, 0.55, 1.2)], {peer: work})


def _race_mx(bench: BenchContext) -> list[Row]:
    experts = max(4, *bench.sides(_EXPERTS, unit=1))
    plain = grouped(bench, *whole_blocks(bench, 256, 5760, 2880), experts=experts)
    op, (name, work) = plain.replacing({"w": mx_weights(plain.w, "e2m1")}), grouped_peer(plain)
    bar = Bar(f"bf16 {name}" if name == GROUPED_MM else f"{name} in bf16", 2.0, 4.0)
    return bench.race("bf16 x MXFP4 grouped 256x5760x2880", op, [bar], {bar.peer: work})


def hopper_benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    yield partial(_race_many_tokens, bench, 1.05, 1.3)
    yield partial(_race_masked, bench, 2.6)


def _race_small_gather(bench: BenchContext, side: int) -> list[Row]:
    """Both factors are picked at random, from as many matrices as there are products."""
    count = max(2, bench.traffic_bytes // (12 * side * side + 8))
    a, b = (bench.random((count, side, side), "float32") for _ in range(2))
    first, second = (bench.random((count,), "float32").argsort().int() for _ in range(2))
    op = GatherGemm(a, b, a_index=first, b_index=second)
    return bench.race(f"float32 gather of {side}x{side}, both shuffled", op, [_SMALL], {})


def _race_transforms(bench: BenchContext, side: int) -> list[Row]:
    """Each matrix of a batch is multiplied by one of a pool."""
    count = max(2, bench.traffic_bytes // (8 * side * side + 4))
    a, b = (bench.random((n, side, side), "float32") for n in (bench.count(_POOL), count))
    index = bench.random((count,), "float32").argsort().int() % len(a)
    title = f"float32 gather of {side}x{side}, one factor from {len(a)}"
    return bench.race(title, GatherGemm(a, b, a_index=index), [_SMALL], {})


def _race_small_segments(bench: BenchContext, side: int, mean: int) -> list[Row]:
    count = max(2, bench.traffic_bytes // (8 * side * mean))
    x, y = (bench.random((count * mean, side), "float32") for _ in range(2))
    lengths = bench.random((count,), "float32").abs() + 0.5
    ends = (lengths.double().cumsum(0) * (count * mean / lengths.double().sum())).int()
    segments = torch.stack([torch.cat([ends[:1] * 0, ends[:-1]]), ends], 1)
    title = f"float32 segmented {side}x{side}, about {mean} deep"
    return bench.race(title, SegmentedGemm(x.mT, y, segments), [_SMALL], {})


def _race_weights(bench: BenchContext, checkpoint: str, rows: int) -> list[Row]:
    experts, sides = max(4, *bench.sides(_EXPERTS, unit=1)), (_EXPERTS * rows, 5760, 2880)
    plain = grouped(bench, *whole_blocks(bench, *sides), experts=experts)
    op = plain.replacing({"w": quantized(bench, checkpoint, plain.w)})
    (name, work), title = grouped_peer(plain), f"{checkpoint} grouped {'x'.join(map(str, sides))}"
    return bench.race(title, op, [Bar(name, FOUR_BIT_MUSTS[rows])], {name: work})


def weights_benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    for checkpoint in ("MXFP4", "W4A16"):
        yield from (partial(_race_weights, bench, checkpoint, rows) for rows in FOUR_BIT_MUSTS)


def mx_benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    yield partial(_race_mx, bench)


def sparse_benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    yield partial(_race_split, bench)
    yield partial(_race_masked, bench, 1.7)
    yield partial(_race_few_tokens, bench)
    yield partial(_race_many_tokens, bench, 0.65)
    yield partial(_race_gather, bench)
    yield partial(_race_segmented, bench)
    yield from (partial(_race_transforms, bench, side) for side in (3, 4, 6, 7, 8))
    yield from (partial(_race_small_gather, bench, side) for side in (3, 4, 8))
    yield from (partial(_race_small_segments, bench, *x) for x in ((3, 20), (6, 200), (8, 2000)))
