"""What differs between AMD's architectures, as far as a choice of kernel goes."""

import re
from dataclasses import replace

from glasshost.kit.source import (
    TYPES,
    Atom,
    Dialect,
    Fp8Tiles,
    MxOperands,
    RawTiles,
    TileShape,
    Type,
)
from glasshost.plugin import Target

# The compute units of a typical card, and the LDS that a workgroup can have, in KiB.
_TYPICAL = {"gfx90a": (104, 64), "gfx942": (304, 64), "gfx950": (256, 160), "gfx1250": (256, 320)}
_OTHERS = (48, 64)
# With RDNA3.5, whose WMMA is the same.
_RDNA3 = ("gfx110", "gfx115")

# The depth of the 16-bit matrix instruction. Elsewhere we use SIMT arithmetic.
_ATOM_DEPTHS = {"gfx90a": 16, "gfx942": 16, "gfx950": 32, "gfx1250": 32}
_ATOM_TYPES = {"float16": Type("MmaHalf"), "bfloat16": Type("MmaBfloat")}

# What gfx950's scaled MFMA reads. FNUZ is not among them.
_SCALED_FORMATS = frozenset({"float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"})
# The speeds are not measured: they are twice the kit's, as the instruction's nominal rate is.
_SCALED_TILES = (
    TileShape(128, 128, 512, 64, 32, 2.0),
    TileShape(64, 64, 512, 32, 32, 1.4),
    TileShape(32, 32, 512, 16, 16, 0.7),
    TileShape(16, 64, 512, 16, 16, 0.44),
)
# For each architecture with FP8 units: how the formats that they can take reach them.
_FP8_RECODERS = {
    "gfx942": {"float8_e4m3fn": Type("OcpToFnuz"), "float8_e4m3fnuz": Type("SameCodes")},
    "gfx950": {"float8_e4m3fn": Type("SameCodes")},
    "gfx1250": {"float8_e4m3fn": Type("SameCodes")},
}
# These speeds are not measured either.
_FP8_TILES = (
    TileShape(128, 64, 128, 32, 32, 1.7),
    TileShape(64, 64, 128, 32, 32, 1.4),
    TileShape(32, 32, 128, 16, 16, 0.7),
    TileShape(16, 64, 128, 16, 16, 0.44),
)


def architecture(name: str) -> str | None:
    """`gfx942:sramecc+:xnack-` is gfx942. None for a name that is not of GFX9 or later."""
    match = re.fullmatch(r"(gfx(?:9|1[0-9])[0-9][0-9a-f])(?::[a-z-]+[+-])*", name)
    return match[1] if match else None


def wavefront_size(arch: str) -> int:
    return 64 if arch.startswith("gfx9") else 32


def typical_target(name: str) -> Target | None:
    if (arch := architecture(name)) is None:
        return None
    cores, lds_kib = _TYPICAL.get(arch, _OTHERS)
    return card_target(arch, cores, lds_kib * 1024)


def card_target(arch: str, cores: int, lds_bytes: int) -> Target:
    is_rdna3 = arch.startswith(_RDNA3)
    flushed = ("float16", "bfloat16") if arch == "gfx90a" else ("bfloat16",) if is_rdna3 else ()
    return Target(
        "hip",
        arch,
        cores,
        wavefront_size(arch),
        lds_bytes,
        flushed_types=flushed,
        has_exact_integer_sums=not is_rdna3,
    )


class Hip(Dialect):
    plugin = "amd"
    platform = "hip"
    package = "glass_amd"
    compiler = "hiprtc"
    # Tiles on their way to the LDS take registers too.
    sum_bytes_per_thread = 256
    # With 1024 threads in each, that is the 2^31 that every HIP version allows.
    blocks_per_row = 1 << 21

    @property
    def sources(self) -> tuple[str, ...]:
        families = "glasshost.ops.attention.kernels", "glass_amd.attention", "glass_amd.gemm"
        return *super().sources, *families

    def atom(self, target: Target, dtype: str) -> Atom | None:
        if target.arch not in _ATOM_DEPTHS or dtype not in _ATOM_TYPES:
            return None
        return Atom(_ATOM_TYPES[dtype], m=16, n=16, k=_ATOM_DEPTHS[target.arch], pitches=(8, 8))

    def attention_atom(self, target: Target, dtype: str) -> Atom | None:
        atom = self.atom(target, dtype)
        # No weight that counts is small enough to be subnormal in bfloat16.
        flushes = dtype == "float16" and dtype in target.flushed_types
        return atom and replace(
            atom, type=Type(atom.type.replace("Mma", "Chained")), flushes_subnormals=flushes
        )

    def raw_tiles(self, target: Target, operands: MxOperands) -> RawTiles | None:
        a, b = operands.a_format, operands.b_format
        if target.arch != "gfx950" or not (a and b and {a, b} <= _SCALED_FORMATS):
            return None
        name = Type(f"MmaScaled<{TYPES[a]}, {TYPES[b]}>")
        atom = Atom(name, m=16, n=16, k=128, pitches=(16, 16))
        return RawTiles(atom, "ab", _SCALED_TILES, self.stages(target))

    def fp8_tiles(self, target: Target) -> Fp8Tiles | None:
        if not (recoders := _FP8_RECODERS.get(target.arch)):
            return None
        atom = Atom(Type("MmaBlockFp8"), m=16, n=16, k=128, pitches=(16, 16))
        return Fp8Tiles(atom, recoders, _FP8_TILES)


HIP = Hip()
