"""`<plugin>.write_cache`: launches of write_cache.h."""

from collections.abc import Mapping

from glasshost.core.candidate import GENERIC
from glasshost.core.kernel import Value
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit import arguments as pack
from glasshost.kit.candidate import KitCandidate
from glasshost.kit.sizes import ceil_div
from glasshost.kit.source import TYPES
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.attention.kernels.tiles import head_run
from glasshost.ops.attention.problem import GPU_FEATURES, WriteCacheProblem

_HEADS = "k", "v", "k_cache", "v_cache"
_THREADS, _ITEMS = 128, 4
# The blocks among which one tile's search for a repeated slot is divided.
_MOST_SHARES = 16
_MAX_COUNT = 2**31 - 2**12


class CacheWriter(KitCandidate[WriteCacheProblem]):
    short_name = "write_cache"
    ops = frozenset({"write_cache"})
    features = GPU_FEATURES

    def priority(self, problem: WriteCacheProblem, target: Target) -> int | str:
        pages, page_size, heads, _ = problem.layouts["k_cache"].shape
        head_size = max(x.shape[-1] for x in map(problem.layouts.get, "kv") if x)
        fits = max(pages * page_size, page_size, heads, head_size, heads * head_size) <= _MAX_COUNT
        return GENERIC if fits else "has too many slots, or too large a token, to count in 32 bits"

    def recipe(
        self, problem: WriteCacheProblem, target: Target, settings: Mapping[str, str]
    ) -> Recipe:
        x = problem.layouts
        pages, page_size, heads, head_size = x["k_cache"].shape
        value_size = x["v"].shape[-1] if "v" in x else head_size
        run = min(head_run(x[name]) for name in _HEADS if name in x)
        runs = ceil_div(_ITEMS, run)
        blocks_per_token = ceil_div(heads * max(head_size, value_size), _THREADS * runs * run)
        tokens = x["k"].shape[0]
        tiles = ceil_div(tokens, _THREADS * _ITEMS) if tokens > 1 else 0
        shares = min(max(tiles // 2, 1), _MOST_SHARES)
        checking_blocks = tiles * shares
        present = {name: name if name in x else None for name in _HEADS}
        arrays = {
            **{name: pack.reads(present[name], problem.dtype) for name in ("k", "v")},
            **pack.optional_reads(("slots", "k_scale", "v_scale"), x),
            **{name: pack.writes(present[name], problem.result.dtype) for name in _HEADS[2:]},
        }
        params: Fields = {
            **{name: Value(name, "float32") for name in problem.scalars},
            **pack.int32s(heads=heads, head_size=head_size, value_size=value_size),
            **pack.int32s(page_size=page_size, capacity=pages * page_size, shares=shares),
            **pack.int64s(
                tokens=tokens, checking_blocks=checking_blocks, blocks_per_token=blocks_per_token
            ),
            **{name: pack.head_strides(x.get(name)) for name in _HEADS},
            "slots": pack.indices(x["slots"]),
            **{name: pack.reals(x.get(name)) for name in ("k_scale", "v_scale")},
            "error": pack.errors(
                problem.op, kBadSlot="slots", kBadKeyScale="k_scale", kBadValueScale="v_scale"
            ),
        }
        types = {"In": TYPES[problem.dtype], "Cache": TYPES[x["k_cache"].dtype]}
        step = self.dialect.launch(
            f"{__package__}:write_cache",
            {"kItems": _ITEMS, "kRun": run, "kRuns": runs, "has_values": "v" in x, **types},
            Struct("WriteCacheArrays", arrays),
            Struct("WriteCacheParams", params),
            blocks=checking_blocks + tokens * blocks_per_token,
            threads=_THREADS,
            shared_memory=8 * _THREADS * _ITEMS,  # The hash set of distinct.h.
        )
        return Recipe(self.name, problem, (step,))
