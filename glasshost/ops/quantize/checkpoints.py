"""Turns the checkpoint layouts that `Dequantize` cannot read as they lie into its operands.

Each function copies, so it is called once, at load. It takes NumPy arrays or torch tensors on any
device, with any leading axes for experts, and returns the weights `[..., K, N]` of `x @ w`.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from glasshost.arrays import Array
from glasshost.arrays.dtypes import dtype_name
from glasshost.core.checks import flag, one_of
from glasshost.errors import OpError
from glasshost.ops.quantize.arguments import is_integer
from glasshost.ops.quantize.op import Dequantize

_WORD_BITS = 32
# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def from_awq(qweight: Array, scales: Array, qzeros: Array, *, group_size: int) -> Dequantize:
    """AWQ's "gemm" layout: `qweight [K, N / 8]`, `scales [K / G, N]`, `qzeros [K / G, N / 8]`."""
    *batch, k, words = _shape_of_words("qweight", qweight)
    if k % 8:
        raise OpError(f"qweight: has {k} rows; expected a multiple of 8")
    group, groups = _groups(group_size, k)
    _require("scales", scales, (*batch, groups, 8 * words), _since("qweight", k, 8 * words, group))
    _require_words("qzeros", qzeros, (*batch, groups, words))

    # Each 8 x 8 tile of nibbles is transposed, without ever holding a word for each code.
    rows = qweight.reshape(*batch, k // 8, 8, words)
    columns = [
        sum((rows[..., row, :] >> 4 * nibble & 15) << 4 * row for row in range(8))
        for nibble in _AWQ_NIBBLES
    ]
    codes = _library(qweight).stack(columns, -1).reshape(*batch, k // 8, 8 * words)
    return _weights(codes, scales, _unpacked(qzeros, 4, _AWQ_NIBBLES), 4, group)


def from_gptq(
    qweight: Array,
    scales: Array,
    qzeros: Array,
    g_idx: Array = None,
    *,
    group_size: int,
    bits: int = 4,
    v2: bool = False,
) -> Dequantize:
    """With 4 bits: `qweight [K / 8, N]`, `scales [K / G, N]` and `qzeros [K / G, N / 8]`.

    The format "gptq" stores each zero point less one, and "gptq_v2", for which `v2` is set, as it
    is. `g_idx` is only checked: reordered inputs (`desc_act`) are refused.
    """
    count = _WORD_BITS // one_of("bits", bits, (4, 8))
    *batch, words, n = _shape_of_words("qweight", qweight)
    group, groups = _groups(group_size, k := count * words)
    _require("scales", scales, (*batch, groups, n), _since("qweight", k, n, group))
    _require_words("qzeros", qzeros, (*batch, groups, -(-n // count)))
    if g_idx is not None:
        _require("g_idx", g_idx, (*batch, k))
        if (np.array(g_idx.tolist()) != np.arange(k) // group).any():
            raise OpError(
                f"g_idx: expected groups of {group} inputs in order; "
                "a checkpoint made with desc_act=True is not supported"
            )
    if not flag("v2", v2):
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
        qzeros = qzeros + sum(1 << bits * place for place in range(count))
    zeros = _unpacked(qzeros, bits, range(count))[..., :n]
    return _weights(qweight, scales, zeros, bits, group)


def from_compressed_tensors(
    weight_packed: Array,
    weight_scale: Array,
    weight_zero_point: Array = None,
    *,
    group_size: int | None,
    bits: int = 4,
) -> Dequantize:
    """The format "pack-quantized". Only the zero points, which are packed along N, are copied."""
    count = _WORD_BITS // one_of("bits", bits, (4, 8))
    *batch, n, words = _shape_of_words("weight_packed", weight_packed)
    group, groups = _groups(group_size, k := count * words)
    _require(
        "weight_scale", weight_scale, (*batch, n, groups), _since("weight_packed", k, n, group)
    )
    zeros = None
    if weight_zero_point is not None:
        _require_words("weight_zero_point", weight_zero_point, (*batch, -(-n // count), groups))
        zeros = _unpacked(weight_zero_point.swapaxes(-1, -2), bits, range(count))[..., :n]
    codes, scales = weight_packed.swapaxes(-1, -2), weight_scale.swapaxes(-1, -2)
    return _weights(codes, scales, zeros, bits, group)


def _weights(codes: Array, scales: Array, zeros: Array, bits: int, group: int) -> Dequantize:
    """Given arrays with N last, and int32 zeros. Kernels are fastest if K is contiguous."""
    middle = 2 ** (bits - 1)
    if zeros is None or (zeros == middle).all():  # A number saves the kernels a load.
        zeros = middle
    else:
        library = _library(zeros)
        zeros = _along_k(library.asarray(zeros, dtype=library.uint8))
    return Dequantize(
        _along_k(codes), _along_k(scales), f"uint{bits}", block=(group, 1), axis=-2, zeros=zeros
    )


def _along_k(x: Array) -> Array:
    stored = x.swapaxes(-1, -2)
    dense = np.ascontiguousarray(stored) if isinstance(x, np.ndarray) else stored.contiguous()
    return dense.swapaxes(-1, -2)


def _unpacked(words: Array, bits: int, places: Sequence[int]) -> Array:
    """Along the last axis. `places` has the field of a word that holds each of its values."""
    fields = [words >> bits * place & 2**bits - 1 for place in places]
    length = words.shape[-1] * len(places)
    return _library(words).stack(fields, -1).reshape(*words.shape[:-1], length)


def _groups(size: object, k: int) -> tuple[int, int]:
    """The length of a group, and their number. Configs say -1 or None for one group."""
    if size is None or (is_integer(size) and size == -1):
        return max(k, 1), min(k, 1)
    if not is_integer(size) or size < 1:
        raise OpError(f"group_size: expected a positive integer, -1 or None; got {size!r}")
    return int(size), -(-k // int(size))


def _library(x: Array, name: str = "array") -> Any:
    if isinstance(x, np.ndarray):
        return np
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return torch
    raise OpError(f"{name}: expected a NumPy array or a torch tensor; got {type(x).__name__}")


def _since(name: str, k: int, n: int, group: int) -> str:
    return f", since {name} holds {k} inputs by {n} outputs, in groups of {group} inputs"


def _require(name: str, x: Array, shape: tuple[int, ...], reason: str = "") -> None:
    _library(x, name)
    if tuple(x.shape) != shape:
        raise OpError(f"{name}: has shape {tuple(x.shape)}; expected {shape}{reason}")


def _shape_of_words(name: str, x: Array) -> tuple[int, ...]:
    _library(x, name)
    if (dtype := dtype_name(x.dtype, name)) != "int32" or x.ndim < 2:
        raise OpError(f"{name}: is {dtype} {tuple(x.shape)}; expected matrices of int32")
    return tuple(x.shape)


def _require_words(name: str, x: Array, shape: tuple[int, ...]) -> None:
    _require(name, x, shape)
    _shape_of_words(name, x)
