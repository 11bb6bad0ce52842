"""Launches of the attention kernels: the host's side of attention_call.h."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from glasshost.arrays.layout import Layout
from glasshost.core.kernel import Constant, Launch, Value
from glasshost.core.symbols import traceable_cache
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, round_up
from glasshost.kit.source import TYPES, Config, Dialect, Enumerator, Type
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.attention.kernels.tiles import Geometry, has_vector_rows, head_run
from glasshost.ops.attention.problem import AttentionProblem
from glasshost.records import replace

# Keys and rows are counted in 32 bits, with room for their sums and differences.
MAX_COUNT = 2**30 - 2**12

LENGTHS = ("cu_seqlens_q", "kv_lens", "cu_seqlens_k")
_INDICES = ("cu_seqlens_q", "kv_lens", "block_table")
_REALS = ("sinks", "alibi_slopes", "k_scale", "v_scale")
# An entry of the plan in scratch. attention_segments.h says what it holds.
_PLAN_ENTRY = Struct(
    "PlanEntry",
    {"rows": [Constant(0, "int32")] * 4, "keys": [Constant(0, "int32")] * 4, "place": Constant(0)},
    alignment=VECTOR_BYTES,
).type
# The start of a partial result in scratch. attention_partial.h says what follows it. It fills a
# sector of the cache, so that no store writes only a part of one.
_PARTIAL_HEADER = Struct(
    "PartialHeader", dict.fromkeys(("row_max", "row_sum"), Constant(0, "float32")), alignment=32
).type
SCRATCH_RECORDS: Config = {"PlanEntry": _PLAN_ENTRY, "PartialHeader": _PARTIAL_HEADER}
_PLAN_THREADS, _COMBINE_THREADS, _SCAN_THREADS = 512, 128, 512
# As in attention_call.h's MaskSummary, and attention_scan.h's two Extents.
_KEYS_PER_WORD, _MOST_SCAN_PARTS, _EXTENT_BYTES = 16, 8, 24
# In keys: the shortest worthwhile segment, and the fixed cost of starting a query tile.
_LEAST_SHARE, _Q_TILE_OVERHEAD = 128, 64
# Under batch invariance, keys are split at the multiples of this. Changing it changes results.
INVARIANT_SPLIT = 512
# More scratch than this would not be kept from call to call.
MOST_PARTIAL_BYTES = 30 << 20

# Some launches, and the bytes of each scratch buffer that they need.
Steps = tuple[tuple[Launch, ...], dict[str, int]]


def scan_launch(dialect: Dialect, g: Geometry) -> Steps:
    """The first pass over a mask, if there is one."""
    if not g.scans_mask:
        return (), {}
    p, mask, sizes = g.problem, g.problem.layouts["mask"], _summary_sizes(g)
    # A packed request may start at any key.
    run = 1 if "packed" in p.uses else head_run(mask)
    config: Config = {"BM": g.tile.rows, "BN": g.tile.keys, "Mask": _mask_type(p), "kRun": run}
    step = dialect.launch(
        f"{__package__}:attention_scan",
        {**config, "marks_keys": g.marks_keys, "has_dense_mask_rows": _has_dense_mask_rows(p)},
        *attention_arguments(g, p.layouts.keys() & {*LENGTHS, "mask"}, "summaries"),
        blocks=g.q_tiles * sizes["scan_parts"],
        threads=_SCAN_THREADS,
        shared_memory=_EXTENT_BYTES * _SCAN_THREADS,
    )
    return (step,), {"summaries": g.q_tiles * sizes["summary_bytes"]}


def _summary_sizes(g: Geometry) -> dict[str, int]:
    """Those of attention_call.h's MaskSummary, and how the scan divides the keys."""
    tiles, words = (
        ceil_div(most_keys(g.problem), g.tile.keys),
        ceil_div(g.tile.keys, _KEYS_PER_WORD),
    )
    tile_map, bits = (round_up(x, VECTOR_BYTES) for x in (tiles, 2 * tiles * words * g.marks_keys))
    # A few query tiles would leave most cores idle, and all else waits for the scan.
    parts = min(2 * g.target.cores // max(g.q_tiles, 1), _MOST_SCAN_PARTS) if g.scans_mask else 1
    each = max(ceil_div(tiles, max(parts, 1)), 1)
    return {
        "summary_bytes": _MOST_SCAN_PARTS * VECTOR_BYTES + tile_map + bits,
        "tile_map_bytes": tile_map,
        "scan_parts": max(ceil_div(tiles, each), 1),
        "scan_tiles": each,
        "scan_width": words * min(each, _SCAN_THREADS // words),
    }


def _has_dense_mask_rows(p: AttentionProblem) -> bool:
    return "mask" in p.layouts and p.layouts["mask"].steps[-1] == 1


def _mask_type(p: AttentionProblem) -> Type:
    return TYPES.get(p.dtypes.get("mask", "bool"), Type("bool"))


def whole_launch(
    dialect: Dialect,
    g: Geometry,
    kernel: str = f"{__package__}:attention_2d",
    shared_memory: int | None = None,
) -> Launch:
    """One block for each query tile and KV head. `kernel` may be a plugin's replacement."""
    step = dialect.launch(
        kernel,
        {**tile_config(g), **result_config(g)},
        *attention_arguments(g, g.problem.layouts, "out"),
        blocks=g.q_tiles * g.problem.kv_heads,
        threads=g.threads,
        shared_memory=shared_memory or g.shared_memory,
        outputs=(*g.problem.outputs, *whole_scratch(g.problem)),
    )
    return replace(step, starts_early=True)


def whole_scratch(p: AttentionProblem) -> dict[str, int]:
    """Under batch invariance, the total of a row's earlier splits waits in a record."""
    if not p.numerics.batch_invariant:
        return {}
    rows = p.tokens * p.heads if most_keys(p) > INVARIANT_SPLIT else 1
    return {"partials": rows * partial_record_bytes(p)}


def planned_launches(dialect: Dialect, g: Geometry, segments: int) -> Steps:
    """The plan, its segments and the combining step."""
    p, given = g.problem, g.problem.layouts.keys()
    plan = dialect.launch(
        f"{__package__}:attention_plan",
        {**SCRATCH_RECORDS, "BM": g.tile.rows, "BN": g.tile.keys, "is_mask_scanned": g.scans_mask},
        *attention_arguments(g, given & {*LENGTHS, "k_scale", "v_scale"}, "plan", segments),
        blocks=1,
        threads=_PLAN_THREADS,
        shared_memory=8 * _PLAN_THREADS,
    )
    partials = dialect.launch(
        f"{__package__}:attention_3d",
        tile_config(g),
        *attention_arguments(g, given | {"plan"}, "partials", segments),
        blocks=segments * p.kv_heads,
        threads=g.threads,
        shared_memory=g.shared_memory,
    )
    records = (segments * g.tile.rows + p.tokens * p.group) * p.kv_heads
    scratch = {
        "plan": _PLAN_ENTRY.nbytes * (g.q_tiles + 1),
        "partials": records * partial_record_bytes(p),
    }
    return (plan, replace(partials, starts_early=True), _combine(dialect, g, segments)), scratch


def split_launches(dialect: Dialect, g: Geometry, splits: int) -> Steps:
    """So many blocks for each query tile and KV head, and the combining step."""
    p = g.problem
    partials = dialect.launch(
        f"{__package__}:attention_split",
        tile_config(g),
        *attention_arguments(g, p.layouts, "partials", splits, has_plan=False),
        blocks=g.q_tiles * p.kv_heads * splits,
        threads=g.threads,
        shared_memory=g.shared_memory,
    )
    steps = replace(partials, starts_early=True), _combine(dialect, g, splits, False)
    return steps, {"partials": splits * p.tokens * p.heads * partial_record_bytes(p)}


def _combine(dialect: Dialect, g: Geometry, segments: int, has_plan: bool = True) -> Launch:
    p, given = g.problem, g.problem.layouts.keys()
    reads = given & {*LENGTHS, "sinks", "k_scale", "v_scale"} | {"partials"}
    quads = ceil_div(p.value_size, 4)
    # Few tokens have many partial results each, and leave threads to spare. With many tokens, a
    # thread takes several quads, or finding its records would cost more than adding them.
    load = p.tokens * p.heads * quads / g.target.cores
    if load <= 64:
        team, batch, each = (1, 16, 1) if p.numerics.batch_invariant else (8, 8, 1)
    elif load <= 512:
        team, batch, each = 1, 8, 1
    elif load <= 2048:
        team, batch, each = 1, 3, 4
    else:
        team, batch, each = 1, 2, 8
    step = dialect.launch(
        f"{__package__}:attention_combine",
        {
            **SCRATCH_RECORDS,
            "BM": g.tile.rows,
            "kResident": 4 if batch * each <= 12 else 3,
            "kQuads": each,
            "kTeam": team,
            "kBatch": batch,
            "has_plan": has_plan,
            "is_batch_invariant": p.numerics.batch_invariant,
            **result_config(g),
        },
        *attention_arguments(g, reads | {"plan"} if has_plan else reads, "out", segments, has_plan),
        blocks=p.tokens * ceil_div(p.heads * ceil_div(quads, each) * team, _COMBINE_THREADS),
        threads=_COMBINE_THREADS,
        outputs=tuple(p.outputs),
    )
    return replace(step, starts_early=True)


def partial_record_bytes(p: AttentionProblem) -> int:
    """The scratch that one partial result of one query row takes."""
    return _PARTIAL_HEADER.nbytes + round_up(4 * p.value_size, VECTOR_BYTES)


def result_config(g: Geometry) -> Config:
    out = g.problem.layouts["out"]
    return {
        "Out": TYPES[out.dtype],
        "kOutRun": head_run(out),
        "has_lse": "lse" in g.problem.layouts,
    }


def tile_config(g: Geometry) -> Config:
    p, x = g.problem, g.problem.layouts

    def rows(*names: str) -> Config:
        # A lazy array's strides are known only to the kernel.
        vectors = "unknown" if g.target.is_functional else "vectors"
        kind = vectors if has_vector_rows(p, *names) else "elements"
        return {"T": TYPES[x[names[0]].dtype], "kRows": Enumerator(f"Rows::{kind}")}

    return {
        **SCRATCH_RECORDS,
        "In": TYPES[p.dtype],
        "Tiled": TYPES[g.tiled_dtype],
        "ScoreAtom": g.atoms[0].type,
        "ValueAtom": g.atoms[1].type,
        "flushes_subnormals": g.atoms[1].flushes_subnormals,
        "Q": rows("q"),
        "KV": rows("k", "v"),
        "Mask": _mask_type(p),
        "is_mask_scanned": g.scans_mask,
        "has_dense_mask_rows": _has_dense_mask_rows(p),
        "is_latent": g.is_latent,
        "is_batch_invariant": p.numerics.batch_invariant,
        "kStatisticsOffset": g.mainloop_bytes,
        "kHeadSize": p.head_size,
        "kWidth": g.width,
        "kValueSize": p.value_size,
        "kValueWidth": g.value_width,
        "BM": g.tile.rows,
        "BN": g.tile.keys,
        "kAtomsM": g.tile.warp_rows // g.atoms[0].m,
        "kWarpsD": g.tile.column_warps,
        "kWarpsK": g.tile.key_warps,
        "kSwizzled": g.is_swizzled,
        "kQueryRowBytes": g.row_bytes(p.dtype),
        "kKeyRowBytes": g.row_bytes(g.tiled_dtype),
        "kValueRowBytes": g.row_bytes(g.tiled_dtype, 0 if g.is_latent else g.value_width),
        "kStages": g.tile.stages,
        "kResident": g.resident,
        **{f"has_{name}": name in p.uses for name in ("softcap", "alibi", "mask")},
    }


def most_keys(p: AttentionProblem) -> int:
    table = p.layouts.get("block_table")
    return p.layouts["k"].shape[-3] * (table.shape[1] if table else 1)


def attention_arguments(
    g: Geometry, reads: Collection[str], writes: str, segments: int = 1, has_plan: bool = True
) -> tuple[Struct, Struct]:
    """The `Arrays` and `Params` of every attention kernel. An array not in `reads` is null.

    `segments` are those of a plan, or without one those of each query tile.
    """
    p, written = g.problem, []
    if g.scans_mask and writes != "summaries":
        reads = {*reads, "summaries"}
    if writes == "out":
        written = [*p.layouts.keys() & {"lse"}, *whole_scratch(p).keys() - reads]
    return _arrays(frozenset(reads), writes, *written), _params(g, segments, has_plan)


@lru_cache(maxsize=1024)
def _arrays(reads: frozenset[str], output: str, *also_written: str) -> Struct:
    inputs = ("q", "k", "v", *_INDICES, "mask", *_REALS, "summaries", "plan", "partials")
    # `output` is what this kernel writes: one of the last three, or the result.
    fields = {
        **pack.optional_reads(inputs, reads),
        "lse": pack.reads(None),
        **{name: pack.writes(name) for name in also_written},
        "output": pack.writes(output),
    }
    if "cu_seqlens_k" in reads:
        fields |= dict.fromkeys(_INDICES[1:], pack.reads("cu_seqlens_k"))
    return Struct("AttentionArrays", fields)


def row_strides(x: Layout | None) -> Struct:
    """Of an array with one number for each head of each token, such as the log-sum-exp."""
    return pack.head_strides(x and replace(x, shape=(*x.shape, 1), strides=(*x.strides, 0)))


def _with_pages(x: Mapping[str, Layout]) -> Mapping[str, Layout]:
    """Packed sequences as pages that overlap. attention_call.h explains it."""
    if not (totals := x.get("cu_seqlens_k")):
        return x
    pages = {
        name: replace(y, shape=(y.shape[0], *y.shape), strides=(y.strides[0], *y.strides))
        for name, y in (("k", x["k"]), ("v", x["v"]))
    }
    return {**x, **pages, **dict.fromkeys(_INDICES[1:], totals)}


# All the kernels of a recipe take the same.
@traceable_cache(maxsize=1)
def _params(g: Geometry, segments: int, has_plan: bool) -> Struct:
    p, tile = g.problem, g.tile
    x, is_packed = _with_pages(p.layouts), "packed" in p.uses
    pages, page_size = x["k"].shape[:2]
    window_left = min(p.window or 2 * MAX_COUNT, 2 * MAX_COUNT) - 1
    params: Fields = {
        **{name: Value(name, "float32") for name in p.scalars},
        **pack.int32s(
            requests=p.requests,
            tokens=p.tokens,
            # Unpaged, each request has so many tokens, and one full page of its own.
            q_len=x["q"].shape[-3],
            kv_heads=p.kv_heads,
            group=p.group,
            value_size=p.value_size,
            pages=pages,
            page_size=max(page_size, 1),
            most_keys=most_keys(p),
            # How many keys a query sees before and after its own position.
            window_left=window_left,
            window_right=0 if "causal" in p.uses else window_left,
            likely_pages=ceil_div(min(p.max_kv_len, most_keys(p)), page_size) if p.page_size else 0,
            likely_rows=g.likely_rows,
            q_tiles=g.q_tiles,
            segments=segments,
            # How far apart the partial records of a row's segments lie.
            segment_rows=tile.rows if has_plan else p.tokens * p.group,
            split_tiles=INVARIANT_SPLIT // tile.keys,
            **_summary_sizes(g),
            least_share=ceil_div(_LEAST_SHARE, tile.keys),
            q_tile_overhead=ceil_div(_Q_TILE_OVERHEAD, tile.keys),
        ),
        "by_group": pack.divisor(p.group),
        "by_page_size": pack.divisor(max(page_size, 1)),
        **{name: pack.head_strides(x[name], lazy=name) for name in ("q", "k", "v")},
        "mask": pack.head_strides(x.get("mask"), ("outer", "head", "token", "element")),
        "out": pack.head_strides(x["out"]),
        "lse": row_strides(x.get("lse")),
        **{name: pack.indices(x.get(name)) for name in _INDICES},
        **{name: pack.reals(x.get(name)) for name in _REALS},
        "error": pack.errors(
            p.op,
            kBadStarts="cu_seqlens_q",
            kBadLength="cu_seqlens_k" if is_packed else "kv_lens",
            kBadPage="block_table",
            kBadKeyScale="k_scale",
            kBadValueScale="v_scale",
        ),
    }
    flags = {"is_paged": "block_table" in x, "is_packed": is_packed}
    flags["has_additive_mask"] = p.dtypes.get("mask", "bool") != "bool"
    flags |= {f"has_{name}": name in x for name in ("sinks", "k_scale", "v_scale")}
    return Struct("AttentionParams", params, flags=tuple(flags.items()))
