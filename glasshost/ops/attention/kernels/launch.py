"""Launches of the attention kernels: the host's side of attention_call.h."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from glasshost.arrays.layout import Layout
from glasshost.core.kernel import Constant, Launch, Value
from glasshost.core.symbols import traceable_cache
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, next_power_of_two, round_up
from glasshost.kit.source import TYPES, Config, Dialect, Enumerator, Type
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.attention.kernels.tiles import AttentionTile, Geometry, has_vector_rows, head_run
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
# The start of a partial result in scratch. attention_partial.h says what follows it.
_PARTIAL_HEADER = Struct(
    "PartialHeader",
    dict.fromkeys(("row_max", "row_sum"), Constant(0, "float32")),
    alignment=VECTOR_BYTES,
).type
SCRATCH_RECORDS: Config = {"PlanEntry": _PLAN_ENTRY, "PartialHeader": _PARTIAL_HEADER}
_PLAN_THREADS, _COMBINE_THREADS, _SCAN_THREADS = 512, 128, 256
# As in attention_call.h's MaskSummary, and attention_scan.h's Extent.
_RANGES_BYTES, _KEYS_PER_WORD, _EXTENT_BYTES = 16, 16, 12
# In keys: the shortest worthwhile segment, and the fixed cost of starting a query tile.
_LEAST_SHARE, _Q_TILE_OVERHEAD = 128, 64


def scan_launch(
    dialect: Dialect, g: Geometry, marks_keys: bool = False
) -> tuple[tuple[Launch, ...], dict[str, int]]:
    """The first pass over a mask, if there is one, and its scratch.

    With `marks_keys` it also keeps a bit for each key that a query tile sees.
    """
    if not g.scans_mask:
        return (), {}
    p, mask = g.problem, g.problem.layouts["mask"]
    # A packed request may start at any key.
    run = 1 if "packed" in p.uses else head_run(mask)
    step = dialect.launch(
        f"{__package__}:attention_scan",
        {"BM": g.tile.rows, "Mask": _mask_type(p), "kRun": run, "marks_keys": marks_keys},
        *attention_arguments(g, p.layouts.keys() & {*LENGTHS, "mask"}, "summaries"),
        blocks=g.q_tiles,
        threads=_SCAN_THREADS,
        shared_memory=_EXTENT_BYTES * _SCAN_THREADS,
    )
    return (step,), {"summaries": g.q_tiles * (_RANGES_BYTES + 2 * _words_of_keys(p) * marks_keys)}


def _words_of_keys(p: AttentionProblem) -> int:
    return ceil_div(most_keys(p), _KEYS_PER_WORD)


def _mask_type(p: AttentionProblem) -> Type:
    return TYPES.get(p.dtypes.get("mask", "bool"), Type("bool"))


def whole_launch(
    dialect: Dialect,
    g: Geometry,
    kernel: str = f"{__package__}:attention_2d",
    shared_memory: int | None = None,
) -> Launch:
    """One block for each query tile and KV head. `kernel` may be a plugin's replacement."""
    return dialect.launch(
        kernel,
        {**tile_config(g), **result_config(g)},
        *attention_arguments(g, g.problem.layouts, "out"),
        blocks=g.q_tiles * g.problem.kv_heads,
        threads=g.threads,
        shared_memory=shared_memory or g.shared_memory,
        outputs=tuple(g.problem.outputs),
    )


def split_launches(
    dialect: Dialect, g: Geometry, segments: int
) -> tuple[tuple[Launch, ...], dict[str, int]]:
    """The plan, the segments and the combining step; and the scratch between them."""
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
        {**SCRATCH_RECORDS, **tile_config(g)},
        *attention_arguments(g, given | {"plan"}, "partials", segments),
        blocks=segments * p.kv_heads,
        threads=g.threads,
        shared_memory=g.shared_memory,
    )
    finishing = given & {*LENGTHS, "sinks", "k_scale", "v_scale"} | {"plan", "partials"}
    items = p.heads * ceil_div(p.value_size, 4)
    # Few tokens have many partial results each, and leave threads to spare.
    team, batch = (8, 8) if p.tokens * items <= 128 * g.target.cores else (1, 4)
    combine = dialect.launch(
        f"{__package__}:attention_combine",
        {
            **SCRATCH_RECORDS,
            "BM": g.tile.rows,
            "kResident": 4 if team > 1 else 8,
            "kTeam": team,
            "kBatch": batch,
            "has_mask": "mask" in given,
            "has_lse": "lse" in given,
            "Out": TYPES[p.result.dtype],
        },
        *attention_arguments(g, finishing, "out", segments),
        blocks=p.tokens * ceil_div(items * team, _COMBINE_THREADS),
        threads=_COMBINE_THREADS,
        outputs=tuple(p.outputs),
    )
    records = (segments * g.tile.rows + p.tokens * p.group) * p.kv_heads
    scratch = {
        "plan": _PLAN_ENTRY.nbytes * (g.q_tiles + 1),
        "partials": records * partial_record_bytes(p),
    }
    return (plan, *(replace(x, starts_early=True) for x in (partials, combine))), scratch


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
        "In": TYPES[p.dtype],
        "Tiled": TYPES[g.tiled_dtype],
        "ScoreAtom": g.atoms[0].type,
        "ValueAtom": g.atoms[1].type,
        "flushes_subnormals": g.atoms[1].flushes_subnormals,
        "Q": rows("q"),
        "KV": rows("k", "v"),
        "Mask": _mask_type(p),
        "is_mask_scanned": g.scans_mask,
        "kHeadSize": p.head_size,
        "kWidth": g.width,
        "kValueSize": p.value_size,
        "kValueWidth": g.value_width,
        "BM": g.tile.rows,
        "BN": g.tile.keys,
        "kAtomsM": g.tile.warp_rows // g.atoms[0].m,
        "kWarpsD": g.tile.column_warps,
        "kSwizzled": g.is_swizzled,
        "kQueryRowBytes": g.row_bytes(p.dtype),
        "kKeyRowBytes": g.row_bytes(g.tiled_dtype),
        "kValueRowBytes": g.row_bytes(g.tiled_dtype, g.value_width),
        "kStages": g.tile.stages,
        "kResident": g.resident,
        "has_key_scale": "k_scale" in x,
        "has_power_of_two_pages": (p.page_size or 0).bit_count() == 1,
        **{f"has_{name}": name in p.uses for name in ("softcap", "alibi", "mask")},
    }


def most_keys(p: AttentionProblem) -> int:
    table = p.layouts.get("block_table")
    return p.layouts["k"].shape[-3] * (table.shape[1] if table else 1)


def attention_arguments(
    g: Geometry, reads: Collection[str], writes: str, segments: int = 1
) -> tuple[Struct, Struct]:
    """The `Arrays` and `Params` of every attention kernel. An array not in `reads` is null."""
    if g.scans_mask and writes != "summaries":
        reads = {*reads, "summaries"}
    has_lse = writes == "out" and "lse" in g.problem.layouts
    return _arrays(frozenset(reads), writes, has_lse), _params(
        g.problem, g.tile, g.q_tiles, segments
    )


@lru_cache(maxsize=1024)
def _arrays(reads: frozenset[str], writes: str, has_lse: bool) -> Struct:
    inputs = ("q", "k", "v", *_INDICES, "mask", *_REALS, "summaries", "plan", "partials")
    # `output` is what this kernel writes: one of the last three, or the result.
    lse = pack.writes("lse") if has_lse else pack.reads(None)
    fields = {**pack.optional_reads(inputs, reads), "lse": lse, "output": pack.writes(writes)}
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
def _params(p: AttentionProblem, tile: AttentionTile, q_tiles: int, segments: int) -> Struct:
    x, is_packed = _with_pages(p.layouts), "packed" in p.uses
    pages, page_size = x["k"].shape[:2]
    window_left = min(p.window or 2 * MAX_COUNT, 2 * MAX_COUNT) - 1
    params: Fields = {
        **{name: Value(name, "float32") for name in p.scalars},
        **pack.int32s(
            # Unpaged, each request has `q_len` tokens, and one full page of its own.
            is_paged="block_table" in x,
            is_packed=is_packed,
            requests=p.requests,
            tokens=p.tokens,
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
            q_tiles=q_tiles,
            segments=segments,
            scan_width=min(next_power_of_two(max(_words_of_keys(p), 1)), _SCAN_THREADS),
            least_share=ceil_div(_LEAST_SHARE, tile.keys),
            q_tile_overhead=ceil_div(_Q_TILE_OVERHEAD, tile.keys),
        ),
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
    return Struct("AttentionParams", params)
