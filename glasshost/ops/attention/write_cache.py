"""`WriteCache`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

from glasshost.arrays import Array, Layout
from glasshost.arrays.dtypes import FP8
from glasshost.core.checks import INDICES, require
from glasshost.core.fields import (
    Operand,
    declare,
    read,
    updated,
)
from glasshost.core.op import Op, Shaped, Shapes, declared
from glasshost.core.problem import Numerics
from glasshost.errors import OpError
from glasshost.ops.attention.problem import ATTENTION_TYPES, WriteCacheProblem
from glasshost.ops.attention.scales import SCALES, require_scales, scale_operand


@declared
class WriteCache(Op):
    """Stores new tokens `[tokens, Hkv, D]` in the caches, as `x / scale`, and gives the caches.

    A token goes to `slot = page * page_size + offset`, or nowhere if that is -1. `v` may have its
    own D. Where the values are a part of the keys, `v` and `v_cache` are None.
    """

    name = "write_cache"

    k: Array = read()
    v: Array = declare(Operand("read", may_be_none=True))
    k_cache: Array = updated()
    v_cache: Array = declare(Operand("updated", may_be_none=True))
    slots: Array = read(is_keyed=False)
    _: KW_ONLY
    k_scale: float | Array = declare(scale_operand("k"), default=1.0)
    v_scale: float | Array = declare(scale_operand("v"), default=1.0)

    @classmethod
    def from_recording(cls, arguments: dict[str, Any]) -> Self:
        return cls(**{"v": None, "v_cache": None, **arguments})

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        return {}

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> WriteCacheProblem:
        k = require(layouts, "k", ("tokens", "Hkv", "D"), ATTENTION_TYPES)
        cache = require(layouts, "k_cache", ("pages", "page_size", *k.shape[1:]), (k.dtype, *FP8))
        *_, v_factor = factors = self.unpack()[2]
        if layouts.keys() & {"v", "v_cache"}:
            size = require(layouts, "v", (*k.shape[:-1], "Dv"), (k.dtype,)).shape[-1]
            require(layouts, "v_cache", (*cache.shape[:-1], size), (cache.dtype,))
            if 0 in (size, k.shape[-1]) and size != k.shape[-1]:
                raise OpError("v: its heads, or those of the keys, have no elements")
            uses = {"value_size"} if size != k.shape[-1] else set()
        elif v_factor != 1 or "v_scale" in layouts:
            raise OpError("v_scale: applies to v, which is None")
        else:
            uses = {"keys_alone"}
        require(layouts, "slots", k.shape[:1], INDICES)
        require_scales(layouts)
        is_scaled = factors != (1, 1) or layouts.keys() & set(SCALES)
        return WriteCacheProblem(
            op=self.name,
            result=Layout.contiguous(k.shape, cache.dtype),
            numerics=numerics,
            given=tuple((name, layouts[name]) for name in self.operands if name in layouts),
            uses=frozenset(uses | {"cache_scales"} if is_scaled else uses),
        )
