"""The survey's attention and cache writes, with real models' heads and servers' page sizes."""

from functools import partial
from random import Random
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from glasshost.bench.models import DECODERS, ENCODERS, MIXTURES, Model
from glasshost.bench.survey import Kinds, Workload, log_uniform
from glasshost.bench.timing import BenchContext, Work
from glasshost.ops.attention.bench.generic import CUDNN, FLASH, SDPA, contiguous, paged, shrunk
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention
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
) -> Workload:
    """The peer gets views of the same tensors. `mask` is "padding" or "causal"."""
    batch = shrunk(bench, _batch(random, model, 256, *lengths))
    q_len, kv_len = (shrunk(bench, x) for x in lengths)
    heads = model.heads, model.kv_heads, model.kv_heads
    form = random.choice(("blhd", "bhld", "fused qkv" if q_len == kv_len else "blhd"))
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
    additive = None if seen is None else _additive(seen, q.dtype)
    peers = _sdpa_peers(q, k, v, shape, is_causal=causal, attn_mask=additive)
    title = f"{_heads(model)}, {dtype} {batch}x{q_len}x{kv_len}, {form}"
    return Workload(f"{title}, {mask} mask" if mask else title, op, peers)


def _uneven(random: Random, batch: int, longest: int) -> list[int]:
    return [longest, *(random.randint(-(-longest // 8), longest) for _ in range(batch - 1))]


def _padding_mask(bench: BenchContext, lengths: list[int]) -> Any:
    return bench.indices(range(max(lengths))) < bench.indices(lengths)[:, None, None, None]


def _causal(bench: BenchContext, random: Random) -> Workload:
    model, length = random.choice(DECODERS + MIXTURES), log_uniform(random, 64, 8192)
    return _unpaged(bench, random, model, (length, length), _half_type(random), causal=True)


def _encoder(bench: BenchContext, random: Random) -> Workload:
    # Beside text of any length: the tokens of common image sizes, and of 30 seconds of speech.
    length = random.choice((log_uniform(random, 16, 512), random.choice((197, 257, 729, 1500))))
    dtype = "float32" if random.random() < 0.25 else _half_type(random)
    return _unpaged(bench, random, random.choice(ENCODERS), (length, length), dtype)


def _cross(bench: BenchContext, random: Random) -> Workload:
    lengths = log_uniform(random, 64, 4096), log_uniform(random, 16, 1500)
    return _unpaged(bench, random, random.choice(ENCODERS), lengths, _half_type(random))


def _masked(bench: BenchContext, random: Random) -> Workload:
    mask, length = random.choice(("padding", "causal")), log_uniform(random, 64, 4096)
    model = random.choice(ENCODERS if mask == "padding" else DECODERS)
    return _unpaged(bench, random, model, (length, length), _half_type(random), mask=mask)


def _paged(
    bench: BenchContext, random: Random, q_len: int, kv_len: int, *, is_uneven: bool = False
) -> Workload:
    """The peer gets unpaged copies in the queries' type, padded where the requests are uneven."""
    model, dtype = random.choice(DECODERS + MIXTURES), _half_type(random)
    batch = shrunk(bench, _batch(random, model, 256, q_len, kv_len)) + is_uneven
    q_len, kv_len = shrunk(bench, q_len), shrunk(bench, kv_len)
    page_size, cache_dtype = random.choice(_PAGE_SIZES), _cache_type(bench, random, dtype)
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


def _decode(is_uneven: bool, bench: BenchContext, random: Random) -> Workload:
    return _paged(bench, random, 1, log_uniform(random, 128, 32768), is_uneven=is_uneven)


def _prefill(bench: BenchContext, random: Random) -> Workload:
    length = log_uniform(random, 64, 8192)
    return _paged(bench, random, length, length)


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
        "encoder attention": _encoder,
        "cross attention": _cross,
        "attention with a mask": _masked,
        "paged decode": partial(_decode, False),
        "paged decode, uneven lengths": partial(_decode, True),
        "paged prefill": _prefill,
        "merge of two parts": _merge,
        "cache write": _write_cache,
    }
