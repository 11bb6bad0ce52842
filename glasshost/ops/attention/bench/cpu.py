"""Attention in the suite `cpu`, against torch's SDPA."""

from collections.abc import Iterator
from functools import partial

from torch.nn.functional import scaled_dot_product_attention

from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext
from glasshost.dispatch import find_device
from glasshost.ops.attention.op import Attention

_HEADS, _KV_HEADS, _HEAD_SIZE = 16, 4, 64


def _race(bench: BenchContext, dtype: str, batch: int, q_len: int, kv_len: int) -> list[Row]:
    kv_len = bench.count(kv_len)
    q_len, causal = min(q_len, kv_len), q_len > 1
    q = bench.random((batch, _HEADS, q_len, _HEAD_SIZE), dtype)
    k, v = (bench.random((batch, _KV_HEADS, kv_len, _HEAD_SIZE), dtype) for _ in range(2))
    peer = partial(scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=True)
    op = Attention(q, k, v, layout="bhld", causal=causal)
    title = f"{dtype} attention {q_len}x{kv_len}, batch {batch}"
    return bench.race(title, op, [Bar("torch", 0.9)], {"torch": peer})


def benchmarks(bench: BenchContext) -> Iterator[Benchmark]:
    host = BenchContext(find_device("cpu"), bench.scale)
    for dtype in ("float32", "bfloat16"):
        for shape in ((1, 512, 512), (32, 32, 32), (4, 1, 2048)):
            yield partial(_race, host, dtype, *shape)
