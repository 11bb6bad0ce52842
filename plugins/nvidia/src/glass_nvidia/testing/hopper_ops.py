"""Ops on specs that between them reach Hopper's own kernels."""

from collections.abc import Iterator
from typing import Any

import glasshost as gh
from glasshost.core.op import Op
from glasshost.testing.helpers import paged_spec


def halves(*shape: int) -> Any:
    return gh.spec(shape, "bfloat16")


def mx_weights(n: int, k: int, format: str = "e2m1", *batch: int) -> gh.Dequantize:
    codes, scales = (gh.spec((*batch, n, k // x), "uint8") for x in (1 + (format == "e2m1"), 32))
    return gh.Dequantize(codes.mT, scales.mT, format)


def masked(block_size: int, *names: str) -> gh.MaskedGemm:
    masks: dict[str, Any] = dict.fromkeys(names, gh.spec((4096 // block_size,) * 2, "bool"))
    return gh.MaskedGemm(halves(4096, 4096), halves(4096, 4096).mT, block_size=block_size, **masks)


def unpaged(head_size: int, **rest: Any) -> gh.Attention:
    q, k = (halves(4, 4096, heads, head_size) for heads in (32, 8))
    return gh.Attention(q, k, k, layout="blhd", causal=True, **rest)


def packed(head_size: int, value_size: int) -> gh.Attention:
    k, v = (halves(16384, 32, size) for size in (head_size, value_size))
    totals: dict[str, Any] = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), gh.spec((5,), "int32"))
    return gh.Attention(k, k, v, layout="thd", causal=True, return_lse=True, **totals)


def latent(heads: int, page_size: int = 64) -> gh.PagedAttention:
    op = paged_spec(64, 1, 4096, heads=(heads, 1), head_size=576, page_size=page_size)
    keys = op.k_cache
    return op.replacing({"v_cache": gh.spec((*keys.shape[:3], 512), "bfloat16", keys.strides)})


def typical_hopper() -> Iterator[tuple[Op, str]]:
    """Each with its candidate."""
    every: dict[str, Any] = dict.fromkeys(("sinks", "alibi_slopes"), gh.spec((32,)))
    for op in (
        paged_spec(4, 4096, 4096),
        paged_spec(1, 512, 512, dtype="float16", softcap=30.0, window=99, **every),
        paged_spec(4, 4096, 4096, softcap=30.0),
        *map(unpaged, (64, 192, 256)),
        unpaged(128, mask=gh.spec((4096, 4096), "bool")),
        packed(192, 128),
        paged_spec(3, 197, 197, heads=(12, 12), head_size=64),
        paged_spec(4, 4096, 4096, page_size=1, cache_dtype="float8_e4m3fn"),
    ):
        yield op, "nvidia.attention_wgmma"
    yield latent(128), "nvidia.attention_latent"
    a, offsets = halves(4096, 4096), gh.spec((9,), "int32")
    yield gh.Gemm(a.mT, a, c=a, bias=halves(4096), activation="gelu"), "nvidia.wgmma"
    yield gh.Gemm(a, halves(4097, 4096).mT), "nvidia.wgmma"
    yield gh.GroupedGemm(a, halves(8, 4096, 4096).mT, offsets), "nvidia.grouped_wgmma"
    for size, name in (32, "mask_b"), (32, "mask_a"), (64, "mask_out"):
        yield masked(size, name), "nvidia.block_sparse"
    for names in ("mask_out", "mask_a"), ("mask_b",):
        yield masked(128, *names), "nvidia.masked_wgmma"
    yield gh.SegmentedGemm(a, a, gh.spec((8, 2), "int32")), "nvidia.segmented_wgmma"
    for rows, columns in (16, 14336), (1, 4096):
        yield gh.Gemm(halves(rows, 4096), mx_weights(columns, 4096)), "nvidia.mx_stream"
    experts = mx_weights(5760, 2880, "e2m1", 8)
    yield gh.GroupedGemm(halves(64, 2880), experts, offsets), "nvidia.mx_stream"
