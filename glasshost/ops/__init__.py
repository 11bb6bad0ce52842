"""What to compute: each op, its problem and its validation."""

from glasshost.ops.activation import Clamp
from glasshost.ops.attention import Attention, PagedAttention
from glasshost.ops.attention_problem import ATTENTION_FEATURES
from glasshost.ops.base import Numerics, Op, Problem
from glasshost.ops.gemm import Gemm, Gemv
from glasshost.ops.gemm_problem import GEMM_FEATURES, GemmProblem
from glasshost.ops.matrices import Matrices
from glasshost.ops.mx import Dequantize, Quantize
from glasshost.ops.mx_formats import MX_FEATURES
from glasshost.ops.product import Product
from glasshost.ops.sparse import GatherGemm, GroupedGemm, MaskedGemm, SegmentedGemm, SparseProduct
from glasshost.ops.write_cache import WriteCache

__all__ = [
    "ATTENTION_FEATURES",
    "GEMM_FEATURES",
    "MX_FEATURES",
    "Attention",
    "Clamp",
    "Dequantize",
    "GatherGemm",
    "Gemm",
    "GemmProblem",
    "Gemv",
    "GroupedGemm",
    "MaskedGemm",
    "Matrices",
    "Numerics",
    "Op",
    "PagedAttention",
    "Problem",
    "Product",
    "Quantize",
    "SegmentedGemm",
    "SparseProduct",
    "WriteCache",
]
