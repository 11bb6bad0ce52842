"""The differences between Apple's GPUs that affect the choice of a kernel."""

import re
from typing import NamedTuple

from glasshost.kit.source import TYPES, Atom, Dialect, TileShape, Type
from glasshost.plugin import GemmProblem, Problem, SparseProblem, Target

# M1 and A14: the first with simdgroup_matrix.
OLDEST_GENERATION = 13
THREADGROUP_BYTES = 32 * 1024
MAX_DIMENSION = 2**31 - 1

PHONE, BASE, MAX, ULTRA = "pgsd"
# Metal does not tell the number of cores, so these are typical ones.
_CORES = {PHONE: 5, BASE: 10, MAX: 32, ULTRA: 64}


class Chip(NamedTuple):
    generation: int
    device_class: str

    @property
    def has_nax(self) -> bool:
        """Whether its cores have the neural accelerators that came with the M5."""
        return self.generation >= (18 if self.device_class == PHONE else 17)


def chip(arch: str) -> Chip:
    """`applegpu_g15s` is of generation 15 and class s. A class that we do not know counts as s."""
    return Chip(int(arch[-3:-1]), arch[-1] if arch[-1] in _CORES else MAX)


def typical_target(arch: str) -> Target | None:
    if not re.fullmatch("applegpu_g[0-9]{2}[a-z]", arch):
        return None
    generation, device_class = chip(arch)
    if generation < OLDEST_GENERATION:
        return None
    cores = _CORES[device_class]
    return Target(
        "metal", arch, cores, 32, THREADGROUP_BYTES, has_float64=False, is_functional=True
    )


class Metal(Dialect):
    """Nobody has timed these tiles. They are near MLX's, and their speeds are estimates."""

    plugin = "apple"
    platform = "metal"
    package = "glass_apple"
    compiler = "Metal"
    sum_bytes_per_thread = 256
    registers_per_thread = 128
    # MLX holds the grid's width, in threads, in a signed 32-bit integer.
    blocks_per_row = 1 << 20
    is_functional = True

    def refusal(self, problem: Problem) -> str | None:
        product = problem.product if isinstance(problem, SparseProblem) else problem
        depth = product.k if isinstance(product, GemmProblem) else 0
        fits = max(depth, *problem.result.shape) <= MAX_DIMENSION
        return None if fits else "a dimension does not fit in MLX's 32 bits"

    def atom(self, target: Target, dtype: str) -> Atom | None:
        vector = 4 if dtype == "float32" else 8
        return Atom(Type("SimdgroupAtom"), m=8, n=8, k=8, pitches=(vector, vector))

    def matrix_tiles(self, target: Target, dtype: str) -> tuple[TileShape, ...]:
        # As in MLX, two simdgroups share the largest 16-bit tile, but four on a Max.
        tall = dtype != "float32" and chip(target.arch).device_class != MAX
        return (
            TileShape(64, 64, 64, 64 if tall else 32, 32, 1.00),
            TileShape(64, 32, 64, 32, 16, 0.80),
            TileShape(32, 32, 64, 16, 16, 0.60),
            TileShape(16, 32, 128, 8, 16, 0.35),
        )


class MetalWithNax(Metal):
    atoms_header = "nax_atoms.h"

    def atom(self, target: Target, dtype: str) -> Atom | None:
        vector = 4 if dtype == "float32" else 8
        return Atom(Type(f"NaxAtom<{TYPES[dtype]}>"), m=16, n=32, k=16, pitches=(vector, vector))

    def matrix_tiles(self, target: Target, dtype: str) -> tuple[TileShape, ...]:
        depth_bytes = 128 if dtype == "float32" else 64  # Two atoms along K.
        return (
            TileShape(64, 128, depth_bytes, 32, 64, 1.00),
            TileShape(64, 64, depth_bytes, 32, 32, 0.85),
            TileShape(32, 64, depth_bytes, 16, 32, 0.55),
            TileShape(16, 64, depth_bytes, 16, 32, 0.35),
        )


METAL_DIALECT, NAX_DIALECT = Metal(), MetalWithNax()
