"""The suite `attention`: decode and prefill over a paged cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import COPY, BenchContext
from glasshost.dispatch import candidates, options, plan
from glasshost.ops.attention.op import Attention, PagedAttention

CUDNN, FLASH, SDPA = "SDPA on cuDNN", "SDPA on FlashAttention-2", "SDPA"
DEFAULT = "our default"

# Each peer's backend, and whether that can take some operands.
_BACKENDS = {
    CUDNN: (SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.can_use_cudnn_attention),
    FLASH: (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.can_use_flash_attention),
}
_FP8 = "float8_e4m3fn"

# Each request's numbers of queries and of keys.
Lengths = Sequence[tuple[int, int]]


def paged(
    bench: BenchContext,
    lengths: Lengths,
    *,
    heads: tuple[int, int] = (32, 8),
    head_size: int = 128,
    page_size: int = 16,
    dtype: str = "bfloat16",
    cache_dtype: str | None = None,
    **features: Any,
) -> PagedAttention:
    """Random requests on shuffled pages. `features` go to the op, and `bench.scale` is not used."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    counts = torch.tensor([-(-n // page_size) for n in kv_lens])
    pages = torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
    table = torch.zeros((len(lengths), int(counts.max())), dtype=pages.dtype)
    table[torch.arange(table.shape[1]) < counts[:, None]] = pages

    def cache() -> Any:
        return bench.random((len(pages), page_size, heads[1], head_size), cache_dtype or dtype)

    q = bench.random((sum(q_lens), heads[0], head_size), dtype)
    return PagedAttention(
        q,
        cache(),
        cache(),
        cu_seqlens_q=bench.indices([0, *accumulate(q_lens)]),
        kv_lens=bench.indices(kv_lens),
        block_table=bench.indices(table),
        max_q_len=max(q_lens),
        max_kv_len=max(kv_lens),
        out=torch.empty_like(q),
        **features,
    )


def unpaged(
    bench: BenchContext,
    batch: int,
    length: int,
    heads: tuple[int, int] = (32, 8),
    sizes: tuple[int, int] = (128, 128),
) -> Attention:
    """Causal. `heads` are those of the queries and keys, and `sizes` those of keys and values."""
    tokens = shrunk(bench, batch), shrunk(bench, length)
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    q, k, v = (bench.random((*tokens, *x), "bfloat16") for x in shapes)
    return Attention(q, k, v, layout="blhd", causal=True)


def traffic(op: PagedAttention) -> int:
    """The bytes of `q`, of `out`, and of the keys and values that some query sees."""
    keys = op.kv_lens
    if op.window:
        keys = keys.minimum(op.cu_seqlens_q.diff() + op.window - 1)
    return int(op.q.nbytes + op.out.nbytes + 2 * int(keys.sum()) * op.k_cache[0, 0].nbytes)


def contiguous(op: PagedAttention | Attention) -> tuple[Any, Any, Any]:
    """Copies of the queries, keys and values as torch wants them, in the queries' type.

    Every request must have as many queries. An `Attention` must have the layout "blhd".
    """

    def gathered(cache: Any, table: Any, length: int | None) -> Any:
        return cache.to(op.q.dtype)[table].flatten(1, 2)[:, :length]

    if isinstance(op, PagedAttention):
        q = op.q.unflatten(0, (len(op.kv_lens), -1))
        k, v = (gathered(x, op.block_table, op.max_kv_len) for x in (op.k_cache, op.v_cache))
    else:
        q, k, v = op.q, op.k, op.v
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return q, k, v


@contextmanager
def sdpa_backend(peer: str, q: Any, k: Any, v: Any, causal: bool) -> Iterator[str]:
    """Holds torch to the peer's backend, if that takes the operands, and names what runs."""
    backend, can_use = _BACKENDS[peer]
    with sdpa_kernel(backend):  # One that is switched off is never usable.
        if q.is_cuda and can_use(torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)):
            yield peer
            return
    yield SDPA


def race_sdpa(
    bench: BenchContext,
    title: str,
    op: PagedAttention | Attention,
    bar: Bar,
    candidate: str | None = None,
    plain: PagedAttention | Attention | None = None,
) -> list[Row]:
    """Beside torch on contiguous copies. The requests are alike: decodes, or whole prefills.

    torch computes `plain`, if that is given, which must have the same result as `op`.
    """
    plain = plain or op
    q, k, v = contiguous(plain)
    # torch's diagonal starts at the first key, which would hide the others from a decode.
    causal = plain.causal and q.shape[2] != 1
    work = partial(scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=True)
    with sdpa_backend(bar.peer, q, k, v, causal) as peer:
        return bench.race(title, op, [bar._replace(peer=peer)], {peer: work}, candidate)


def shrunk(bench: BenchContext, size: int) -> int:
    return max(1, round(size * bench.scale**0.5))


def decodes(bench: BenchContext, batch: int, length: int) -> list[tuple[int, int]]:
    return [(1, shrunk(bench, length))] * shrunk(bench, batch)


def prefills(bench: BenchContext, batch: int, length: int) -> list[tuple[int, int]]:
    return [(n, n) for _, n in decodes(bench, batch, length)]


def _race_decode(bench: BenchContext, batch: int, length: int, bar: Bar) -> list[Row]:
    op = paged(bench, decodes(bench, batch, length))
    return race_sdpa(bench, f"decode {batch}x{length}", op, bar)


def _race_copy(
    bench: BenchContext, title: str, lengths: Lengths, bar: Bar, head_size: int = 128
) -> list[Row]:
    op = paged(bench, lengths, head_size=head_size)
    return bench.race(title, op, [bar], {}, traffic=traffic(op))


def _race_fp8(bench: BenchContext, lengths: Lengths) -> list[Row]:
    op, peers = paged(bench, lengths, cache_dtype=_FP8), {"our bf16": plan(paged(bench, lengths))}
    return bench.race("decode 64x4096, FP8 cache", op, [Bar("our bf16", 1.5, 1.9)], peers)


def race_invariant(bench: BenchContext, title: str, op: PagedAttention, must: float) -> list[Row]:
    peers = {DEFAULT: plan(op)}
    with options(batch_invariant=True):
        return bench.race(f"{title}, batch invariant", op, [Bar(DEFAULT, must, 0.95)], peers)


def _race_invariant(bench: BenchContext, batch: int, length: int, must: float) -> list[Row]:
    op = paged(bench, decodes(bench, batch, length))
    return race_invariant(bench, f"decode {batch}x{length}", op, must)


def _race_prefill(bench: BenchContext) -> list[Row]:
    op = paged(bench, prefills(bench, 4, 4096))
    generic = (
        f"{x.name}:path=2d"
        for x in candidates()
        if x.platform == bench.device.target.platform and x.name.endswith(".attention_unified_2d")
    )
    bar = Bar(FLASH, 0.85, 1.15)
    return race_sdpa(bench, "causal prefill 4x4096", op, bar, next(generic, None))


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    musts = (64, 4096, 0.94), (256, 1024, 0.92), (1, 32768, 0.92), (8, 8192, 0.90), (8, 2048, 0.92)
    for batch, length, must in musts:
        yield partial(_race_decode, bench, batch, length, Bar(CUDNN, must, 1.05))
    uneven = decodes(bench, 1, 65536) + decodes(bench, 63, 512)
    yield partial(_race_copy, bench, "decode 1x65536 and 63x512", uneven, Bar(COPY, 0.65, 0.85))
    if bench.has_type(_FP8):
        yield partial(_race_fp8, bench, decodes(bench, 64, 4096))
    yield partial(_race_invariant, bench, 64, 4096, 0.6)
    yield partial(_race_invariant, bench, 1, 32768, 0.75)
    wide = decodes(bench, 32, 4096)
    yield partial(_race_copy, bench, "decode 32x4096, D = 256", wide, Bar(COPY, 0.80, 0.98), 256)
    yield partial(_race_prefill, bench)
