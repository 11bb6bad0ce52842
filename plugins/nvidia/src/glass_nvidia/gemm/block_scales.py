"""cuBLASLt's layouts of block scales, and the launch of block_scales.h that writes them.

An operand has k as its columns here.
"""

from dataclasses import replace
from typing import NamedTuple

from glass_nvidia.architectures import CUDA
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, round_up
from glasshost.kit.structs import Struct
from glasshost.ops.gemm.kernels.launch import launch
from glasshost.ops.quantize.kernels.codes import scaling_spec
from glasshost.plugin import Encoded, GemmProblem, Launch, Matrices

# The side of the library's blocks, and the scales that make up its unit of 16 bytes.
SIDE, SCALES_IN_VECTOR = 128, 4
# cublasLtMatmulMatrixScale_t: a scale for each line, each block of a line, or each square block.
_WHOLE_LINES, _LINES, _SQUARES = "OUTER_VEC_32F", "VEC128_32F", "BLK128x128_32F"
_THREADS, _ITEMS = 128, 4


class Table(NamedTuple):
    """The float32 scales of some lines of an operand, as one call of the library reads them."""

    # `[lines, blocks along k]`, in scratch or where the operand has them.
    scales: Matrices
    first_line: int
    # One of the three above.
    mode: str
    is_in_scratch: bool

    @property
    def line_step(self) -> int:
        """The lines that share a scale."""
        return SIDE if self.mode == _SQUARES else 1

    @property
    def nbytes(self) -> int:
        return self.scales.rows * self.scales.columns * self.scales.itemsize


class Tables(NamedTuple):
    # Of a's rows in the first call, and in the second if there is one; and of b's columns.
    head: Table
    tail: Table | None
    columns: Table

    @property
    def in_scratch(self) -> dict[str, Table]:
        return {name: x for name, x in self._asdict().items() if x and x.is_in_scratch}


def whole_line_table(name: str, x: Encoded) -> Table:
    """For an operand whose blocks span all of k."""
    return _table(x, Matrices(name, "float32", x.sides[0], 1, 1, 0, ()), 0, _WHOLE_LINES)


def line_table(name: str, x: Encoded, first: int, lines: int) -> Table:
    """A scale for each line and block, with neighbouring lines together."""
    blocks = ceil_div(x.sides[1], SIDE)
    return _table(x, Matrices(name, "float32", lines, blocks, 1, lines, ()), first, _LINES)


def square_table(name: str, x: Encoded) -> Table:
    """A scale for each square block, with neighbours along k together and padded to 16 bytes."""
    lines, blocks = (ceil_div(side, SIDE) for side in x.sides)
    blocks = round_up(blocks, SCALES_IN_VECTOR)
    return _table(x, Matrices(name, "float32", lines, blocks, blocks, 1, ()), 0, _SQUARES)


def _table(x: Encoded, wanted: Matrices, first: int, mode: str) -> Table:
    own, rewritten = x.scales, Table(wanted, first, mode, True)
    is_in_place = (
        (x.block[0], first, own.dtype) == (rewritten.line_step, 0, wanted.dtype)
        and (x.block[1] == SIDE or mode == _WHOLE_LINES)
        and own.alignment >= VECTOR_BYTES
        and (own.rows, own.columns) == (wanted.rows, wanted.columns)
        and (own.rows == 1 or own.row_stride == wanted.row_stride)
        and (own.columns == 1 or own.column_stride == wanted.column_stride)
    )
    return Table(own, first, mode, False) if is_in_place else rewritten


def rewrite(p: GemmProblem, tables: Tables, padded: Matrices | None) -> Launch:
    """Writes the tables that are in scratch, and copies a's codes to `padded`."""
    assert p.a_encoded
    assert p.b_encoded
    written = {name: tables.in_scratch.get(name) for name in Tables._fields}
    vectors = padded.rows * (p.k // VECTOR_BYTES) if padded else 0
    threads = vectors + sum(map(_threads, tables.in_scratch.values()))
    arrays = {x: pack.writes(y.scales.name if y else None, "float32") for x, y in written.items()}
    return launch(
        CUDA,
        "block_scales",
        replace(p, c=None, bias=None, alpha="one", activation=None),
        {"A": scaling_spec(p.a_encoded), "B": scaling_spec(p.b_encoded), "kItems": _ITEMS},
        blocks=ceil_div(threads, _THREADS),
        threads=_THREADS,
        arrays={**arrays, "padded": pack.writes(padded.name if padded else None, "uint8")},
        params={
            **{name: _table_struct(x) for name, x in written.items()},
            **pack.int64s(vectors=vectors, pitch=padded.row_stride if padded else 0),
        },
    )


def _threads(table: Table) -> int:
    return table.scales.rows * ceil_div(table.scales.columns, _ITEMS)


def _table_struct(table: Table | None) -> Struct:
    x = table or Table(Matrices("", "float32", 0, 0, 0, 0, ()), 0, _LINES, False)
    fields = pack.int64s(
        threads=_threads(x),
        first_line=x.first_line,
        line_step=x.line_step,
        lines=x.scales.rows,
        blocks=x.scales.columns,
        line_stride=x.scales.row_stride,
        block_stride=x.scales.column_stride,
    )
    return Struct("ScaleTable", fields)
