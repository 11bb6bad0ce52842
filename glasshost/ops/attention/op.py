"""`PagedAttention` and `Attention`, and the validation that turns them into a problem."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from glasshost.arrays import Array, Layout
from glasshost.arrays.dtypes import FP8
from glasshost.core import checks
from glasshost.core.checks import INDICES, require
from glasshost.core.fields import (
    Setting,
    constant,
    declare,
    read,
    written,
)
from glasshost.core.op import Op, Shaped, Shapes, declared, result_layout
from glasshost.core.problem import Numerics
from glasshost.errors import OpError
from glasshost.ops.attention.problem import (
    ATTENTION_TYPES,
    QUERY_TYPES,
    AttentionProblem,
    PackedProblem,
    PagedProblem,
    UnpagedProblem,
)
from glasshost.ops.attention.scales import SCALES, require_scales, scale_operand


def _split_scale(op: Any, scale: object) -> tuple[None, float]:
    if scale is not None:
        return None, checks.finite("scale", scale)
    # A `q` that is known only through DLPack is borrowed before anything is launched.
    *_, head_size = getattr(op.q, "shape", None) or (1,)
    return None, max(head_size, 1) ** -0.5


def _split_softcap(op: object, softcap: object) -> tuple[bool, float]:
    return softcap is None, 0.0 if softcap is None else checks.positive("softcap", softcap)


def _rounded_length(max_kv_len: object) -> int | None:
    """It is raised to a power of two, so that it seldom changes as requests grow."""
    keys = checks.count("max_kv_len", max_kv_len, 0)
    return keys and 1 << (keys - 1).bit_length()


_SCALE = Setting(_split_scale, {"": "float?"}, ("scale",), reads_op=True)
_SOFTCAP = Setting(_split_softcap, {"": "float?"}, ("softcap",))
_PACKING = "cu_seqlens_q", "cu_seqlens_k", "max_q_len", "max_kv_len"


class _Attention(Op):
    __slots__ = ()

    shared_scalars: ClassVar[Mapping[str, float]] = dict.fromkeys(AttentionProblem.scalars, 1.0)

    if TYPE_CHECKING:
        causal: bool
        window: int | None
        softcap: float | None
        sinks: Array
        alibi_slopes: Array
        return_lse: bool

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        q, v = (operands[name] for name in self.operands[:3:2])
        rows, shapes = q.shape[:-1], {}
        shapes["out"] = Shaped((*rows, v.shape[-1]), q.dtype)
        return shapes | {"lse": Shaped(rows, "float32")} if self.return_lse else shapes

    def _results(
        self, layouts: Mapping[str, Layout], heads: int, keys: str, kv_heads: int
    ) -> dict[str, Layout]:
        """With the checks on what has one entry for each head."""
        if heads and (kv_heads == 0 or heads % kv_heads):
            raise OpError(f"{keys}: has {kv_heads} heads; expected a divisor of q's {heads}")
        dtype, shapes = layouts["q"].dtype, self.result_shapes(layouts)
        sizes = {layouts["q"].shape[-1], shapes["out"].shape[-1]}
        if 0 in sizes and (len(sizes) > 1 or self.return_lse):
            raise OpError(f"{keys}: its heads, or those of the values, have no elements")
        allowed = {"out": ("float64",) if dtype == "float64" else ATTENTION_TYPES, "lse": ()}
        results = {x: result_layout(layouts, x, y, allowed[x]) for x, y in shapes.items()}
        for name in ("sinks", "alibi_slopes"):
            if name in layouts:
                require(layouts, name, (heads,), (dtype, results["out"].dtype, "float32"))
        return results

    def _uses(self, k: Layout, v: Layout, **more: bool) -> frozenset[str]:
        used = {
            "lse": self.return_lse,
            "value_size": k.shape[-1] != v.shape[-1],
            "causal": checks.flag("causal", self.causal),
            "window": self.window is not None,
            "softcap": self.softcap is not None,
            "sinks": self.sinks is not None,
            "alibi": self.alibi_slopes is not None,
            **more,
        }
        return frozenset(name for name, on in used.items() if on)


@declared
class PagedAttention(_Attention):
    """Attention of any mix of prefill and decode requests over a paged cache.

    `q` is `[tokens, Hq, D]`, and request `s` has its rows `cu_seqlens_q[s]:cu_seqlens_q[s + 1]`.
    The caches are `[pages, page_size, Hkv, D]`, and V may have its own D. The request has
    `kv_lens[s]` keys, its own included, and key `j` is on page `block_table[s, j // page_size]`.
    """

    name = "paged_attention"

    q: Array = read()
    k_cache: Array = read(is_keyed=False)
    v_cache: Array = read(is_keyed=False)
    _: KW_ONLY
    cu_seqlens_q: Array = read(is_keyed=False)
    kv_lens: Array = read(is_keyed=False)
    block_table: Array = read()
    max_q_len: int | None = constant("SymInt?", default=None)
    max_kv_len: int | None = constant("SymInt?", default=None, key=_rounded_length)
    causal: bool = constant("bool", default=True)
    scale: float | None = declare(_SCALE, default=None)
    window: int | None = constant("SymInt?", default=None)
    softcap: float | None = declare(_SOFTCAP, default=None)
    sinks: Array = read(default=None, is_keyed=False)
    alibi_slopes: Array = read(default=None, is_keyed=False)
    k_scale: float | Array = declare(scale_operand("k"), default=1.0)
    v_scale: float | Array = declare(scale_operand("v"), default=1.0)
    return_lse: bool = constant("bool", default=False)
    out: Array = written("out", "lse", default=None, has_parts_if="return_lse")

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> PagedProblem:
        *_, k_factor, v_factor = self.unpack()[2]
        q = require(layouts, "q", ("tokens", "Hq", "D"), QUERY_TYPES)
        k = require(layouts, "k_cache", ("pages", "page_size", "Hkv", q.shape[2]), (q.dtype, *FP8))
        v = require(layouts, "v_cache", (*k.shape[:-1], "Dv"), (k.dtype,))
        if k.shape[1] == 0:
            raise OpError(f"k_cache: has shape {k.shape}; expected a page size of at least 1")
        (requests,) = require(layouts, "kv_lens", ("requests",), INDICES).shape
        require(layouts, "cu_seqlens_q", (requests + 1,), INDICES)
        table = require(layouts, "block_table", (requests, "pages per request"), INDICES)
        require_scales(layouts)
        results = self._results(layouts, q.shape[1], "k_cache", k.shape[2])

        given = {**layouts, "k": k, "v": v, **results}
        max_q_len = checks.count("max_q_len", self.max_q_len, 0)
        max_kv_len = _rounded_length(self.max_kv_len)
        is_scaled = (k_factor, v_factor) != (1, 1) or bool(given.keys() & set(SCALES))
        return PagedProblem(
            op=self.name,
            result=results["out"],
            numerics=numerics,
            given=tuple((name, given[name]) for name in PagedProblem.operands if name in given),
            uses=self._uses(k, v, cache_scales=is_scaled),
            requests=requests,
            max_q_len=_longest(q.shape[0], requests) if max_q_len is None else max_q_len,
            max_kv_len=table.shape[1] * k.shape[1] if max_kv_len is None else max_kv_len,
            window=checks.count("window", self.window, 1),
            lse=results.get("lse"),
        )


@declared
class Attention(_Attention):
    """Attention over whole arrays, whose axes `layout` names: batch, length, head and element.

    `mask` is boolean (True attends) or added to the scores. It broadcasts to `[B, Hq, Lq, Lk]`.

    In the layout "thd" the requests are packed along one axis of tokens. Request `s` has the rows
    `cu_seqlens_q[s]:cu_seqlens_q[s + 1]` of `q`, and those of `k` and `v` that `cu_seqlens_k`
    gives. A mask then broadcasts to `[Hq, tokens of q, tokens of k]`.
    """

    name = "attention"

    q: Array = read()
    k: Array = read()
    v: Array = read(is_keyed=False)
    _: KW_ONLY
    layout: Literal["blhd", "bhld", "thd"] = constant("str")
    causal: bool = constant("bool", default=False)
    mask: Array = read(default=None, is_keyed=False)
    scale: float | None = declare(_SCALE, default=None)
    window: int | None = constant("SymInt?", default=None)
    softcap: float | None = declare(_SOFTCAP, default=None)
    sinks: Array = read(default=None, is_keyed=False)
    alibi_slopes: Array = read(default=None, is_keyed=False)
    cu_seqlens_q: Array = read(default=None, is_keyed=False)
    cu_seqlens_k: Array = read(default=None, is_keyed=False)
    max_q_len: int | None = constant("SymInt?", default=None)
    max_kv_len: int | None = constant("SymInt?", default=None, key=_rounded_length)
    return_lse: bool = constant("bool", default=False)
    out: Array = written("out", "lse", default=None, has_parts_if="return_lse")

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> UnpagedProblem:
        if not isinstance(self.layout, str) or self.layout not in ("blhd", "bhld", "thd"):
            raise OpError(f"layout: expected 'blhd', 'bhld' or 'thd'; got {self.layout!r}")
        self.unpack()
        # For each of the problem's axes, which it is here. The order is its own inverse.
        is_packed = self.layout == "thd"
        order = [0, 1, 2] if is_packed else [self.layout.index(axis) for axis in "blhd"]

        def in_layout(*sizes: int | str) -> tuple[int | str, ...]:
            return tuple(sizes[-len(order) :][axis] for axis in order)

        q = require(layouts, "q", in_layout("B", "Lq", "Hq", "D"), QUERY_TYPES)
        *batch, q_len, heads, head_size = _permuted(q, order).shape
        k = require(layouts, "k", in_layout(*batch, "Lk", "Hkv", head_size), (q.dtype,))
        v = require(layouts, "v", (*k.shape[:-1], "Dv"), (q.dtype,))
        *_, kv_len, kv_heads, _ = _permuted(k, order).shape
        results = self._results(layouts, heads, "k", kv_heads)

        given = {**layouts, **results}
        given |= {x: _permuted(given[x], order) for x in ("q", "k", "v", *results)}
        if mask := layouts.get("mask"):
            require(layouts, "mask", mask.shape, ("bool", q.dtype, results["out"].dtype, "float32"))
            given["mask"] = _broadcast_mask(mask, (*batch, heads, q_len, kv_len))
        if is_packed:
            requests, q_len, kv_len = self._packed_sizes(layouts, q_len, kv_len)
        elif stray := [x for x in _PACKING if getattr(self, x) is not None]:
            raise OpError(f"{stray[0]}: applies only to the layout 'thd', not {self.layout!r}")
        return (PackedProblem if is_packed else UnpagedProblem)(
            op=self.name,
            result=results["out"],
            numerics=numerics,
            given=tuple((name, given[name]) for name in self.operands if name in given),
            uses=self._uses(k, v, mask=mask is not None, packed=is_packed),
            requests=requests if is_packed else batch[0],
            max_q_len=q_len,
            max_kv_len=kv_len,
            window=checks.count("window", self.window, 1),
            lse=results.get("lse"),
        )

    def _packed_sizes(
        self, layouts: Mapping[str, Layout], queries: int, keys: int
    ) -> tuple[int, int, int]:
        """The number of requests, and estimates of their most queries and keys."""
        (totals,) = require(layouts, "cu_seqlens_q", ("requests + 1",), INDICES).shape
        if not totals:
            raise OpError("cu_seqlens_q: is empty; expected one more entry than there are requests")
        require(layouts, "cu_seqlens_k", (totals,), INDICES)
        max_q_len = checks.count("max_q_len", self.max_q_len, 0)
        max_kv_len = _rounded_length(self.max_kv_len)
        return (
            totals - 1,
            _longest(queries, totals - 1) if max_q_len is None else max_q_len,
            _longest(keys, totals - 1) if max_kv_len is None else max_kv_len,
        )


def _longest(tokens: int, requests: int) -> int:
    """Without a hint, all requests but one are taken to have one token."""
    return max(tokens - requests + 1, 1)


def _permuted(x: Layout, order: list[int]) -> Layout:
    """The log-sum-exp lacks the last axis, which stays in its place in the others."""
    order = order[: len(x.shape)]
    shape, strides = (tuple(each[axis] for axis in order) for each in (x.shape, x.strides))
    return replace(x, shape=shape, strides=strides)


def _broadcast_mask(mask: Layout, shape: tuple[int, ...]) -> Layout:
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if len(mask.shape) > len(shape) or any(n not in (1, size) for n, size in pairs):
        raise OpError(f"mask: has shape {mask.shape}, which does not broadcast to {shape}")
    own = [0 if n == 1 else step for n, step in zip(mask.shape, mask.strides, strict=True)]
    return replace(mask, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))
