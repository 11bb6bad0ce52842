"""The survey's block-sparse and indexed GEMMs: pruned layers, experts, and robots' matrices."""

from functools import partial
from random import Random
from typing import Any

import torch

from glasshost.bench.models import DECODERS, ENCODERS, MIXTURES
from glasshost.bench.survey import Kinds, Workload, log_uniform
from glasshost.bench.timing import UNIT, BenchContext, Work
from glasshost.ops.gemm.bench.large import dense
from glasshost.ops.quantize.bench_weights import bar_between, checkpoints_of, quantized
from glasshost.ops.quantize.formats import BLOCK
from glasshost.ops.sparse.bench import (
    DENSE_MM,
    FOUR_BIT_MUSTS,
    GROUPED_MM,
    gather,
    grouped,
    grouped_peer,
    segmented,
    segmented_peer,
)
from glasshost.ops.sparse.op import GatherGemm, MaskedGemm, SegmentedGemm

# Limits on one shape, which keep its memory and its time small.
_MOST_MULTIPLIES, _MOST_WEIGHTS, _MOST_SMALL_ELEMENTS = 1 << 39, 1 << 30, 1 << 25


def _expert_layer(bench: BenchContext, random: Random) -> tuple[str, int, int, int, int]:
    """A name, the experts, those of each token, N and K. A device holds a share of many experts."""
    model = random.choice(MIXTURES)
    up, down = (2 * model.feed_forward, model.hidden), (model.hidden, model.feed_forward)
    layer, (n, k) = random.choice((("gate and up", up), ("down", down)))
    experts = model.experts
    while experts * n * k > _MOST_WEIGHTS:
        experts //= 2
    (experts,), (n, k) = bench.sides(experts, unit=2), bench.sides(n, k, unit=BLOCK)
    return f"{model.name} {layer}", experts, model.experts_per_token, n, k


def _expert_rows(bench: BenchContext, random: Random, low: int, n: int, k: int, each: int) -> int:
    tokens = log_uniform(random, low, max(low, min(8192, _MOST_MULTIPLIES // (n * k * each))))
    return each * bench.sides(tokens, unit=1)[0]


def _masked(bench: BenchContext, random: Random) -> Workload:
    """The weights are pruned, which the peer does ahead of time; or the result is masked."""
    layer, n, k = random.choice(DECODERS + ENCODERS)._replace(vocabulary=0).layer(random)
    m = log_uniform(random, 128, min(8192, _MOST_MULTIPLIES // (n * k)))
    size, kept = random.choice((32, 64, 128)), random.choice((0.1, 0.25, 0.5))
    name, (m, n, k) = random.choice(("mask_b", "mask_out")), bench.sides(m, n, k, unit=1)
    plain, (rows, columns) = dense(bench, m, n, k), (k if name == "mask_b" else m, n)
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    mask = torch.rand(-(-rows // size), -(-columns // size), generator=generator) < kept
    mask[0, 0] = True  # It may be the only block.
    mask = mask.to(bench.torch_device)
    wanted = mask.repeat_interleave(size, 0).repeat_interleave(size, 1)[:rows, :columns]
    if name == "mask_b":
        peer: Work = partial(torch.mm, plain.a, plain.b.clone().mul_(wanted))
    else:
        factors = wanted.to(plain.a.dtype)
        peer = partial(lambda a, b: torch.mm(a, b).mul_(factors), plain.a, plain.b)
    op = MaskedGemm(plain.a, plain.b, block_size=size, out=plain.out).replacing({name: mask})
    title = f"{layer}, {m}x{n}x{k}, {name} keeps {kept:.0%} of blocks of {size}"
    return Workload(title, op, {DENSE_MM: peer})


def _grouped(bits: int, bench: BenchContext, random: Random) -> Workload:
    """The peer has the same weights in bfloat16."""
    layer, experts, each, n, k = _expert_layer(bench, random)
    rows = _expert_rows(bench, random, 1, n, k, each)
    form = random.choice(checkpoints_of(bits) or ["bf16"])
    op = plain = grouped(bench, rows, n, k, experts=experts)
    if form != "bf16":
        op = plain.replacing({"w": quantized(bench, form, plain.w)})
    title = f"{layer}, {form} {rows}x{n}x{k} in {experts} experts"
    must = bar_between(FOUR_BIT_MUSTS, rows / experts) if bits == 4 else None
    return Workload(title, op, dict([grouped_peer(plain)]), must=must)


def _gathered_experts(bench: BenchContext, random: Random) -> Workload:
    """A decode step, whose rows are not sorted by expert."""
    layer, experts, each, n, k = _expert_layer(bench, random)
    count = each * bench.sides(log_uniform(random, 1, 64), unit=1)[0]
    op = gather(bench, count, n, k, experts=experts)
    numbers = bench.indices(range(experts))

    def sorted_by_expert() -> Any:
        chosen, order = op.b_index.sort()
        ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
        products = torch._grouped_mm(op.a[order, 0], op.b, offs=ends)
        return torch.empty_like(products).index_copy_(0, order, products)[:, None]

    peers: dict[str, Work] = {f"sort and {GROUPED_MM}": sorted_by_expert}
    if count * n * k <= _MOST_WEIGHTS:
        peers["index and torch.bmm"] = lambda: torch.bmm(op.a, op.b.mT[op.b_index].mT)
    return Workload(f"{layer}, {count} of 1x{n}x{k} from {experts} experts", op, peers)


def _gathered_small(bench: BenchContext, random: Random) -> Workload:
    """Each of many points or poses is transformed by the matrix of its link."""
    side, links = random.choice((3, 3, 4, 6, 8)), log_uniform(random, 7, 4096)
    n = random.choice((1, side))
    count = bench.count(log_uniform(random, 1000, _MOST_SMALL_ELEMENTS // side**2))
    a, b = bench.random((links, side, side), "float32"), bench.random((count, side, n), "float32")
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    index = bench.indices(torch.randint(links, (count,), generator=generator))
    peers: dict[str, Work] = {
        "index and torch.bmm": lambda: torch.bmm(a[index], b),
        "index, multiply and sum": lambda: (a[index][..., None] * b[:, None]).sum(-2),
    }
    title = f"float32 {count} of {side}x{n}x{side} from {links} matrices"
    return Workload(title, GatherGemm(a, b, a_index=index), peers)


def _weight_gradients(bench: BenchContext, random: Random) -> Workload:
    """Each expert's tokens are a segment, and both factors have a row for each token."""
    layer, experts, each, m, n = _expert_layer(bench, random)
    k = UNIT * max(experts, _expert_rows(bench, random, 256, m, n, each) // UNIT)
    op = segmented(bench, m, n, k, segments=experts)
    op.a, op.b = op.a.T.contiguous().T, op.b.contiguous()
    peers = dict([segmented_peer(op)])
    peers[GROUPED_MM] = partial(torch._grouped_mm, op.a, op.b, offs=op.segments[:, 1].contiguous())
    return Workload(f"{layer}, {m}x{n}x{k} in {experts} segments", op, peers)


def _normal_equations(bench: BenchContext, random: Random) -> Workload:
    """JᵀJ for each pose or landmark, over its own residuals."""
    side, mean = random.choice((3, 6, 7)), log_uniform(random, 4, 1024)
    count = bench.count(log_uniform(random, 100, _MOST_SMALL_ELEMENTS // (mean * side**2)))
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    lengths = torch.randint(1, 2 * mean, (count,), generator=generator)
    ends, owners = lengths.cumsum(0), bench.indices(torch.repeat_interleave(lengths))
    jacobian = bench.random((len(owners), side), "float32")

    def peer() -> Any:
        outer = jacobian[:, :, None] * jacobian[:, None]
        return outer.new_zeros(count, side, side).index_add_(0, owners, outer)

    op = SegmentedGemm(jacobian.T, jacobian, bench.indices(torch.stack((ends - lengths, ends), 1)))
    title = f"float32 {side}x{side}x{len(owners)} in {count} segments"
    return Workload(title, op, {"multiply and index_add_": peer})


def kinds() -> Kinds:
    return {
        "masked GEMM": _masked,
        "grouped GEMM": partial(_grouped, 16),
        **{f"grouped GEMM with {x}-bit weights": partial(_grouped, x) for x in (4, 8)},
        "gather GEMM of experts": _gathered_experts,
        "gather GEMM of small matrices": _gathered_small,
        "segmented GEMM of experts": _weight_gradients,
        "segmented GEMM of small matrices": _normal_equations,
    }
