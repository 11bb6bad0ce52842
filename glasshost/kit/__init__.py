"""Kernels that are written once, and the candidates that plugins make of them."""

from glasshost.kit.candidate import KitCandidate
from glasshost.kit.library_call import LibraryCall, Matmul, library_operands
from glasshost.kit.library_gemm import (
    LibraryRules,
    is_readable,
    is_row_vector,
    library_form,
    library_recipe,
    library_refusal,
)
from glasshost.kit.product import ceil_div, has_vector_lines
from glasshost.kit.simt import Simt, is_small
from glasshost.kit.source import Atom, Dialect, TileShape, Type
from glasshost.kit.tiled import Tiled

__all__ = [
    "Atom",
    "Dialect",
    "KitCandidate",
    "LibraryCall",
    "LibraryRules",
    "Matmul",
    "Simt",
    "TileShape",
    "Tiled",
    "Type",
    "ceil_div",
    "has_vector_lines",
    "is_readable",
    "is_row_vector",
    "is_small",
    "library_form",
    "library_operands",
    "library_recipe",
    "library_refusal",
]
