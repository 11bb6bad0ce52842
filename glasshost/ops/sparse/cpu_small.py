"""Many small gathered or segmented products, each read where it lies by `cpu.llvm`'s kernel."""

from typing import Any

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.gemm.cpu_epilogue import Array
from glasshost.ops.gemm.cpu_kernels import IndexedProduct
from glasshost.ops.sparse.cpu import epilogue_of, picks_of
from glasshost.ops.sparse.problem import GatherProblem, SegmentedProblem


def gather(multiply: IndexedProduct, stored: str, p: GatherProblem, x: dict[str, Any]) -> None:
    p.check_indices(x)
    a, b = (x[name].reshape(-1, *x[name].shape[-2:]) for name in "ab")
    a_picks, b_picks = (picks_of(x, name) for name in "ab")
    out, epilogue, k = x["out"], epilogue_of(p, x), p.product.k
    if "bias" in x:
        bias = x["bias"].reshape(-1, p.product.n).take(b_picks, axis=0)
        epilogue = epilogue._replace(bias=bias.reshape(*out.shape[:-2], 1, -1))
    is_padding = (a_picks < 0) | (b_picks < 0)
    has_padding = is_padding.any()
    depths = np.where(is_padding, 0, k) if has_padding else np.broadcast_to(k, len(a_picks))
    sums = _dense(out, stored)
    multiply(a, b, sums.reshape(-1, *out.shape[-2:]), a_picks, b_picks, depths)
    epilogue.finish(sums, out)
    if has_padding:
        out[is_padding.reshape(out.shape[:-2])] = 0


def segmented(
    multiply: IndexedProduct, stored: str, p: SegmentedProblem, x: dict[str, Any]
) -> None:
    p.check_indices(x)
    (firsts, ends), sums = x["segments"].T, _dense(x["out"], stored)
    multiply(x["a"], x["b"], sums, firsts, firsts, ends - firsts)
    epilogue_of(p, x).finish(sums, x["out"])


def _dense(out: Array, stored: str) -> Array:
    """Where the sums go."""
    dtype = numpy_dtype(stored)
    return out if out.flags.c_contiguous and out.dtype == dtype else np.empty(out.shape, dtype)
