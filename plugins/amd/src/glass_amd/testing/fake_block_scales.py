"""The rules and the meaning of hipBLASLt's scale mode VEC32_UE8M0."""

from collections.abc import Mapping, Sequence

import numpy as np

from glasshost.testing.fake_blas import FP8_KINDS, Matrix, Record

VEC32_UE8M0, BLOCK = 2, 32


def broken_rules(
    call: Record, layouts: Sequence[Record], k: int, transposed: tuple[bool, bool], arch: str
) -> Mapping[str, object]:
    """Each reason to refuse, and whether it applies.

    They are the API reference's, but for the transposes and the padding, where AMD's hipDNN
    provider shows what each architecture's kernels take.
    """
    a, b, _, d = layouts
    return {
        "block scales on this architecture": arch not in ("gfx950", "gfx1250"),
        "this pair of scale modes": {call.get(f"{x}_scale_mode") for x in "ab"} != {VEC32_UE8M0},
        "block scales on these types": not {a["kind"], b["kind"]} <= FP8_KINDS,
        "these sides with block scales": d["rows"] % 16 or d["columns"] % 16 or k % 128,
        "a batch with block scales": d["count"] != 1,
        "an epilogue with block scales": call["epilogue"] != 1,
        "these transposes with block scales": arch == "gfx1250" and transposed != (True, False),
        "padding with block scales": any(x["ld"] != x["rows"] for x in (a, b)),
    }


def scaled(codes: Matrix, stored_scales: Matrix, is_along_k: bool, arch: str) -> Matrix:
    """The values of `codes [rows, k]`, whose scales are stored in its own order."""
    rows, blocks = codes.shape[0], codes.shape[1] // BLOCK
    row, block = np.ogrid[:rows, :blocks]
    if arch == "gfx1250":
        places = block // 4 * 4 * rows + 4 * row + block % 4
    else:
        places = row * blocks + block if is_along_k else block * rows + row
    exponents = stored_scales[places].astype(np.float64)
    factors = np.where(exponents == 255, np.nan, 2 ** (exponents - 127))
    return np.asarray(codes.astype(np.float64) * factors.repeat(BLOCK, axis=1))
