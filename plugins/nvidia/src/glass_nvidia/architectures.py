"""What differs between NVIDIA's architectures, as far as a choice of kernel goes."""

from glasshost.kit.source import TYPES, Atom, Dialect, MxOperands, RawTiles, TileShape, Type
from glasshost.plugin import Target

OLDEST = 75

# The SMs of a typical card, and the most shared memory that a block can ask for, in KiB.
_TYPICAL = {
    75: (40, 64),
    80: (108, 163),
    86: (84, 99),
    87: (16, 163),
    88: (12, 99),
    89: (128, 99),
    90: (132, 227),
    100: (148, 227),
    101: (20, 227),
    103: (148, 227),
    110: (20, 227),
    120: (170, 99),
    121: (48, 99),
}

_SIXTEEN_BIT = {
    "float16": Atom(Type("MmaHalf"), m=16, n=16, k=16, pitches=(8, 8)),
    "bfloat16": Atom(Type("MmaBfloat"), m=16, n=16, k=16, pitches=(8, 8)),
}
# Only these have float64 tensor cores worth the name.
_WIDE = {
    (80, "float64"): Atom(Type("MmaDouble"), m=8, n=8, k=4, pitches=(4, 4), sum_bytes=8),
    (90, "float64"): Atom(Type("MmaWide<double>"), m=16, n=8, k=8, pitches=(4, 4), sum_bytes=8),
    (90, "float32"): Atom(Type("MmaWide<float>"), m=16, n=8, k=8, pitches=(4, 8), sum_bytes=8),
}
_FLOAT_ALONG_AND_ACROSS = (
    Atom(Type("MmaFloatAlong"), m=16, n=8, k=32, pitches=(4, 4)),
    Atom(Type("MmaFloatAcross"), m=16, n=32, k=32, pitches=(4, 4)),
)

# The speeds are relative to those of the kit's tiles, which decode as they load.
_FEW_ROWS_OF_MX = (
    TileShape(32, 64, 512, 32, 16, 0.76),
    TileShape(32, 32, 1024, 32, 16, 0.60, k_slices=4),
    TileShape(16, 64, 512, 16, 16, 0.55),
    TileShape(16, 32, 512, 16, 16, 0.50),
    TileShape(16, 32, 1024, 16, 16, 0.46, k_slices=4),
    TileShape(8, 32, 512, 8, 16, 0.30),
    TileShape(8, 32, 1024, 8, 16, 0.28, k_slices=4),
)


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


def typical_target(arch: str) -> Target | None:
    for number, (cores, shared_kib) in _TYPICAL.items():
        if arch in (f"sm_{number}", f"sm_{number}a"):
            return Target("cuda", f"sm_{number}", cores, shared_memory=shared_kib * 1024)
    return None


class Cuda(Dialect):
    plugin = "nvidia"
    platform = "cuda"
    package = "glass_nvidia"
    compiler = "NVRTC"
    sum_bytes_per_thread = 512

    @property
    def sources(self) -> tuple[str, ...]:
        return *super().sources, "glasshost.ops.gemm.kernels", "glass_nvidia.gemm"

    def atom(self, target: Target, dtype: str) -> Atom | None:
        number = capability(target.arch)
        return _WIDE.get((number, dtype), _SIXTEEN_BIT.get(dtype)) if number >= 80 else None

    def fp8_atoms(self, target: Target, dtype: str, fp8: str) -> tuple[Atom, Atom] | None:
        if capability(target.arch) < 80 or dtype not in _SIXTEEN_BIT:
            return None
        arguments = f"<{TYPES[fp8]}, {str(dtype == 'bfloat16').lower()}>"
        return (
            Atom(Type(f"MmaBytesAlong{arguments}"), m=16, n=16, k=32, pitches=(16, 16)),
            Atom(Type(f"MmaBytesAcross{arguments}"), m=16, n=32, k=16, pitches=(16, 16)),
        )

    def wide_atoms(self, target: Target) -> tuple[Atom, Atom] | None:
        return _FLOAT_ALONG_AND_ACROSS if capability(target.arch) == 90 else None

    def raw_tiles(self, target: Target, operands: MxOperands) -> RawTiles | None:
        dtype, a_format, b_format, is_a_column_major = operands
        if capability(target.arch) < 80 or dtype not in _SIXTEEN_BIT or not b_format:
            return None
        if is_a_column_major and not a_format:
            return None
        name = f"MmaMx<{TYPES[b_format]}, {str(dtype == 'bfloat16').lower()}>"
        return RawTiles(Atom(Type(name), m=8, n=16, k=128, pitches=(8, 8)), "b", _FEW_ROWS_OF_MX, 4)

    def has_registers_for_c(self, target: Target) -> bool:
        return capability(target.arch) >= 90

    def stages(self, target: Target) -> int:
        return 3 if capability(target.arch) >= 80 else 2


CUDA = Cuda()
