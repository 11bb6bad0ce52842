"""The fake cuBLASLt's FP8 products: their rules, and their sums."""

from collections.abc import Mapping, Sequence

import numpy as np

from glass_nvidia.testing import fake_block_scales
from glasshost.testing.fake_blas import FP8_KINDS, Matrix, Record

Faults = Mapping[str, object]

_OUTER_VECTOR, _FLOAT32, _E5M2 = 3, 0, 29
# Hopper's FP8 units keep 13 bits of a sum's fraction. Unless accumulation is fast, the sum moves
# to float32 after this many products.
_KEPT_BITS, _PROMOTION = 0xFFFFFC00, 128


def broken_rules(
    call: Record, layouts: Sequence[Record], arch: str, version: int
) -> tuple[Faults, Faults]:
    """What would make the call invalid, and what unsupported; each with whether it applies."""
    a, b, _, d = layouts
    modes = tuple(call.get(f"{x}_scale_mode", 0) for x in "ab")
    has_blocks = modes in fake_block_scales.MODES
    pointers = [call.get(f"{x}_scales", 0) for x in "ab"]
    if a["kind"] not in FP8_KINDS:
        return {"scales are only for narrow types": any(modes) or any(pointers)}, {}
    result_unit = 4 if d["kind"] == _FLOAT32 else 8
    invalid = {
        "no such scale mode before 12.9": version < 120900,
        "no such pair of scale modes": set(modes) != {_OUTER_VECTOR} and not has_blocks,
        "a scale pointer is not set, or is misaligned": any(not x or x % 16 for x in pointers),
        "a line is not a multiple of 16 bytes": any(
            x[side] % unit
            for x, unit in ((a, 16), (b, 16), (d, result_unit))
            for side in ("rows", "ld")
        ),
    }
    unsupported = {
        "these scale modes on this architecture": arch != "sm_90",
        "FP8 in any layout but TN": not call.get("trans_a") or call.get("trans_b"),
        "E5M2 times E5M2": a["kind"] == b["kind"] == _E5M2,
        "these scale modes for a batch": a["count"] > 1,
        "blocks, unless M and N are multiples of 4": has_blocks and (d["rows"] | d["columns"]) % 4,
        "blocks with fast accumulation": has_blocks and call.get("fast_accumulation"),
    }
    return invalid, unsupported


def sums(a: Matrix, b: Matrix, is_fast: bool) -> Matrix:
    """`a @ b` in float32, with fewer bits in each stretch that the units sum by themselves."""
    step = a.shape[2] if is_fast else _PROMOTION
    parts = (a[:, :, k : k + step] @ b[:, k : k + step] for k in range(0, a.shape[2], step))
    return np.asarray(sum((x.view(np.uint32) & _KEPT_BITS).view(np.float32) for x in parts))
