"""The problems that the attention ops come to."""

import math
from collections.abc import Mapping

from glasshost.arrays import Array, Layout
from glasshost.arrays.dtypes import FP8
from glasshost.core.problem import LayoutProblem, Sizes
from glasshost.ops.attention.indices import packed_requests, paged_requests, written_tokens
from glasshost.ops.attention.scales import SCALES, require_positive_scales
from glasshost.records import cached_property, record

ATTENTION_TYPES = ("float32", "float16", "bfloat16")
QUERY_TYPES = (*ATTENTION_TYPES, "float64")
ATTENTION_FEATURES = frozenset(
    {*ATTENTION_TYPES, *FP8, "strided", "mixed_types", "batch_invariant"}
    | {"causal", "window", "softcap", "sinks", "alibi", "mask", "cache_scales"}
)
# Plugins declare the set above, so what it lacks is never offered to one that does not know it.
GPU_FEATURES = ATTENTION_FEATURES | {"lse", "value_size", "packed", "keys_alone"}
ALL_FEATURES = GPU_FEATURES | {"float64"}


@record
class _ProblemOnHeads(LayoutProblem):
    # The parts of the op, beyond its types and strides, that are in use.
    uses: frozenset[str]

    @cached_property
    def features(self) -> frozenset[str]:
        dtypes = {x for name, x in self.dtypes.items() if not name.endswith("lse")}
        used = {
            "strided": not all(x.is_contiguous for _, x in self.given),
            "mixed_types": len(dtypes & set(ATTENTION_TYPES)) > 1,
        }
        own = {self.dtype, *dtypes.intersection(FP8), *(name for name, on in used.items() if on)}
        return super().features | self.uses | own

    def _describe(self, sizes: str) -> str:
        extras = sorted(self.features - {self.dtype})
        return ", ".join([f"{self.op} {sizes}", self.dtype, *extras])


@record
class AttentionProblem(_ProblemOnHeads):
    """Both kinds end `q`, `k`, `v` and `out` with the axes (token, head, element).

    `lse` lacks the last of them.
    """

    scalars = ("scale", "softcap", "k_factor", "v_factor")

    requests: int
    # Estimates, which may steer a choice but never change a result.
    max_q_len: int
    max_kv_len: int
    window: int | None
    # The log-sum-exp, if it is wanted, with its axes in the op's order, as `result` has them.
    lse: Layout | None = None

    @property
    def outputs(self) -> dict[str, Layout]:
        return {"out": self.result} | ({"lse": self.lse} if self.lse else {})

    @cached_property
    def heads(self) -> int:
        return self.layouts["q"].shape[-2]

    @cached_property
    def kv_heads(self) -> int:
        return self.layouts["k"].shape[-2]

    @cached_property
    def head_size(self) -> int:
        return self.layouts["q"].shape[-1]

    @cached_property
    def value_size(self) -> int:
        return self.layouts["v"].shape[-1]

    @cached_property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // max(self.kv_heads, 1)

    @cached_property
    def tokens(self) -> int:
        """The queries of all requests, padding included."""
        return math.prod(self.layouts["q"].shape[:-2])

    @property
    def page_size(self) -> int | None:
        return self.layouts["k"].shape[1] if "block_table" in self.layouts else None

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "head_size": self.head_size}
        reach = {"page_size": self.page_size or 0, "window": self.window or 0}
        lengths = {"q_len": self.max_q_len, "kv_len": self.max_kv_len}
        return heads | reach, {"batch": self.requests, "tokens": self.tokens, **lengths}

    def __str__(self) -> str:
        lengths = f"{self.max_q_len}x{self.max_kv_len}, batch {self.requests}"
        sizes = " and ".join(map(str, dict.fromkeys((self.head_size, self.value_size))))
        return self._describe(f"{lengths}, {self.heads}/{self.kv_heads} heads of {sizes}")


@record
class PagedProblem(AttentionProblem):
    """A cache's scale is its array, if there is one, times its factor."""

    operands = (
        *("q", "k", "v", "cu_seqlens_q", "kv_lens", "block_table"),
        *("sinks", "alibi_slopes", "k_scale", "v_scale", "out", "lse"),
    )

    @property
    def index_layouts(self) -> dict[str, Layout]:
        names = ("cu_seqlens_q", "kv_lens", "block_table", *SCALES)
        return {name: x for name, x in self.given if name in names}

    def check_indices(self, arrays: Mapping[str, Array]) -> None:
        require_positive_scales(arrays)
        paged_requests(self, arrays["cu_seqlens_q"], arrays["kv_lens"], arrays["block_table"])


@record
class UnpagedProblem(AttentionProblem):
    """`mask` is `[B, Hq, Lq, Lk]`, with strides of 0 where it is broadcast."""

    operands = (
        *("q", "k", "v", "mask", "sinks", "alibi_slopes"),
        *("cu_seqlens_q", "cu_seqlens_k", "out", "lse"),
    )


@record
class PackedProblem(UnpagedProblem):
    """No operand has an axis of requests."""

    @property
    def index_layouts(self) -> dict[str, Layout]:
        return {name: self.layouts[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}

    def check_indices(self, arrays: Mapping[str, Array]) -> None:
        packed_requests(self, arrays["cu_seqlens_q"], arrays["cu_seqlens_k"])


@record
class WriteCacheProblem(_ProblemOnHeads):
    """Its `result` is the new keys, in the cache's type."""

    operands = ("k", "v", "k_cache", "v_cache", "slots", "k_scale", "v_scale")
    scalars = ("k_factor", "v_factor")

    @property
    def updated(self) -> tuple[str, ...]:
        return tuple(x for x in ("k_cache", "v_cache") if x in self.layouts)

    @property
    def index_layouts(self) -> dict[str, Layout]:
        return {name: x for name, x in self.given if name in ("slots", *SCALES)}

    def check_indices(self, arrays: Mapping[str, Array]) -> None:
        require_positive_scales(arrays)
        pages, page_size = self.layouts["k_cache"].shape[:2]
        written_tokens(arrays["slots"], pages * page_size)

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        tokens, kv_heads, head_size = self.result.shape
        return {"kv_heads": kv_heads, "head_size": head_size}, {"tokens": tokens}

    def __str__(self) -> str:
        tokens, heads, size = self.result.shape
        return self._describe(f"of {tokens} tokens, {heads} heads of {size}")


@record
class MergeProblem(_ProblemOnHeads):
    operands = ("a", "a_lse", "b", "b_lse", "out", "lse")
    scalars = ()

    @property
    def outputs(self) -> dict[str, Layout]:
        return {name: self.layouts[name] for name in ("out", "lse")}

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        return {"head_size": self.result.shape[-1]}, {"rows": self.layouts["lse"].size}

    def __str__(self) -> str:
        return self._describe(f"of {self.layouts['lse'].size} heads of {self.result.shape[-1]}")
