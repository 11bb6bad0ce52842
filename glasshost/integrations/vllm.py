"""`unified_attention`, as vLLM's Triton back end and AITER call it."""

from typing import Any

from glasshost.arrays import Array
from glasshost.arrays.dtypes import FP8
from glasshost.arrays.lookup import view_of
from glasshost.core.checks import finite, is_array
from glasshost.dispatch import run
from glasshost.errors import OpError, UnsupportedError
from glasshost.ops.attention.op import PagedAttention

# They steer vLLM's own kernels, or qualify an option that we refuse, and so change no result.
_IGNORED = {
    "mm_prefix_clamp_sliding_window",
    "num_par_softmax_segments",
    "seq_threshold_3D",
    "softmax_segm_expsum",
    "softmax_segm_max",
    "softmax_segm_output",
    "use_td",
    "window_aware_segments",
}
# What else turns an option off, beside None and False. Mode 1 is FP8 with one scale.
_HARMLESS = {"chunk_lookback": (-1,), "kv_quant_mode": (0, 1)}


def unified_attention(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    cu_seqlens_q: Array,
    max_seqlen_q: int,
    seqused_k: Array,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: Array,
    softcap: float,
    q_descale: Array,
    k_descale: Array,
    v_descale: Array,
    *,
    alibi_slopes: Array = None,
    sinks: Array = None,
    **options: Any,
) -> Array:
    """Write the attention to `out`, and return that. An option that we lack is refused."""
    for name, value in options.items():
        is_harmless = isinstance(value, int) and value in _HARMLESS.get(name, ())
        if not (name in _IGNORED or value is None or value is False or is_harmless):
            raise UnsupportedError(f"{name}: glasshost does not implement this option")
    if is_array(causal):
        raise UnsupportedError("causal: glasshost takes one flag, not one for each request")
    if alibi_slopes is not None and sinks is not None:
        raise UnsupportedError("sinks: beside them vLLM's ALiBi has another origin than ours")

    is_fp8 = view_of(k, "k")[0].layout.dtype in FP8
    k_scale, v_scale = (
        _one_scale(name, x) if is_fp8 else 1.0
        for name, x in (("k_descale", k_descale), ("v_descale", v_descale))
    )
    if view_of(q, "q")[0].layout.dtype in FP8 and hasattr(q, "to"):
        # Every FP8 number is exact in the result's type, and both scales multiply the scores.
        q, k_scale = q.to(out.dtype), k_scale * _one_scale("q_descale", q_descale)
    elif q_descale is not None:
        raise UnsupportedError("q_descale: glasshost takes it only for a torch tensor q of FP8")
    op = PagedAttention(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        kv_lens=seqused_k,
        block_table=block_table,
        max_q_len=max_seqlen_q,
        max_kv_len=max_seqlen_k,
        causal=causal,
        scale=softmax_scale,
        window=_window(window_size),
        softcap=None if softcap is None else finite("softcap", softcap) or None,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        k_scale=k_scale,
        v_scale=v_scale,
        out=out,
    )
    return run(op)


def _window(window_size: object) -> int | None:
    match window_size:  # Both callers' own kernels read only the left side.
        case (int(left), _) if left >= -1:
            return left + 1 or None
    raise OpError(f"window_size: expected (left, right), with -1 for none; got {window_size!r}")


def _one_scale(name: str, descale: Array) -> Array:
    """vLLM passes one number, expanded to `[requests, Hkv]`."""
    if not is_array(descale):
        return 1.0 if descale is None else descale
    layout = view_of(descale, name)[0].layout
    if layout.span[1] - layout.span[0] > layout.itemsize:
        raise UnsupportedError(f"{name}: glasshost takes one scale for the whole cache")
    if layout.size == 1:
        return descale
    return descale[(slice(1),) * len(layout.shape)] if layout.size else 1.0
