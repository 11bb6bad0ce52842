"""`cpu.torch`: 16-bit products and the exact GELU by torch, where the program has imported it.

NumPy has no 16-bit product, so `cpu.numpy` widens both operands at every call. For a model's
weights that takes longer than the product.
"""

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import FLOATS
from glasshost.core.candidate import SPECIALISED, Candidate
from glasshost.core.numpy_step import numpy_recipe
from glasshost.core.recipe import Recipe
from glasshost.core.target import Target
from glasshost.cpu.device import TORCH
from glasshost.ops.gemm.activation import ACTIVATIONS
from glasshost.ops.gemm.cpu_epilogue import Array, Epilogue, pieces
from glasshost.ops.gemm.cpu_flushing import may_have_flushed
from glasshost.ops.gemm.problem import GemmProblem

# A smaller operand is widened in less time than a call of torch takes.
_FEWEST_ELEMENTS = 1 << 14
# NumPy is the faster for a batch of matrices that have fewer elements.
_FEWEST_IN_BATCH = 64
# Those that oneDNN applies to the float32 sums: its name for each, and for the variant.
_FUSED = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh"), "swish": ("swish", "")}


class Torch(Candidate[Any]):
    name, platform, needs = "cpu.torch", "cpu", (TORCH,)
    ops = frozenset(
        {"gemm", "gemv", "masked_gemm", "gather_gemm", "grouped_gemm", "segmented_gemm"}
    )
    # With a result of another type, the sums would be rounded twice.
    features = frozenset({*FLOATS, "batch", "strided", "alpha", "bias", "c", *ACTIVATIONS})
    is_vendor_code = is_always_tested = is_traceable = True

    def priority(self, problem: Any, target: Target) -> int | str:
        is_dense = isinstance(problem, GemmProblem)
        p = problem.stacked() if is_dense else problem.product
        if p.has_no_products:
            return "there is nothing to multiply"
        operands = [x for x in (p.a, p.b, p.c, p.bias, p.out) if x]
        layouts = [x.layout(p.batch) for x in operands] if is_dense else problem.layouts.values()
        if any(stride < 0 for x in layouts for stride in x.strides):
            return "takes no negative stride"
        if p.a.itemsize > 2:
            if p.activation == "gelu" and problem.result.size >= _FEWEST_ELEMENTS:
                return SPECIALISED
            return f"takes {p.dtype} only for an exact GELU of {_FEWEST_ELEMENTS} elements or more"
        if not _is_large(p.count, p.m, p.n, p.k):
            return f"takes an operand of at least {_FEWEST_ELEMENTS} elements"
        if problem.op == "segmented_gemm" and not _is_large(1, p.m, p.n, p.k // p.count):
            return f"takes segments of at least {_FEWEST_ELEMENTS} elements"
        return _second_rounding(p, len(p.batch) if is_dense else 0) or SPECIALISED

    def recipe(self, problem: Any, target: Target, settings: Mapping[str, str]) -> Recipe:
        if isinstance(problem, GemmProblem):
            from glasshost.ops.gemm.cpu import Multiply

            steps, details = (Multiply(problem.stacked(), _product),), {"algorithm": "addmm"}
            return Recipe(self.name, problem, steps, details=details)
        from glasshost.ops.sparse.cpu import recipe

        if problem.op == "grouped_gemm" and problem.features <= {"bfloat16", "batch", "strided"}:
            return replace(numpy_recipe(problem, _plain_grouped, "by_expert"), candidate=self.name)
        return replace(recipe(problem, _product), candidate=self.name, copies=())


def _is_large(count: int, m: int, n: int, k: int) -> bool:
    elements = max(m * k, k * n, m * n)
    return k > 0 and count * elements >= _FEWEST_ELEMENTS and elements >= _FEWEST_IN_BATCH


def _second_rounding(p: GemmProblem, batch_rank: int) -> str | None:
    """Why torch has no one call for that epilogue. ReLU and clamp commute with rounding."""
    is_scaled, is_bfloat16 = p.alpha != "one", p.dtype == "bfloat16"
    if batch_rank > 1 and (p.c or p.bias or is_scaled):
        return "takes alpha, c or bias only for a batch that one stride walks"
    if p.c and p.activation in _FUSED:
        return f"takes {p.activation} only without c"
    needs_layer = p.activation in _FUSED or (p.c and p.bias)
    if is_scaled and (needs_layer or not is_bfloat16 or p.alpha == "zero"):
        return "takes a nonzero alpha only in bfloat16, with at most c or bias, and ReLU or clamp"
    if needs_layer and (not is_bfloat16 or batch_rank or p.n == 1 or not _has_fused_linear()):
        return "takes this epilogue only after a bfloat16 linear layer that oneDNN can run"
    return None


@cache
def _torch() -> Any:
    torch = sys.modules[TORCH]
    # Once OpenMP has started threads, a forked child would wait for them for ever.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    return torch


def _has_fused_linear() -> bool:
    """The operator is the one that torch.compile calls. It is private, and we can do without."""
    if not (torch := sys.modules.get(TORCH)):
        return True  # Until it is imported, `needs` keeps the candidate from running.
    try:
        return bool(
            torch.ops.mkldnn._linear_pointwise and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    except (AttributeError, RuntimeError):
        return False


def _product(a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
    """NumPy takes over where the sizes or the values turn out not to suit torch."""
    from glasshost.ops.gemm.cpu import numpy_product

    if a.itemsize > 2:
        numpy_product(a, b, out, epilogue._replace(activation=None))
        for piece in pieces(out):
            (x := _tensor(piece)).mul_(_torch().special.ndtr(x))
        return
    if epilogue.c is not None and np.may_share_memory(epilogue.c, out):
        epilogue = epilogue._replace(c=epilogue.c.copy())  # NumPy may need it afterwards.
    *batch, m, n = out.shape
    if not (_is_large(math.prod(batch), m, n, a.shape[-1]) and _multiplied(a, b, out, epilogue)):
        numpy_product(a, b, out, epilogue)


def _plain_grouped(p: Any, x: dict[str, Any]) -> None:
    """It tests once for subnormals, since a test for each expert costs as much as its product."""
    from glasshost.ops.sparse.cpu import grouped

    p.check_indices(x)
    a, b, out, offsets = x["a"], x["b"], x["out"], x["offsets"].tolist()
    out[: offsets[0]] = out[offsets[-1] :] = 0
    (left, right, result), mm = map(_tensor, (a, b, out)), _torch().mm
    for expert, (first, end) in enumerate(pairwise(offsets)):
        if first < end:
            mm(left[first:end], right[expert], out=result[first:end])
    rows = slice(offsets[0], offsets[-1])
    if len(out[rows]) and may_have_flushed(a[rows], b, [], out[rows], 1.0, 1.0):
        grouped(p, x, _product)


def _multiplied(a: Array, b: Array, out: Array, epilogue: Epilogue) -> bool:
    """Whether torch has written a result that keeps the contract."""
    torch, activation = _torch(), epilogue.activation
    addends = [x for x in (epilogue.c, epilogue.bias) if x is not None]
    alpha, beta = epilogue.alpha, 1.0 if epilogue.c is None else epilogue.beta
    needs_layer, is_half = activation in _FUSED or len(addends) > 1, out.dtype == np.float16
    if not math.isfinite(alpha * beta) or (beta != 1 and (needs_layer or is_half)):
        return False
    left, right, result = map(_tensor, (a, b, out))
    if out.ndim > 2:
        left, right = (x.expand(*out.shape[:-2], -1, -1) for x in (left, right))
    if needs_layer:
        if (layer := _fused_linear(left, right, epilogue)) is None:
            return False
        result.copy_(layer)
    elif addends or alpha != 1:
        add = torch.baddbmm if out.ndim > 2 else torch.addmm
        addend = _tensor(addends[0]) if addends else result
        add(addend, left, right, alpha=alpha, beta=beta if addends else 0, out=result)
    elif out.ndim > 3:
        # With `out`, autocast leaves the type alone.
        flat = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out=left.new_empty(0))
        result.copy_(flat.view(out.shape))
    else:
        (torch.bmm if out.ndim > 2 else torch.mm)(left, right, out=result)
    if not is_half and may_have_flushed(a, b, addends, out, alpha, beta):
        return False
    if activation == "relu":
        result.relu_()
    elif activation == "clamp":
        result.clamp_(*result.new_tensor([epilogue.low, epilogue.high]))
    return True


def _fused_linear(left: Any, right: Any, epilogue: Epilogue) -> Any:
    """The result with `c` or with the activation, or None if oneDNN cannot give it."""
    c, bias, linear = epilogue.c, epilogue.bias, _torch().ops.mkldnn._linear_pointwise
    if left.ndim > 2 or (bias is not None and bias.ndim > 1 and bias.strides[0]):
        return None
    shape = len(left), right.shape[1]
    row = None if bias is None else _tensor(bias).expand(shape)[0].contiguous()
    if c is not None:
        return linear.binary(left, _tensor(c).expand(shape).contiguous(), right.T, row, "add")
    name, variant = _FUSED[epilogue.activation or ""]
    result = linear(left, right.T, row, name, [], variant)
    # oneDNN's exact GELU makes NaN of Inf.
    return None if variant == "none" and math.isnan(result.sum()) else result


def _tensor(x: Array) -> Any:
    torch = _torch()
    if x.dtype.kind == "f":
        return torch.from_numpy(x)
    return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
