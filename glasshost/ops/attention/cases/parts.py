"""Cases for attention in parts: the log-sum-exp, merging, packed requests and narrower values."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import FP8, numpy_dtype
from glasshost.ops.attention.cases.paging import packed, ramp
from glasshost.ops.attention.cases.sweeps import (
    DECODE,
    EVERY_FEATURE,
    HEADS,
    LONG,
    MIXED,
    random_paged,
)
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention
from glasshost.ops.attention.problem import ATTENTION_TYPES
from glasshost.ops.attention.reference import attention_reference
from glasshost.ops.attention.write_cache import WriteCache
from glasshost.verify.layouts import LAYOUTS
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial

# The last has more queries than keys.
_PACKED = [(33, 33), (0, 9), (1, 70), (5, 0), (130, 141), (9, 4)]


def _known_lse(trial: Trial) -> None:
    """Every score is 0."""
    sinks = np.full(2, math.log(8), np.float32)
    for keys, rest, expected in ((8, {}, 8), (8, {"sinks": sinks}, 16), (0, {"sinks": sinks}, 8)):
        _, lse = trial.check(ramp((1, keys), return_lse=True, **rest))
        if not np.allclose(lse, math.log(expected), rtol=1e-6):
            raise Mismatch(f"lse is {lse.flat[0]}; expected the logarithm of {expected}")
    out, lse = trial.check(ramp((1, 0), return_lse=True))
    if out.any() or (lse != -np.inf).any():
        raise Mismatch("with no keys, out must be 0 and lse minus infinity")


def _paged(trial: Trial, lengths: Any, **rest: Any) -> None:
    trial.check(random_paged(trial, lengths, return_lse=True, **rest))


def _batched(trial: Trial, layout: str, sizes: tuple[int, int], dtype: str) -> None:
    def heads(length: int, count: int, size: int) -> Values:
        x = trial.normal((2, length, count, size), dtype)
        return x if layout == "blhd" else np.ascontiguousarray(x.swapaxes(1, 2))

    q, k, v = heads(70, 4, sizes[0]), heads(91, 2, sizes[0]), heads(91, 2, sizes[1])
    op = Attention(q, k, v, layout="blhd", causal=True, return_lse=True)
    trial.check(op.replacing({"layout": layout}))


def _odd_values(trial: Trial) -> None:
    """Their rows are aligned, but end inside a vector. The keys are many enough to be split."""
    q, k, v = (trial.normal((1, n, 1, 64), "bfloat16") for n in (130, 8192, 8192))
    trial.check(Attention(q, k, v[..., :50], layout="blhd"))


def _lse_of_masks(trial: Trial) -> None:
    """One row is hidden, and one has only the lowest float, which hides nothing."""
    q, k, v = (trial.normal((1, 2, n, 16), "float16") for n in (5, 40, 40))
    mask = trial.normal((5, 40), "float32")
    mask[1], mask[2], mask[3, ::2] = -np.inf, np.finfo(np.float32).min, -np.inf
    trial.check(Attention(q, k, v, layout="bhld", mask=mask, return_lse=True))


def _random_packed(trial: Trial, lengths: Any, **rest: Any) -> Attention:
    normal = partial(trial.normal, dtype="float32")
    return packed(lengths, normal, **{"heads": HEADS, "padding": 3, **rest})


def _packed(trial: Trial, lengths: Any, has_mask: bool = False, **rest: Any) -> None:
    op = _random_packed(trial, lengths, **rest)
    if has_mask:
        op.mask = trial.normal((len(op.q), len(op.k)), "float32") > -0.5
    trial.check(op)


def _packed_layout(trial: Trial, layout: str) -> None:
    op = _random_packed(trial, _PACKED[:4], index_dtype="int64", value_size=32, return_lse=True)
    op.out = trial.check(op)
    trial.check(op.replacing({name: LAYOUTS[layout](x) for name, x in op.arrays().items()}))


def _nan_next_door(trial: Trial) -> None:
    """A tile of keys reaches into the next request, which must not count."""
    op = _random_packed(trial, [(70, 70), (40, 50), (150, 150)], head_size=128, dtype="bfloat16")
    op.k[slice(*op.cu_seqlens_k[1:3])] = op.v[slice(*op.cu_seqlens_k[1:3])] = np.nan
    trial.check(op)


def _wild_totals(trial: Trial, lengths: Any, index_dtype: str) -> None:
    op = _random_packed(trial, lengths, index_dtype=index_dtype)
    good, limits, rows = trial.check(op), np.iinfo(index_dtype), slice(*op.cu_seqlens_q[2:4])
    for name, place, value in (
        ("cu_seqlens_k", 2, limits.min),
        ("cu_seqlens_k", 3, len(op.k) + 1),
        ("cu_seqlens_k", 3, limits.max),
        # It is in range, and in order for this request, but not for the one before.
        ("cu_seqlens_k", 2, 0),
        ("cu_seqlens_q", 3, len(op.q) + 1),
    ):
        totals = op.arrays()[name].copy()
        totals[place] = value
        trial.check_bad_index(op.replacing({name: totals, "out": good}), name, op, rows)


def _wild_totals_of_idle_requests(trial: Trial) -> None:
    """The requests with queries are each in order with their neighbours, but share keys."""
    op = _random_packed(trial, [(1, 100), (0, 10), (0, 0), (0, 0), (1, 10)], padding=0)
    totals = np.array([0, 100, 110, 5, 110, 120], op.cu_seqlens_k.dtype)
    bad = op.replacing({"cu_seqlens_k": totals, "out": trial.check(op)})
    trial.check_bad_index(bad, "cu_seqlens_k", op, slice(0))


def _random_merge(trial: Trial, shape: tuple[int, ...], dtype: str) -> MergeAttention:
    a, b = (trial.normal(shape, dtype) for _ in range(2))
    a_lse, b_lse = (np.asarray(4 * trial.normal(shape[:-1], "float32")) for _ in range(2))
    a_lse.flat[1::7], b_lse.flat[1::3], a_lse.flat[2::11] = -np.inf, np.inf, 200
    a[np.isinf(a_lse)], b[np.isinf(b_lse)] = np.nan, np.nan
    return MergeAttention(a, a_lse, b, b_lse)


def _merge(trial: Trial, shape: tuple[int, ...], dtype: str) -> None:
    op = _random_merge(trial, shape, dtype)
    trial.check(op)
    op.a_lse.flat[:1] = np.nan
    trial.check(op)
    trial.check(op.replacing({"out": op.a, "lse": op.a_lse}))


def _merge_layout(trial: Trial, layout: str) -> None:
    op = _random_merge(trial, (9, 4, 24), "bfloat16")
    op.out = tuple(x.astype(np.float32) for x in trial.check(op))
    trial.check(op.replacing({name: LAYOUTS[layout](x) for name, x in op.arrays().items()}))


def _cut_anywhere(trial: Trial) -> None:
    q, k, v = (trial.normal((1, n, 2, 32), "float32") for n in (3, 50, 50))
    whole = attention_reference(Attention(q, k, v, layout="blhd", return_lse=True))
    for cut in (0, 1, 17, 50):
        parts = (
            Attention(q, k[:, x], v[:, x], layout="blhd", return_lse=True)
            for x in np.s_[:cut, cut:]
        )
        (a, a_lse), (b, b_lse) = map(_rounded, parts)
        merged = trial.check(MergeAttention(a, a_lse, b, b_lse))
        for got, expected in zip(merged, (whole, *whole.others), strict=True):
            if not np.allclose(got, expected.values, rtol=1e-5, atol=1e-6):
                raise Mismatch(f"cut after {cut} keys and merged, the result is another")


def _rounded(op: Attention) -> tuple[Values, Values]:
    """Its exact results in float32, with NaN for the values of an empty part."""
    exact = attention_reference(op)
    lse = exact.others[0].values.astype(np.float32)
    return np.where(np.isinf(lse)[..., None], np.nan, exact.values).astype(np.float32), lse


def _write(trial: Trial, sizes: tuple[int, ...], cache_dtype: str) -> None:
    op = WriteCache(None, None, None, None, np.array([7, -1, 0]), k_scale=0.3)
    for name, size in zip("kv", sizes, strict=False):
        cache = trial.normal((2, 4, 3, size), "float32").astype(numpy_dtype(cache_dtype))
        op = op.replacing({name: trial.normal((3, 3, size), "bfloat16"), f"{name}_cache": cache})
    trial.check(op)


def _case(op: str, title: str, check: Any, huge: bool = False, **rest: Any) -> Case:
    return Case(title, partial(check, **rest), huge, op)


def _paged_cases() -> Iterator[Case]:
    case, dtypes = partial(_case, "paged_attention"), cycle(ATTENTION_TYPES)
    yield case("paged: known values of lse", _known_lse)
    forms: dict[str, dict[str, Any]] = {
        "every feature": EVERY_FEATURE,
        "heads of 192 and 128": {"head_size": 192, "value_size": 128},
        "heads of 24 and 70, FP8": {"head_size": 24, "value_size": 70, "cache_dtype": FP8[0]},
    }
    for name, rest in forms.items():
        for kind, lengths in (("decode", DECODE), ("mixed", MIXED)):
            title = f"paged {kind} with lse: {name}, {(dtype := next(dtypes))}"
            yield case(title, _paged, lengths=lengths, dtype=dtype, **rest)
    for size, value_size in ((128, 128), (192, 128), (64, 256), (256, 40)):
        rest = {"head_size": size, "value_size": value_size, "sinks": EVERY_FEATURE["sinks"]}
        title = f"paged, long, with lse: heads of {size} and {value_size}"
        yield case(title, _paged, True, lengths=LONG, dtype="bfloat16", **rest)


def _unpaged_cases() -> Iterator[Case]:
    case, dtypes = partial(_case, "attention"), cycle(ATTENTION_TYPES)
    for layout, sizes in (("blhd", (64, 64)), ("bhld", (96, 40))):
        yield case(
            f"attention {layout}: lse", _batched, layout=layout, sizes=sizes, dtype="bfloat16"
        )
    yield case("attention: lse under a mask", _lse_of_masks)
    yield case("attention, long: values of 50", _odd_values, True)
    forms: dict[str, dict[str, Any]] = {
        "plain": {},
        "causal": {"causal": True, "head_size": 128},
        "every feature": EVERY_FEATURE | {"return_lse": True, "value_size": 32},
        "a mask": {"has_mask": True, "causal": True},
    }
    for name, rest in forms.items():
        title = f"attention thd: {name}, {(dtype := next(dtypes))}"
        yield case(title, _packed, lengths=_PACKED, dtype=dtype, **rest)
    yield case("attention thd: decodes", _packed, lengths=DECODE, return_lse=True)
    yield case("attention thd: no keys", _packed, lengths=[(3, 0)], padding=0, return_lse=True)
    yield case("attention thd: NaN in the next request", _nan_next_door)
    for layout in LAYOUTS:
        yield case(f"attention thd: {layout}", _packed_layout, layout=layout)
    for kind, lengths, index_dtype in (("mixed", _PACKED, "int32"), ("decode", DECODE, "int64")):
        title = f"attention thd, {kind}: wild totals"
        yield case(title, _wild_totals, lengths=lengths, index_dtype=index_dtype)
    yield case("attention thd: wild totals of idle requests", _wild_totals_of_idle_requests)
    for size, rest in ((64, {"window": 300}), (192, {"value_size": 128, "causal": True})):
        title = f"attention thd, long: D = {size}"
        yield case(title, _packed, True, lengths=LONG, head_size=size, return_lse=True, **rest)


def part_cases() -> Iterator[Case]:
    yield from _paged_cases()
    yield from _unpaged_cases()
    case = partial(_case, "merge_attention")
    shapes = (37, 6, 128), (2, 5, 3, 20), (70, 1), (3, 2, 1100), (0, 2, 8), (6,)
    for shape, dtype in zip(shapes, cycle(ATTENTION_TYPES[::-1]), strict=False):
        yield case(f"merge: {'x'.join(map(str, shape))}, {dtype}", _merge, shape=shape, dtype=dtype)
    for layout in LAYOUTS:
        yield case(f"merge: {layout}", _merge_layout, layout=layout)
    yield case("merge: keys cut anywhere", _cut_anywhere)
    for sizes, dtype in (((192, 128), "bfloat16"), ((20, 700), FP8[0]), ((576,), FP8[0])):
        title = f"write heads of {' and '.join(map(str, sizes))} to {dtype}"
        yield _case("write_cache", title, _write, sizes=sizes, cache_dtype=dtype)
