"""The MLX operations of `apple.mlx`'s sparse GEMMs. They only build a graph.

MLX checks no bounds on the GPU, so every index is brought into range before MLX sees it. The
results that depend on a bad one become NaN.
"""

import math
from collections.abc import Mapping
from functools import reduce

import mlx.core as mx

from glass_apple.gemm.library_config import SparseConfig
from glass_apple.gemm.library_mx_ops import Quantized, arguments_at, places_of
from glass_apple.gemm.library_ops import activate, prepared_inputs
from glass_apple.runtime import mlx_errors, on_gpu
from glasshost.plugin import (
    Frame,
    GatherProblem,
    GroupedProblem,
    Launcher,
    MaskedProblem,
    SparseProblem,
    Values,
)

# The inputs that are present, by name.
Inputs = Mapping[str, mx.array]
Bounds = tuple[float, float]


def launcher(config: SparseConfig, frame: Frame) -> Launcher:
    result = config.problem.result
    indices = {name: frame.index(name) for name in config.problem.layouts if name != "out"}
    indices |= places_of(config.problem.product.b_encoded, frame)
    out, low, high = map(frame.index, ("out", "low", "high"))

    def build(values: Values, stream: int) -> None:
        inputs = arguments_at(indices, values)
        with mlx_errors, on_gpu():
            inputs["a"], inputs["b"] = prepared_inputs(config, inputs["a"], inputs["b"])
            x = _matmul(config, inputs, (values[low], values[high])).reshape(result.shape)
            if result.size and config.problem.index_layouts:
                x = mx.where(_is_valid(config.problem, inputs), x, mx.array(math.nan, x.dtype))
            values[out].array = x.astype(getattr(mx, result.dtype))

    return build


def _matmul(config: SparseConfig, inputs: Inputs, bounds: Bounds) -> mx.array:
    p = config.problem
    # If the batch has no matrices, the only valid index is -1, which gives zeros.
    if p.result.size == 0 or any(0 in inputs[name].shape[:-2] for name in "ab"):
        return mx.zeros(p.result.shape)
    if isinstance(p, GatherProblem):
        return _gathered(p, inputs, bounds)
    if isinstance(p, GroupedProblem):
        return _grouped(p, inputs, bounds, config.algorithm.endswith("_sorted"))
    if p.product.k == 0:
        return mx.zeros(p.result.shape)
    return _masked(p, inputs) if isinstance(p, MaskedProblem) else _segmented(inputs)


def _is_valid(p: SparseProblem, inputs: Inputs) -> mx.array:
    """For each part of the result, whether the indices that it depends on are valid."""
    if isinstance(p, GatherProblem):
        pools = {"a_index": p.a_pool, "b_index": p.b_pool}
        each = (_within(inputs[name], -1, pool.count - 1) for name, pool in pools.items() if pool)
        return reduce(mx.logical_and, each)[..., None, None]
    if isinstance(p, GroupedProblem):
        # A row's group comes from a running count, so one bad offset can affect every row.
        offsets = inputs["offsets"]
        return _within(offsets, 0, p.product.m).all() & (offsets[1:] >= offsets[:-1]).all()
    return _within(inputs["segments"], 0, p.product.k).all(axis=1)[:, None, None]


def _within(index: mx.array, low: int, high: int) -> mx.array:
    return (index >= low) & (index <= high)


def _masked(p: MaskedProblem, inputs: Inputs) -> mx.array:
    # MLX takes the batch from `a` and `b` alone.
    a = mx.broadcast_to(inputs["a"], (*p.result.shape[:-1], p.product.k))
    names = {"mask_out": "mask_out", "mask_a": "mask_lhs", "mask_b": "mask_rhs"}
    masks = {names[name]: mx.contiguous(x) for name, x in inputs.items() if name in names}
    # With no mask at all it would call matmul, which may use TF32.
    return mx.block_masked_mm(a, inputs["b"], p.block_size, **masks or {"mask_out": mx.array(True)})


def _gathered(p: GatherProblem, inputs: Inputs, bounds: Bounds) -> mx.array:
    a, b = (_with_batch(inputs[name]) for name in "ab")
    a_index, a_in_range = _clamped(inputs.get("a_index"), a)
    b_index, b_in_range = _clamped(inputs.get("b_index"), b)
    accum = _gather_mm(p, inputs, a, a_index, b_index) if p.product.k else mx.zeros(p.result.shape)
    return _epilogue(p, accum, inputs.get("bias"), b_index, a_in_range & b_in_range, bounds)


def _grouped(p: GroupedProblem, inputs: Inputs, bounds: Bounds, is_sorted: bool) -> mx.array:
    rows, w = inputs["a"][:, None], inputs["b"]
    # A row's group is one less than the number of offsets up to it. Counted so, the groups are in
    # order whatever the offsets hold, as MLX's sorted route needs.
    starts = mx.clip(inputs["offsets"], 0, len(rows)).astype(mx.int32)
    groups = mx.cumsum(mx.zeros(len(rows) + 1, mx.int32).at[starts].add(1))[:-1] - 1
    experts, in_range = _clamped(groups, w)
    if p.product.k:
        accum = _gather_mm(p, inputs, rows, None, experts, is_sorted=is_sorted)
    else:
        accum = mx.zeros((len(rows), 1, p.product.n))
    return _epilogue(p, accum, inputs.get("bias"), experts, in_range, bounds)


def _gather_mm(
    p: GatherProblem | GroupedProblem,
    inputs: Inputs,
    a: mx.array,
    a_index: mx.array | None,
    b_index: mx.array,
    *,
    is_sorted: bool = False,
) -> mx.array:
    if encoded := p.product.b_encoded:
        return Quantized.of(encoded, inputs).gather_matmul(a, a_index, b_index, is_sorted=is_sorted)
    return mx.gather_mm(a, _with_batch(inputs["b"]), a_index, b_index, sorted_indices=is_sorted)


def _with_batch(x: mx.array) -> mx.array:
    """Adds a batch axis, because MLX's kernels read a batch stride even if there is none."""
    return x if x.ndim > 2 else x[None]


def _segmented(inputs: Inputs) -> mx.array:
    starts, stops = mx.clip(inputs["segments"], 0, len(inputs["b"])).T
    # MLX subtracts the two as unsigned numbers.
    segments = mx.stack([starts, mx.maximum(starts, stops)], axis=1)
    return mx.segmented_mm(inputs["a"], inputs["b"], segments)


def _clamped(index: mx.array | None, matrices: mx.array) -> tuple[mx.array, mx.array]:
    """The index, clamped and with at least one axis, and a mask of where it was in range."""
    batch = matrices.shape[:-2]
    count = math.prod(batch)
    index = mx.arange(count).reshape(batch) if index is None else index.reshape(index.shape or (1,))
    clamped = mx.clip(index, 0, count - 1)
    return clamped.astype(mx.uint32), mx.equal(clamped, index)


def _epilogue(
    p: GatherProblem | GroupedProblem,
    accum: mx.array,
    bias: mx.array | None,
    experts: mx.array,
    in_range: mx.array,
    bounds: Bounds,
) -> mx.array:
    if bias is not None:
        accum = accum + bias.reshape(-1, 1, p.product.n)[experts]
    # Multiplying by the mask would not do: a padding index has read a matrix that may hold NaN.
    return mx.where(in_range[..., None, None], activate(accum, p.product.activation, *bounds), 0)
