"""The activations as wgmma_quantized.h takes them, and launches of permute_rows.h."""

from dataclasses import replace

from glass_nvidia.hopper.dialect import HOPPER
from glass_nvidia.hopper.tensor_maps import ELEMENT_BYTES, Axis, TensorMap
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, has_vector_lines, round_up
from glasshost.kit.source import TYPES
from glasshost.kit.structs import Struct
from glasshost.ops.gemm.kernels.library_mx import Prepared

# As in k_order.h, k is permuted within so many bits of codes.
_SPAN_BITS = 512
# A thread moves so many vectors.
_ITEMS, _THREADS = 4, 128


def permuted(first: Prepared, bits: int, box_rows: int) -> tuple[Prepared, TensorMap]:
    """With one more step, which copies the activations to scratch; and the map of that copy."""
    a = first.plain.a
    pitch = round_up(a.columns, _SPAN_BITS // bits)
    name = f"{a.name}_permuted"
    arrays = {"from": pack.reads(a.name, a.dtype), "to": pack.writes(name, a.dtype)}
    params = pack.int64s(
        rows=a.rows,
        depth=a.columns,
        pitch=pitch,
        row_stride=a.row_stride,
        column_stride=a.column_stride,
    )
    has_vectors = not a.column_major and has_vector_lines(a)
    step = HOPPER.launch(
        "permute_rows",
        {"In": TYPES[a.dtype], "kBits": bits, "kItems": _ITEMS, "has_vectors": has_vectors},
        Struct("PermuteArrays", arrays),
        Struct("PermuteParams", params),
        blocks=ceil_div(a.rows * pitch * ELEMENT_BYTES, VECTOR_BYTES * _ITEMS * _THREADS),
        threads=_THREADS,
    )
    axes = Axis(pitch, ELEMENT_BYTES), Axis(a.rows, pitch * ELEMENT_BYTES)
    size = a.rows * pitch * ELEMENT_BYTES
    return first._replace(
        steps=(*first.steps, replace(step, starts_early=True)),
        scratch={**first.scratch, name: size},
        copies=(*first.copies, f"{a.name}: permuted along k into scratch"),
    ), TensorMap(name, VECTOR_BYTES, axes, box_rows)
