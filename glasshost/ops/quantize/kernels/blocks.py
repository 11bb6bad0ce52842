"""Launches of quantize_blocks.h."""

from glasshost.core.kernel import Launch
from glasshost.core.target import Target
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, has_vector_lines, run_of
from glasshost.kit.source import TYPES, Config, Dialect
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.quantize.problem import QuantizeProblem

_THREADS, _VECTOR = 256, 8
# A team holds up to this many pieces each, before the next larger team is used.
_PIECES_PER_THREAD, _TEAMS = 8, (1, 16, _THREADS)


def quantize_blocks(dialect: Dialect, p: QuantizeProblem, target: Target) -> Launch:
    x, values, rank = p.encoded, p.values, len(p.batch)
    if values.column_major and values.columns > 1:
        x, values = x.T, values.T
    height, width = min(x.block[0], values.rows), min(x.block[1], values.columns)
    has_vectors = (
        width % _VECTOR == values.columns % _VECTOR == 0
        and not (values.column_major or x.codes.column_major)
        and has_vector_lines(values)
        and run_of(x.codes) >= _VECTOR
    )
    piece = _VECTOR if has_vectors else 1
    pieces = height * width // piece
    team = next((n for n in _TEAMS if pieces <= n * _PIECES_PER_THREAD), _THREADS)
    config: Config = {
        "Values": TYPES[values.dtype],
        "Format": TYPES[x.format],
        "kPiece": piece,
        "kVector": min(piece, VECTOR_BYTES // values.itemsize),
        "kTeam": team,
    }
    arrays = {
        "x": pack.reads(values.name, values.dtype),
        "scales": pack.writes(x.scales.name, "float32"),
        "codes": pack.writes(x.codes.name, "uint8"),
    }
    params: Fields = {
        "batch": pack.batch(p.count, p.batch, rank),
        **pack.int64s(rows=values.rows, columns=values.columns, height=height, width=width),
        **pack.int64s(blocks_down=x.scales.rows, blocks_across=x.scales.columns),
        "values": pack.strides(values, rank),
        "codes": pack.strides(x.codes, rank),
        "scales": pack.strides(x.scales, rank),
    }
    return dialect.launch(
        f"{__package__}:quantize_blocks",
        config,
        Struct("BlockArrays", arrays),
        Struct("BlockParams", params),
        blocks=ceil_div(p.count * x.scales.rows * x.scales.columns, _THREADS // team),
        threads=_THREADS,
        shared_memory=4 * _THREADS // target.warp_size,
        outputs=(x.scales.name, x.codes.name),
    )
