"""`<plugin>.mx`: launches of quantize.h, quantize_blocks.h and dequantize.h."""

from collections.abc import Mapping
from dataclasses import replace

from glasshost.core.candidate import GENERIC
from glasshost.core.kernel import Launch
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.kit import arguments as pack
from glasshost.kit.candidate import KitCandidate
from glasshost.kit.sizes import ceil_div, has_vector_lines
from glasshost.kit.source import TYPES, Config, Dialect
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.quantize.encoded import PARTS
from glasshost.ops.quantize.formats import BLOCK, QUANTIZED_FEATURES, SCALING_FEATURES
from glasshost.ops.quantize.kernels.blocks import quantize_blocks
from glasshost.ops.quantize.kernels.codes import (
    blocks_struct,
    codes_spec,
    part_pointees,
    part_strides,
    sides_refusal,
    stored_strides,
)
from glasshost.ops.quantize.problem import DequantizeProblem, QuantizeProblem

_THREADS, _PIECE, _ITEMS = 128, 8, 4
# The blocks that must fit on an SM. With fewer, too little is in flight while they encode.
_RESIDENT = 8


class Scaling(KitCandidate[QuantizeProblem | DequantizeProblem]):
    short_name = "mx"
    ops = frozenset({"quantize", "dequantize"})
    features = SCALING_FEATURES | QUANTIZED_FEATURES

    def priority(self, problem: QuantizeProblem | DequantizeProblem, target: Target) -> int | str:
        return sides_refusal(problem.encoded) or GENERIC

    def recipe(
        self,
        problem: QuantizeProblem | DequantizeProblem,
        target: Target,
        settings: Mapping[str, str],
    ) -> Recipe:
        if isinstance(problem, DequantizeProblem):
            return Recipe(self.name, problem, (dequantize(self.dialect, problem, target),))
        build = _quantize if problem.encoded.is_mx else quantize_blocks
        return Recipe(self.name, problem, (build(self.dialect, problem, target),))


def portable(dialect: Dialect) -> list[Scaling]:
    return [Scaling(dialect)]


def _quantize(dialect: Dialect, p: QuantizeProblem, target: Target) -> Launch:
    outputs = scales, codes = p.encoded.scales.name, p.encoded.codes.name
    arrays = {
        "x": pack.reads(p.values.name, p.values.dtype),
        "scales": pack.writes(scales, "uint8"),
        "codes": pack.writes(codes, "uint8"),
    }
    config = {"rounds_up": p.rounding == "rceil"}
    return _launch(dialect, "quantize", p, target, config, arrays, outputs, BLOCK)


def dequantize(
    dialect: Dialect, p: DequantizeProblem, target: Target, *, is_awaited: bool = False
) -> Launch:
    """Its matrices may be named after a GEMM's operands, or after scratch.

    If `is_awaited`, the next kernel is one of ours that waits for it, and so may start early.
    """
    x = p.encoded
    is_across = x.codes.column_major if x.codes_per_item == 1 else x.packed_axis == 0
    if is_across and not x.is_mx:  # A piece is read best along the axis that is packed.
        p = replace(p, values=p.values.T, encoded=x.T)
    others = zip(PARTS[1:], part_pointees(x), strict=True)
    arrays = {
        "a": pack.reads(x.codes.name, x.codes.dtype),
        **{f"a_{part}": pack.reads(*pointee) for part, pointee in others},
        "out": pack.writes(p.values.name, p.values.dtype),
    }
    config = {"is_awaited": is_awaited}
    return _launch(dialect, "dequantize", p, target, config, arrays, (p.values.name,), _PIECE)


def _launch(
    dialect: Dialect,
    name: str,
    p: QuantizeProblem | DequantizeProblem,
    target: Target,
    config: Config,
    arrays: Fields,
    outputs: tuple[str, ...],
    piece: int,
) -> Launch:
    values, count = p.values, p.count
    lines, length = values.rows, ceil_div(values.columns, piece)
    if is_down := values.column_major:
        lines, length = length, lines
    real = "float64" if values.dtype == "float64" else "float32"
    team = 32 if length > 8 * _ITEMS else 1
    params: Fields = {
        "batch": pack.batch(count, p.batch, len(p.batch)),
        **pack.int64s(rows=values.rows, k=values.columns),
        "values": pack.strides(values, len(p.batch)),
        "a": stored_strides(p.encoded.codes, len(p.batch)),
        **part_strides("a", p.encoded, len(p.batch)),
        "a_blocks": blocks_struct(p.encoded),
    }
    common: Config = {
        "Values": TYPES[values.dtype],
        "Codes": codes_spec(p.encoded, target, piece, real),
        "has_value_vectors": not is_down and has_vector_lines(values),
        "kRank": max(len(p.batch), 1),
        "kResident": _RESIDENT,
        "kDown": is_down,
        "kTeam": team,
        "kItems": _ITEMS,
    }
    return dialect.launch(
        f"{__package__}:{name}",
        {**common, **config},
        Struct("ScalingArrays", arrays),
        Struct("ScalingParams", params),
        blocks=ceil_div(count * lines * ceil_div(length, team * _ITEMS), _THREADS // team),
        threads=_THREADS,
        outputs=outputs,
    )
