"""The tiles of wgmma_quantized.h, and what each needs of an SM."""

from typing import NamedTuple

from glass_nvidia.hopper.dialect import CONTROL_BYTES, WARPGROUP_ROWS, threads_for
from glass_nvidia.hopper.tensor_maps import SWIZZLE_WIDTH

# A K step has this many bytes of each column's codes.
STEP_BYTES = 128
_LEAST_STAGES, _MOST_STAGES, _MOST_ROW_STAGE_BYTES = 3, 8, 40 << 10
_REGISTERS, _MOST_PRODUCER_REGISTERS = 65536, 88
# The padding of a stage's table of scales, and the sums that slice_sums.h passes at once.
_TABLE_PADDING_BYTES, _SLICE_ROWS = 400, 16


class Operands(NamedTuple):
    """What a tile's resources and speed depend on, apart from the sizes."""

    bits: int
    # Whether the activations are FP8 too, so that nothing is decoded.
    has_fp8_rows: bool
    # Those of a K step's scales in shared memory, for each column.
    table_bytes: int
    # The instructions that decode the weights of one wgmma.
    instructions: int

    @property
    def step_depth(self) -> int:
        return 8 * STEP_BYTES // self.bits


class Tile(NamedTuple):
    rows: int
    columns: int
    # The sets of warps that take the K steps in turn.
    k_slices: int = 1

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}" + f"x{self.k_slices}" * (self.k_slices > 1)

    @property
    def warpgroups(self) -> int:
        return self.k_slices * self.columns // WARPGROUP_ROWS

    @property
    def threads(self) -> int:
        return threads_for(self.columns * self.k_slices)

    def producer_registers(self, operands: Operands) -> int:
        """All that the consumers can spare, since more loads of scales are then in flight."""
        each = _REGISTERS // self.threads // 8 * 8
        if operands.has_fp8_rows:
            needed = self.rows + 32
        else:
            needed = max(self.rows, 64) // 2 + 72 if self.rows > 16 else 96
        spare = (self.warpgroups + 1) * each - self.warpgroups * needed
        return min(spare, _MOST_PRODUCER_REGISTERS) // 8 * 8


class Rings(NamedTuple):
    stages: int
    row_stages: int
    rows_depth: int
    shared_memory: int


def rings(tile: Tile, operands: Operands, shared_memory: int) -> Rings | None:
    """The weights get as many stages as the activations can match, and those get the rest."""
    row_bytes, depth = tile.rows * (1 if operands.has_fp8_rows else 2), operands.step_depth
    while depth > SWIZZLE_WIDTH and depth * row_bytes > _MOST_ROW_STAGE_BYTES:
        depth //= 2
    has_two = depth < operands.step_depth
    rest = 4 * tile.rows if operands.has_fp8_rows else _TABLE_PADDING_BYTES
    weights, rows = tile.columns * (STEP_BYTES + operands.table_bytes) + rest, depth * row_bytes
    fixed = 2 * CONTROL_BYTES + (tile.k_slices - 1) * tile.columns * min(tile.rows, _SLICE_ROWS) * 4
    room = shared_memory - fixed
    stages = min(room // (weights + operands.step_depth * row_bytes), _MOST_STAGES)
    stages = max(stages, _LEAST_STAGES) if has_two else stages - stages % tile.k_slices
    row_stages = (room - stages * weights) // rows if has_two else stages
    if min(stages, row_stages) < _LEAST_STAGES or (has_two and tile.k_slices > 1):
        return None
    return Rings(stages, row_stages, depth, stages * weights + row_stages * rows + fixed)


# Each is a kernel to compile, so there are only as many as pay.
TILES = (
    *(Tile(rows, 64, 2) for rows in (8, 16, 32, 48)),
    *(Tile(rows, 128, 2) for rows in (8, 16, 32, 48, 64)),
    *(Tile(rows, 128) for rows in (80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
    *(Tile(rows, 192) for rows in (112, 144)),
)
