"""AMD's attention candidates, and the rule that puts a problem on a path."""

from glass_amd.architectures import HIP
from glasshost.kit.candidate import choose_tile
from glasshost.kit.sizes import next_power_of_two
from glasshost.ops.attention.kernels.candidates import (
    AttentionCandidate,
    Cohort,
    Path,
    unified_attention,
)
from glasshost.ops.attention.kernels.launch import whole_launch
from glasshost.ops.attention.kernels.tiles import AttentionTile, Geometry
from glasshost.plugin import ATTENTION_FEATURES, AttentionProblem, Launch, Target

_HEAD_SIZES, _PAGE_SIZES = (64, 128, 256), (16, 32, 64)
_FEATURES = ATTENTION_FEATURES - {"alibi", "mask", "batch_invariant"} | {"lse", "packed"}
_EXTRAS = frozenset({"window", "sinks", "softcap"})


def select_path(p: AttentionProblem, target: Target) -> Path:
    """That of AMD's own dispatcher: split the keys only if they are many and the blocks few."""
    block_rows = max(16, next_power_of_two(p.group))
    programs = (p.tokens // (block_rows // p.group) + p.requests) * p.kv_heads
    return "2d" if p.window or p.max_kv_len <= 512 or programs > 4 * target.cores else "3d"


def _not_native(p: AttentionProblem) -> str | None:
    if p.head_size not in _HEAD_SIZES:
        return f"takes heads of 64, 128 or 256 elements, not {p.head_size}"
    if p.page_size not in (None, *_PAGE_SIZES):
        return f"takes pages of 16, 32 or 64 tokens, not {p.page_size}"
    return None


def _is_plain(p: AttentionProblem) -> bool:
    return not p.uses & _EXTRAS and p.dtypes["k"] == p.dtype


def in_dense_pipe_cohort(p: AttentionProblem) -> bool:
    return _is_plain(p) and p.head_size in (64, 128) and not 2 <= p.max_q_len <= 768


def in_d256_decode_cohort(p: AttentionProblem) -> bool:
    return _is_plain(p) and p.head_size == 256 and p.max_q_len == 1


def _geometry(
    p: AttentionProblem, target: Target, tile: AttentionTile, wanted: str | None
) -> Geometry:
    atom = HIP.attention_atom(target, p.dtype)
    assert atom, "a cohort's architectures and types all have one"
    return Geometry(p, target, choose_tile([tile], wanted), (atom, atom), p.dtype)


class DensePipe(AttentionCandidate):
    """dense_pipe.h: whole tiles of keys and values are in flight during every MFMA."""

    def __init__(self) -> None:
        description = "D = 64 or 128, no FP8, window, sinks or softcap, and 1 or over 768 queries"
        cohort = Cohort(
            ("gfx942",), ("float16",), in_dense_pipe_cohort, description, _FEATURES, _not_native
        )
        super().__init__(
            HIP,
            select_path,
            "2d",
            algorithm="dense_pipe",
            spec_id="gfx942_dense_pipe",
            cohort=cohort,
        )

    def geometry(self, problem: AttentionProblem, target: Target, tile: str | None) -> Geometry:
        # Either way two stages fill just over half of the LDS.
        keys = 4096 // problem.head_size
        is_decode = problem.max_q_len == 1
        own = AttentionTile(16, keys, 16, 4) if is_decode else AttentionTile(128, keys, 32)
        return _geometry(problem, target, own._replace(stages=2), tile)

    def whole(self, geometry: Geometry) -> Launch:
        rows, keys = geometry.tile.rows, geometry.tile.keys
        # The tiles, an offset for each of their rows, and the word that notes a bad page.
        lds = max(rows, 4 * keys) * geometry.row_bytes(geometry.tiled_dtype)
        lds += 8 * (rows + 4 * keys + 1)
        return whole_launch(HIP, geometry, "dense_pipe", lds)


class D256Decode(AttentionCandidate):
    """Four waves share each tile: a wave loads a quarter of it, and sums a quarter of the head."""

    def __init__(self) -> None:
        description = "D = 256, no FP8, window, sinks or softcap, and one query for each request"
        cohort = Cohort(
            ("gfx942", "gfx950"),
            ("bfloat16",),
            in_d256_decode_cohort,
            description,
            _FEATURES,
            _not_native,
        )
        super().__init__(HIP, select_path, "3d", algorithm="d256_decode", cohort=cohort)

    def geometry(self, problem: AttentionProblem, target: Target, tile: str | None) -> Geometry:
        # As many keys as the LDS holds, with room on gfx950 for two workgroups.
        keys = 48 if target.arch == "gfx942" else 64
        return _geometry(problem, target, AttentionTile(16, keys, 16, column_warps=4), tile)


ATTENTION_CANDIDATES = [DensePipe(), D256Decode(), *unified_attention(HIP, select_path)]
