"""The survey's attention and cache writes, with real models' heads and servers' page sizes."""

from functools import partial
from random import Random
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from glasshost.bench.models import DECODERS, ENCODERS, MIXTURES, Model
from glasshost.bench.survey import SHARE_OF_MUST, Kinds, Workload, log_uniform
from glasshost.bench.timing import BenchContext, Work
from glasshost.ops.attention.bench import latent
from glasshost.ops.attention.bench.generic import (
    CUDNN,
    FLASH,
    SDPA,
    contiguous,
    decodes,
    paged,
    race_invariant,
    shrunk,
)
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.ops.attention.write_cache import WriteCache

_BACKENDS = {
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    FLASH: SDPBackend.FLASH_ATTENTION,
    "SDPA, memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_FP8 = "float8_e4m3fn"
_PAGE_SIZES = (1, 16, 16, 16, 32, 64, 128, 256)
# Limits on one shape: the elements of its keys, were they repeated for each query head, and the
# multiplies of its scores.
_MOST_ELEMENTS, _MOST_MULTIPLIES = 1 << 30, 1 << 39
# torch copies a mask on each call unless its rows start at multiples of so many elements.
_MASK_ALIGNMENT = 16
# The most keys of a short decode, and the fewest of a long prefill.
_SHORT_DECODE, _LONG = 1024, 4096
# For the geometric mean of each kind of work.
_MUSTS = {
    "decode": 0.92,
    "short decode": 0.85,
    "long prefill": 1.05,
    "short": 0.88,
    "padding mask": 0.88,
    "causal mask": 0.75,
    "other caches": 0.80,
    "float32": 0.80,
    "batch invariant": 0.75,
}


def _sdpa_peers(q: Any, k: Any, v: Any, shape: Any, **features: Any) -> dict[str, Work]:
    """Each backend, on operands [B, H, L, D]. `shape` views a result as our own."""

    def attend(k: Any, v: Any) -> Any:
        is_grouped = k.shape[1] != q.shape[1]
        return shape(scaled_dot_product_attention(q, k, v, enable_gqa=is_grouped, **features))

    def attend_on(backend: SDPBackend, k: Any, v: Any) -> Any:
        with sdpa_kernel(backend):
            return attend(k, v)

    if not q.is_cuda:
        return {SDPA: partial(attend, k, v)}
    peers: dict[str, Work] = {}
    for name, backend in _BACKENDS.items():
        # This backend is the only one for float32 and for some masks, but it has no grouped heads.
        group = q.shape[1] // k.shape[1] if backend == SDPBackend.EFFICIENT_ATTENTION else 1
        own = (x.repeat_interleave(group, 1) if group > 1 else x for x in (k, v))
        peers[name] = partial(attend_on, backend, *own)
    return peers


def _additive(seen: Any, dtype: Any) -> Any:
    """A boolean mask in the form to which torch would otherwise convert it on each call."""
    *rows, length = seen.shape
    padded = seen.new_zeros((*rows, length + -length % _MASK_ALIGNMENT), dtype=dtype)
    return padded[..., :length].masked_fill_(~seen, -torch.inf)


def _folded_peers(q: Any, k: Any, v: Any, mask: Any) -> dict[str, Work]:
    """For a decode, a group's heads pass as the queries of one head, so K and V are read once."""
    folded = q.view(*k.shape[:2], -1, q.shape[-1])
    peers = _sdpa_peers(folded, k, v, lambda out: out, attn_mask=mask)
    return {f"{name}, heads as queries": work for name, work in peers.items()}


def _half_type(random: Random) -> str:
    return random.choice(("bfloat16", "bfloat16", "float16"))


def _cache_type(bench: BenchContext, random: Random, dtype: str) -> str:
    return _FP8 if random.random() < 0.25 and bench.has_type(_FP8) else dtype


def _batch(random: Random, model: Model, most: int, q_len: int, kv_len: int) -> int:
    width = model.heads * model.head_size
    by_memory = _MOST_ELEMENTS // (width * (kv_len + 4 * q_len))
    by_time = _MOST_MULTIPLIES // (width * q_len * kv_len)
    return log_uniform(random, 1, max(1, min(most, by_memory, by_time)))


def _heads(model: Model) -> str:
    return f"{model.name} ({model.heads}/{model.kv_heads} heads of {model.head_size})"


def _unpaged(
    bench: BenchContext,
    random: Random,
    model: Model,
    lengths: tuple[int, int],
    dtype: str,
    *,
    causal: bool = False,
    mask: str | None = None,
    form: str | None = None,
) -> Workload:
    """The peer gets views of the same tensors. For the `mask` "causal" it gets `is_causal`."""
    batch = shrunk(bench, _batch(random, model, 256, *lengths))
    q_len, kv_len = (shrunk(bench, x) for x in lengths)
    heads = model.heads, model.kv_heads, model.kv_heads
    form = form or random.choice(("blhd", "bhld", "fused qkv" if q_len == kv_len else "blhd"))
    if form == "fused qkv":
        q, k, v = bench.random((batch, q_len, sum(heads), model.head_size), dtype).split(heads, 2)
    else:
        sizes = zip((q_len, kv_len, kv_len), heads, strict=True)
        q, k, v = (bench.random((batch, *x, model.head_size), dtype) for x in sizes)
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    if form == "bhld":
        q, k, v = by_head = [x.contiguous() for x in by_head]

    seen = None
    if mask == "padding":
        seen = _padding_mask(bench, _uneven(random, batch, kv_len))
    elif mask:
        seen = torch.ones(q_len, kv_len, dtype=torch.bool, device=q.device).tril()
    op = Attention(q, k, v, layout="bhld" if form == "bhld" else "blhd", causal=causal, mask=seen)
    shape = partial(torch.transpose, dim0=1, dim1=1 if form == "bhld" else 2)
    q, k, v = by_head
    additive = _additive(seen, q.dtype) if mask == "padding" else None
    peers = _sdpa_peers(q, k, v, shape, is_causal=causal or mask == "causal", attn_mask=additive)
    title = f"{_heads(model)}, {dtype} {batch}x{q_len}x{kv_len}, {form}"
    return Workload(f"{title}, {mask} mask" if mask else title, op, peers)


def _uneven(random: Random, batch: int, longest: int) -> list[int]:
    return [longest, *(random.randint(-(-longest // 8), longest) for _ in range(batch - 1))]


def _padding_mask(bench: BenchContext, lengths: list[int]) -> Any:
    return bench.indices(range(max(lengths))) < bench.indices(lengths)[:, None, None, None]


def _prefill_must(length: int) -> float:
    return _MUSTS["long prefill" if length >= _LONG else "short"]


def _causal(bench: BenchContext, random: Random) -> Workload:
    model, length = random.choice(DECODERS + MIXTURES), log_uniform(random, 64, 8192)
    work = _unpaged(bench, random, model, (length, length), _half_type(random), causal=True)
    return work._replace(must=_prefill_must(length))


def _encoder(is_float32: bool, bench: BenchContext, random: Random) -> Workload:
    # Beside text of any length: the tokens of common image sizes, and of 30 seconds of speech.
    length = random.choice((log_uniform(random, 16, 512), random.choice((197, 257, 729, 1500))))
    dtype = "float32" if is_float32 else _half_type(random)
    work = _unpaged(bench, random, random.choice(ENCODERS), (length, length), dtype)
    return work._replace(must=_MUSTS["float32" if is_float32 else "short"])


def _cross(bench: BenchContext, random: Random) -> Workload:
    lengths = log_uniform(random, 64, 4096), log_uniform(random, 16, 1500)
    work = _unpaged(bench, random, random.choice(ENCODERS), lengths, _half_type(random))
    return work._replace(must=_MUSTS["short"])


def _masked(mask: str, bench: BenchContext, random: Random) -> Workload:
    length = log_uniform(random, 64, 4096)
    model = random.choice(ENCODERS if mask == "padding" else DECODERS)
    work = _unpaged(bench, random, model, (length, length), _half_type(random), mask=mask)
    return work._replace(must=_MUSTS[f"{mask} mask"])


def _packed(bench: BenchContext, random: Random) -> Workload:
    """The requests are alike, so that the peer needs neither padding nor a mask."""
    is_causal, length = random.random() < 0.5, log_uniform(random, 32, 1024)
    model = random.choice(DECODERS if is_causal else ENCODERS)
    dtype, form = _half_type(random), random.choice(("blhd", "fused qkv"))
    work = _unpaged(bench, random, model, (length, length), dtype, causal=is_causal, form=form)
    op: Any = work.op
    q, k, v = (x.flatten(0, 1) for x in (op.q, op.k, op.v))
    length = op.q.shape[1]
    totals: dict[str, Any] = dict.fromkeys(
        ("cu_seqlens_q", "cu_seqlens_k"), bench.indices(range(0, len(q) + 1, length))
    )
    op = Attention(
        q, k, v, layout="thd", causal=is_causal, max_q_len=length, max_kv_len=length, **totals
    )
    return work._replace(title=f"{work.title}, packed", op=op, must=_MUSTS["short"])


def _paged(
    bench: BenchContext,
    random: Random,
    q_len: int,
    kv_len: int,
    *,
    is_uneven: bool = False,
    cache: tuple[int, bool] | None = None,
) -> Workload:
    """The peer gets unpaged copies in the queries' type, padded where the requests are uneven.

    `cache` is a page size and whether it is FP8, if they are not to be drawn.
    """
    model, dtype = random.choice(DECODERS + MIXTURES), _half_type(random)
    batch = shrunk(bench, _batch(random, model, 256, q_len, kv_len)) + is_uneven
    q_len, kv_len = shrunk(bench, q_len), shrunk(bench, kv_len)
    page_size, is_fp8 = cache or (random.choice(_PAGE_SIZES), random.random() < 0.25)
    cache_dtype = _FP8 if is_fp8 and bench.has_type(_FP8) else dtype
    kv_lens = _uneven(random, batch, kv_len) if is_uneven else [kv_len] * batch
    op = paged(
        bench,
        [(q_len, n) for n in kv_lens],
        heads=(model.heads, model.kv_heads),
        head_size=model.head_size,
        page_size=page_size,
        dtype=dtype,
        cache_dtype=cache_dtype,
    )
    q, k, v = contiguous(op)
    mask = _additive(_padding_mask(bench, kv_lens), q.dtype) if is_uneven else None
    # torch's diagonal starts at the first key, which would hide the others from a decode.
    peers = _sdpa_peers(q, k, v, lambda x: x.transpose(1, 2), is_causal=q_len > 1, attn_mask=mask)
    if is_uneven and model.heads > model.kv_heads:
        peers |= _folded_peers(q, k, v, mask)
    sizes = f"{batch}x{q_len}x{'up to ' * is_uneven}{kv_len}"
    return Workload(f"{_heads(model)}, {cache_dtype} {sizes}, pages of {page_size}", op, peers)


def _decode(low: int, high: int, is_uneven: bool, bench: BenchContext, random: Random) -> Workload:
    work = _paged(bench, random, 1, keys := log_uniform(random, low, high), is_uneven=is_uneven)
    return work._replace(must=_MUSTS["decode" if keys > _SHORT_DECODE else "short decode"])


def _invariant_decode(bench: BenchContext, random: Random) -> Workload:
    batch, length = log_uniform(random, 1, 8), log_uniform(random, 4096, 65536)
    op, title = paged(bench, decodes(bench, batch, length)), f"decode {batch}x{length}"
    must = SHARE_OF_MUST * _MUSTS["batch invariant"]
    return Workload(title, op, _plain_peers(op), lambda: race_invariant(bench, title, op, must)[0])


def _latent_decode(heads: int, bench: BenchContext, random: Random) -> Workload:
    batch, length = log_uniform(random, 32, 128), log_uniform(random, 2048, 8192)
    op, title = latent.latent(bench, batch, length, heads), f"{batch}x{length}, {heads} heads"
    bar = latent.BARS[heads]._replace(must=SHARE_OF_MUST * (latent.BARS[heads].must or 0))
    return Workload(title, op, _plain_peers(op), partial(latent.race, bench, title, op, bar))


def _plain_peers(op: PagedAttention) -> dict[str, Work]:
    """For a decode that is raced against something else."""

    def attend() -> Any:
        return scaled_dot_product_attention(*contiguous(op), enable_gqa=True).transpose(1, 2)

    return {SDPA: attend}


def _prefill(bench: BenchContext, random: Random) -> Workload:
    length, page_size = log_uniform(random, 64, 8192), random.choice(_PAGE_SIZES[1:])
    work = _paged(bench, random, length, length, cache=(page_size, False))
    return work._replace(must=_prefill_must(length))


def _gathered_prefill(is_fp8: bool, bench: BenchContext, random: Random) -> Workload:
    length, page_size = log_uniform(random, 2048, 8192), random.choice(_PAGE_SIZES) if is_fp8 else 1
    work = _paged(bench, random, length, length, cache=(page_size, is_fp8))
    return work._replace(must=_MUSTS["other caches"])


def _write_cache(bench: BenchContext, random: Random) -> Workload:
    """The keys and values are parts of a fused projection's result."""
    model, dtype = random.choice(DECODERS + MIXTURES), _half_type(random)
    tokens, page_size = shrunk(bench, log_uniform(random, 1, 16384)), random.choice(_PAGE_SIZES)
    heads = model.heads, model.kv_heads, model.kv_heads
    _, k, v = bench.random((tokens, sum(heads), model.head_size), dtype).split(heads, 1)
    pages, cache_dtype = 4 * -(-tokens // page_size), _cache_type(bench, random, dtype)
    caches = [bench.random((pages, page_size, *k.shape[1:]), cache_dtype) for _ in "kv"]
    slots = bench.indices(random.sample(range(pages * page_size), tokens)).long()

    def peer() -> tuple[Any, ...]:
        for new, cache in zip((k, v), caches, strict=True):
            # As wide integers: they copy faster, and not every torch can index FP8.
            rows = cache.flatten(0, 1).view(torch.int64)
            rows.index_copy_(0, slots, new.to(cache.dtype).view(torch.int64))
        return tuple(caches)

    title = f"{_heads(model)}, {tokens} {dtype} tokens to {cache_dtype} pages of {page_size}"
    return Workload(title, WriteCache(k, v, caches[0], caches[1], slots), {"index_copy_": peer})


def _merge(bench: BenchContext, random: Random) -> Workload:
    model, dtype = random.choice(DECODERS + MIXTURES), _half_type(random)
    rows = shrunk(bench, log_uniform(random, 1, 16384)), model.heads
    a, b = (bench.random((*rows, model.head_size), dtype) for _ in range(2))
    a_lse, b_lse = (bench.random(rows, "float32") for _ in range(2))

    def peer() -> tuple[Any, ...]:
        share = torch.sigmoid(b_lse - a_lse)[..., None]
        return torch.lerp(a, b, share.to(a.dtype)), torch.logaddexp(a_lse, b_lse)

    op = MergeAttention(a, a_lse, b, b_lse)
    return Workload(f"{_heads(model)}, {rows[0]} {dtype} tokens", op, {"torch.lerp": peer})


def kinds() -> Kinds:
    return {
        "causal attention": _causal,
        "encoder attention": partial(_encoder, False),
        "float32 attention": partial(_encoder, True),
        "cross attention": _cross,
        "packed attention": _packed,
        "attention with a padding mask": partial(_masked, "padding"),
        "attention with a causal mask": partial(_masked, "causal"),
        "short decode": partial(_decode, 128, _SHORT_DECODE, False),
        "paged decode": partial(_decode, _SHORT_DECODE + 1, 32768, False),
        "paged decode, uneven lengths": partial(_decode, 128, 32768, True),
        "batch-invariant decode": _invariant_decode,
        **{f"latent decode, {n} heads": partial(_latent_decode, n) for n in latent.BARS},
        "paged prefill": _prefill,
        "prefill from an FP8 cache": partial(_gathered_prefill, True),
        "prefill from pages of 1": partial(_gathered_prefill, False),
        "merge of two parts": _merge,
        "cache write": _write_cache,
    }
