"""Cases for masks with a structure, of which the kernels skip a part and need not read another."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.attention.cases.paging import packed
from glasshost.ops.attention.op import Attention
from glasshost.verify.layouts import transposed
from glasshost.verify.oracle import Values, float_info
from glasshost.verify.trial import Case, Trial

_BATCH, _HEADS, _KV_HEADS = 2, 4, 2

# From the request, the head, the query's position and the key's, which broadcast: who attends.
_Pattern = Callable[[Values, Values, Values, Values], Values]
_PATTERNS: dict[str, _Pattern] = {
    "causal": lambda b, h, i, j: j <= i,
    "causal but for two entries": lambda b, h, i, j: (j <= i) ^ ((i % 150 == 121) & (j == i + b)),
    "padding on the right": lambda b, h, i, j: j < j.size * (3 - 2 * b) // 4 + 3,
    "padding on the left, causal": lambda b, h, i, j: (j >= 5 + j.size * b // 2) & (j <= i),
    "documents": lambda b, h, i, j: (i + 40 * b) // 150 == (j + 40 * b) // 150,
    "first keys and a window": lambda b, h, i, j: (j < 4) | (abs(i - j) < 70),
    "gaps": lambda b, h, i, j: (j // 140 + i // 500 + b) % 3 != 1,
    "holes": lambda b, h, i, j: (j % 97 != 13) & (j // 16 != 9),
    "a span for each head": lambda b, h, i, j: (j >= 33 * h) & (j < j.size - 50 * h),
    "one hidden entry": lambda b, h, i, j: (i != i.max() - 20) | (j != 140) | (h != 3),
    "one hidden entry of each head": lambda b, h, i, j: (i != i.max() - 20) | (j != 140),
    "hidden queries": lambda b, h, i, j: i % 200 < 60 * b,
}


def _operands(trial: Trial, queries: int, keys: int, size: int, dtype: str) -> Attention:
    q = trial.normal((_BATCH, _HEADS, queries, size), dtype)
    k, v = (trial.normal((_BATCH, _KV_HEADS, keys, size), dtype) for _ in range(2))
    return Attention(q, k, v, layout="bhld")


def _patterned(
    trial: Trial, pattern: _Pattern, sizes: tuple[int, int, int], kind: str, dtype: str, **rest: Any
) -> None:
    """Keys and values that no query of their request and KV head sees are NaN."""
    queries, keys, _ = sizes
    op = _operands(trial, *sizes, dtype).replacing(rest)
    b, h, i, j = np.ix_(range(_BATCH), range(_HEADS), range(keys - queries, keys), range(keys))
    attends = pattern(b, h, i, j)
    shape = _BATCH, _HEADS, queries, keys
    sees = np.broadcast_to(attends & ((j <= i) | (not op.causal)), shape)
    is_seen = sees.reshape(_BATCH, _KV_HEADS, -1, keys).any(axis=2)
    op.k[~is_seen] = op.v[~is_seen] = np.nan
    added = np.where(attends, 0, -np.inf).astype(numpy_dtype(dtype))
    op.mask = {"boolean": attends, "additive": added, "transposed": transposed(attends)}[kind]
    trial.check(op)


def _biases(trial: Trial, sizes: tuple[int, int, int]) -> None:
    """A small bias hides nothing, nor does the lowest float in a row that has nothing else."""
    op = _operands(trial, *sizes, "bfloat16").replacing({"return_lse": True})
    op.mask = np.zeros(sizes[:2], np.float32)
    op.mask[:, 150:160], op.mask[7, 3] = 2.5, 30
    op.mask[:, 200:] = op.mask[11] = float_info(np.float32).min
    trial.check(op)


def _packed(trial: Trial, size: int) -> None:
    lengths = [(70, 203), (1, 150), (0, 5), (140, 290)]
    op = packed(lengths, partial(trial.normal, dtype="float32"), head_size=size, padding=1)
    i, j = np.ix_(range(len(op.q)), range(len(op.k)))
    op.mask = (j % 350 > 20) & (j < 600 + i // 8) & (j != 500)
    op.k[~op.mask.any(axis=0)] = op.v[~op.mask.any(axis=0)] = np.nan
    trial.check(op)


def mask_cases() -> Iterator[Case]:
    def case(title: str, check: Any, huge: bool = False, **rest: Any) -> Case:
        return Case(f"attention, masked: {title}", partial(check, **rest), huge, "attention")

    kinds = cycle(("boolean", "additive", "boolean", "transposed"))
    for name, pattern in _PATTERNS.items():
        for sizes, dtype, huge in (
            ((70, 304, 16), "float16", False),
            ((700, 1104, 128), "bfloat16", True),
        ):
            title = f"{name}, {'x'.join(map(str, sizes))}, {(kind := next(kinds))}"
            yield case(
                title, _patterned, huge, pattern=pattern, sizes=sizes, kind=kind, dtype=dtype
            )
        next(kinds)
    rest: dict[str, Any] = {"pattern": _PATTERNS["holes"], "kind": "boolean", "dtype": "float16"}
    slopes = np.exp2(-np.arange(4, 8, dtype=np.float32))
    yield case(
        "holes, ALiBi", _patterned, sizes=(20, 301, 32), causal=True, alibi_slopes=slopes, **rest
    )
    yield case("holes, few keys", _patterned, sizes=(200, 14, 64), **rest)
    yield case("holes, a decode", _patterned, sizes=(1, 4500, 16), **rest)
    yield case("holes, in parts", _patterned, True, sizes=(90, 9001, 256), causal=True, **rest)
    yield case("biases", _biases, sizes=(40, 400, 16))
    yield case("biases, in parts", _biases, True, sizes=(100, 6000, 64))
    yield case("packed", _packed, size=16)
    yield case("packed, D = 128", _packed, True, size=128)
