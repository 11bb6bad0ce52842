"""Hypothesis strategies for ops of any shape, strides and types."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from glasshost.arrays.dtypes import FLOATS, FP8, numpy_dtype
from glasshost.ops import Clamp, Gemm, Gemv, PagedAttention
from glasshost.verify.layouts import LAYOUTS
from glasshost.verify.oracle import Values
from glasshost.verify.paging import paged

# Mostly within 2 of the edge of some tile.
_SIDES = st.one_of(
    st.integers(1, 9),
    st.builds(int.__add__, st.sampled_from([16, 32, 48, 64, 128]), st.integers(-2, 2)),
    st.integers(0, 70),
)
_ACTIVATIONS = st.sampled_from([None, None, "relu", "gelu", "gelu_tanh", "silu", Clamp(-1, 2)])


@st.composite
def products(draw: st.DrawFn) -> Gemm | Gemv:
    """A valid `Gemm` or `Gemv` on NumPy arrays."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))

    def array(shape: tuple[int, ...], dtype: str) -> Values:
        values = random.standard_normal(shape).astype(numpy_dtype(dtype))
        layout = draw(st.sampled_from([None, None, None, *LAYOUTS]))
        return LAYOUTS[layout](values) if layout and shape else values

    def narrowed(shape: tuple[int, ...]) -> tuple[int, ...]:
        """A shape that broadcasts to it."""
        kept = shape[draw(st.sampled_from([0, 0, 1, 2])) :]
        return tuple(draw(st.sampled_from([n, n, 1])) for n in kept)

    m, n, k = (draw(_SIDES) for _ in range(3))
    batch = tuple(draw(st.lists(st.sampled_from([2, 3, 1, 5]), max_size=3)))
    dtype = draw(st.sampled_from(FLOATS))
    out_dtype = draw(st.sampled_from([dtype, dtype, dtype, *FLOATS]))
    extra_dtypes = st.sampled_from([out_dtype, dtype, "float32"])
    is_gemv = draw(st.integers(0, 3)) == 3
    sides, b_sides = ((m,), (k,)) if is_gemv else ((m, n), (k, n))
    a_batch, b_batch = narrowed(batch), narrowed(batch)
    result = (*np.broadcast_shapes(a_batch, b_batch), *sides)

    rest: dict[str, Any] = {"activation": draw(_ACTIVATIONS), "out_dtype": out_dtype}
    rest["alpha"], rest["beta"] = (draw(st.sampled_from([1, 1, 0.3, -2, 0])) for _ in range(2))
    for name, shape in (("c", narrowed(result)), ("bias", sides[-1:])):
        rest[name] = array(shape, draw(extra_dtypes)) if draw(st.booleans()) else None
    rest["out"] = array(result, out_dtype) if draw(st.booleans()) else None
    a, b = array((*a_batch, m, k), dtype), array((*b_batch, *b_sides), dtype)
    return Gemv(a, b, **rest) if is_gemv else Gemm(a, b, **rest)


@st.composite
def paged_attentions(draw: st.DrawFn) -> PagedAttention:
    """A valid `PagedAttention` on NumPy arrays."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))

    def pick(*values: Any) -> Any:
        return draw(st.sampled_from(values))

    lengths = st.tuples(st.just(1) | _SIDES, _SIDES | st.integers(0, 700))
    kv_heads = pick(1, 2, 3)
    heads = kv_heads * pick(1, 4, 7, 20)
    per_head = random.standard_normal(heads).astype(np.float32)
    return paged(
        draw(st.lists(lengths, min_size=1, max_size=4)),
        *[random.standard_normal] * 3,
        heads=(heads, kv_heads),
        head_size=draw(st.sampled_from([64, 128, 96, 160, 192, 256]) | st.integers(1, 256)),
        page_size=pick(16, 1, 5, 48, 1000),
        dtype=pick(*FLOATS[:0:-1]),
        cache_dtype=pick(None, None, None, *FP8),
        index_dtype=pick("int32", "int64"),
        padding=pick(0, 3),
        causal=pick(True, False),
        scale=pick(None, -0.2, 0),
        window=pick(None, None, 1, 64, 100, 2**40),
        softcap=pick(None, None, 3, 1e6),
        sinks=pick(None, per_head),
        alibi_slopes=pick(None, None, per_head / 16),
    )
