"""Ops on specs that between them reach Hopper's own kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import glasshost as gh
from glasshost.core.op import Op
from glasshost.testing.helpers import paged_spec


def halves(*shape: int) -> Any:
    return gh.spec(shape, "bfloat16")


def mx_weights(n: int, k: int, format: str = "e2m1", *batch: int) -> gh.Dequantize:
    codes, scales = (gh.spec((*batch, n, k // x), "uint8") for x in (1 + (format == "e2m1"), 32))
    return gh.Dequantize(codes.mT, scales.mT, format)


def weights(checkpoint: str, n: int, k: int, *batch: int) -> gh.Dequantize:
    """Stored as a checkpoint of that layout has them."""

    def stored(rows: int, columns: int, dtype: str) -> Any:
        return gh.spec((*batch, rows, columns), dtype).mT

    codes = stored(n, k // 8, "int32")
    integers = partial(gh.Dequantize, codes, format="uint4", block=(128, 1), axis=-2)
    match checkpoint:
        case "W4A16":
            return integers(stored(n, k // 128, "bfloat16"), zeros=8)
        case "AWQ":
            return integers(stored(n, k // 128, "float16"), zeros=stored(n, k // 128, "uint8"))
        case "NVFP4":
            scales = stored(n, k // 16, "float8_e4m3fn")
            return gh.Dequantize(codes, scales, "e2m1", block=(16, 1), axis=-2, factor=0.5)
        case "block FP8":
            scales = stored(n // 128, k // 128, "float32")
            return gh.Dequantize(stored(n, k, "float8_e4m3fn"), scales, block=(128, 128))
    return mx_weights(n, k, {"MXFP4": "e2m1", "MXFP8": "e4m3"}[checkpoint], *batch)


def expert_layer(tokens: int, hidden: int = 2048, width: int = 768) -> gh.MoE:
    w_in, w_out = halves(128, 2 * width, hidden).mT, halves(128, hidden, width).mT
    ids, weights = gh.spec((tokens, 8), "int32"), gh.spec((tokens, 8))
    return gh.MoE(halves(tokens, hidden), w_in, w_out, ids, weights)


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
        paged_spec(64, 200, 4096, page_size=1, cache_dtype="float8_e4m3fn"),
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
    yield expert_layer(4096), "nvidia.moe_wgmma"
    for layer in (
        gh.Gemm(halves(16, 4096), mx_weights(14336, 4096)),
        gh.Gemm(halves(256, 4096), weights("block FP8", 14336, 4096), activation="gelu"),
        gh.GroupedGemm(halves(900, 2048), weights("AWQ", 2048, 2048, 8), offsets),
    ):
        yield layer, "nvidia.mx_stream"
