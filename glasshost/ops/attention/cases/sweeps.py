"""Each attention rule on random data, over the sizes and types that reach different kernels."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, permutations, product
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import FP8, numpy_dtype
from glasshost.ops.attention.cases.paging import paged, positions, zeros
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.ops.attention.problem import ATTENTION_TYPES
from glasshost.ops.attention.write_cache import WriteCache
from glasshost.verify.layouts import LAYOUTS, every_other, misaligned
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial

DECODE = [(1, 700), (1, 1), (1, 33), (1, 1100)]
MIXED = [(1, 300), (130, 130), (0, 9), (5, 77), (40, 200)]
HEADS = 6, 2

_FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "not causal": {"causal": False},
    "window": {"window": 37},
    "softcap": {"softcap": 2.5, "scale": 0.5},
    "sinks": {"sinks": np.array([-np.inf, -1, 0, 2, 5, 30], np.float32)},
    "ALiBi": {"alibi_slopes": np.exp2(-np.arange(1, 7, dtype=np.float32))},
}
EVERY_FEATURE = {key: x for each in _FEATURES.values() for key, x in each.items()}
# What models mostly ask for, and so what specialised candidates are written for.
_PLAIN = (
    ("float16", 128, [(1, 300), (1, 31), (1, 65)]),
    ("bfloat16", 256, DECODE),
    ("float16", 64, [(790, 800), (1, 70)]),
    ("float16", 128, [(770, 770)]),
)
# Query tiles with many KV tiles, of which the longest are worth splitting; and more than SMs.
LONG = [(300, 300), (1, 2500), (70, 5003), (0, 9), (200, 1101), (3, 2)]
# Prefills whose keys are few, and many, for their queries. A kernel may copy the first kind's.
_PROMPTS = [(1, 40), (1030, 1300), (0, 9), (345, 345), (3, 200), (350, 1200), (384, 768)]
_CROWD = [(1 + 7 * i % 41, 1 + 53 * i % 290) for i in range(600)]
# Each has a head size, a page size, the heads and what else it asks for.
_LARGE: tuple[tuple[int, int, tuple[int, int], dict[str, Any]], ...] = (
    (64, 16, (7, 1), {}),
    (64, 128, HEADS, EVERY_FEATURE | {"window": 2203}),
    (128, 16, (8, 2), {}),
    (128, 48, (2, 2), {"window": 1000, "scale": -0.1}),
    (128, 8, HEADS, {"causal": False, **_FEATURES["sinks"], "v_scale": 0.5}),
    (192, 32, HEADS, _FEATURES["softcap"]),
    (256, 16, (4, 1), {}),
    (256, 256, HEADS, EVERY_FEATURE | {"window": 1500}),
    (128, 1, (8, 2), {}),
    (128, 16, (8, 2), {"cache_dtype": FP8[0], "k_scale": 0.7}),
    (64, 3, HEADS, {"cache_dtype": FP8[1], "window": 1203}),
    (80, 16, (7, 1), {"cache_dtype": FP8[2], "value_size": 176}),
)
_GEOMETRIES = ((1, 1), (5, 7), (32, 33), (128, 64), (256, 16), (72, 256))


def random_paged(trial: Trial, lengths: list[tuple[int, int]], **rest: Any) -> PagedAttention:
    normal = partial(trial.normal, dtype="float32")
    return paged(lengths, normal, normal, normal, **{"heads": HEADS, "padding": 2, **rest})


def _paged(trial: Trial, lengths: list[tuple[int, int]], **rest: Any) -> None:
    trial.check(random_paged(trial, lengths, **rest))


def _laid_out(trial: Trial, layout: str, dtype: str) -> None:
    op = random_paged(trial, MIXED[2:], dtype=dtype, index_dtype="int64", **EVERY_FEATURE)
    op.out = np.full(op.q.shape, np.nan, np.float32)
    op.q, op.cu_seqlens_q = np.roll(op.q, 1, axis=0), op.cu_seqlens_q + 1  # Padding in front too.
    arrays = op.arrays().items()
    trial.check(op.replacing({name: LAYOUTS[layout](x) for name, x in arrays}))


def _large_scores(trial: Trial, lengths: list[tuple[int, int]], dtype: str) -> None:
    """Near 200 on one KV head and -200 on the other, and highest at the last keys."""

    def with_first(shape: tuple[int, ...], first: Any) -> Values:
        values = trial.normal(shape, "float32") / 3
        values[..., 0] = first
        return values

    def keys(shape: tuple[int, ...]) -> Values:
        return with_first(shape, np.linspace(-3, 0, shape[0])[:, None] + [200, -200])

    queries, values = partial(with_first, first=1), partial(trial.normal, dtype="float32")
    trial.check(paged(lengths, queries, keys, values, heads=HEADS, dtype=dtype, scale=1))


def _equal_huge_scores(trial: Trial) -> None:
    """Their weights are equal, however the one logit that they share is rounded.

    The score itself is exact in any order, since a BLAS may add each key's products in another.
    """
    op = paged([(40, 512)], lambda _: 1024, lambda _: 1003, positions, causal=False, scale=1)
    if not np.allclose(trial.check(op), 255.5, rtol=2e-3):
        raise Mismatch("equal scores got unequal weights")


def _rounds_once(trial: Trial, dtype: str) -> None:
    """Every weight is exactly 1, so only the last rounding is allowed for."""

    def values(shape: tuple[int, ...]) -> Values:
        return abs(trial.integers(shape, "float32")) * 3

    trial.check(paged([(1, 3000), (9, 2100)], zeros, zeros, values, dtype=dtype))


def _same_sign(trial: Trial, dtype: str) -> None:
    """Rounding errors pile up here and do not cancel. Equal weights and float32 hide none."""
    positive = partial(trial.positive, dtype="float32")
    for q, v in ((positive, positive), (zeros, positive), (zeros, lambda _: 0.7)):
        op = paged([(1, 40_000), (70, 20_000)], q, positive, v, head_size=128, dtype=dtype)
        op.out = np.full(op.q.shape, np.nan, np.float32)
        trial.check(op)


def _long_mask(trial: Trial) -> None:
    q, k, v = (trial.normal((1, 2, length, 16), "float16") for length in (140, 1100, 1100))
    mask = trial.normal((2, 140, 1100), "float32") > 1
    v[0, 0, 1050, 3] = np.nan
    trial.check(Attention(q, k, v, layout="bhld", mask=mask, causal=True))


def _lowest_mask(trial: Trial) -> None:
    """It hides a key beside others, but a row that has nothing else is their mean."""
    q, k = np.zeros((1, 1, 2, 16), np.float16), np.zeros((1, 1, 3, 16), np.float16)
    v = k + np.array([[1], [2], [6]], np.float16)
    mask = np.array([[0, 0, 1], [1, 1, 1]], np.float32) * np.finfo(np.float32).min
    trial.check(Attention(q, k, v, layout="bhld", mask=mask), equals=[[1.5], [3]])


def _wrong_hints(trial: Trial, lengths: list[tuple[int, int]], **hints: int) -> None:
    """Hints choose the order of the blocks and the splits, which must cover any lengths."""
    trial.check(random_paged(trial, lengths, head_size=32, **hints))


def _nothing_to_do(trial: Trial) -> None:
    for lengths in ([], [(0, 5)]):
        trial.check(random_paged(trial, lengths, padding=0))
        trial.check(random_paged(trial, lengths), equals=0)


def _nan_that_counts(trial: Trial) -> None:
    op = random_paged(trial, [(1, 40), (1, 40)])
    op.k_cache[op.block_table[0, 1], 3, 0, 5] = op.v_cache[op.block_table[1, 0], 0, 1, 9] = np.nan
    trial.check(op)


def _wild_indices(trial: Trial, index_dtype: str, lengths: Any = MIXED[2:], **rest: Any) -> None:
    check_wild_indices(trial, random_paged(trial, lengths, index_dtype=index_dtype, **rest))


def check_wild_indices(trial: Trial, op: PagedAttention) -> None:
    """One entry at a time. Only a guard page or a sanitizer can see a stray read."""
    good, limits = trial.check(op), np.iinfo(op.kv_lens.dtype)
    starts, pages = op.cu_seqlens_q.tolist(), len(op.k_cache)
    # The request with the most keys, of those that have queries; and its last query.
    s = int(np.argmax(op.kv_lens * (np.diff(starts) > 0)))
    rows, last_page = slice(*starts[s : s + 2]), (op.kv_lens[s] - 1) // op.k_cache.shape[1]
    for name, place, value, spoilt in (
        ("cu_seqlens_q", s, limits.min, rows),
        ("cu_seqlens_q", s + 1, len(op.q) + 1, rows),
        ("kv_lens", s, -1, rows),
        ("kv_lens", s, limits.max, rows),
        ("block_table", (s, 0), pages, rows),
        ("block_table", (s, last_page), -1, rows.stop - 1),
        ("block_table", (s, last_page // 2), limits.min, rows.stop - 1),
    ):
        indices = op.arrays()[name].copy()
        indices[place] = value
        bad = op.replacing({name: indices, **op.split(good)})
        trial.check_bad_index(bad, name, op, spoilt, spoils_all=True)


def _bad_scales(trial: Trial) -> None:
    op = random_paged(trial, DECODE, cache_dtype=FP8[0], padding=0)
    good = trial.check(op)
    for name, scale in zip(cycle(("k_scale", "v_scale")), (0, 0, -1, np.inf, np.nan), strict=False):
        bad = op.replacing({name: np.array([scale], np.float32), "out": good})
        trial.check_bad_index(bad, name, op, (good != 0).any(axis=(1, 2)))


def _every_fp8_code(trial: Trial, fp8: str, dtype: str) -> None:
    """A lone key's value is the result."""
    codes = np.arange(256, dtype=np.uint8).view(numpy_dtype(fp8)).astype(np.float32)
    rest: dict[str, Any] = {"dtype": dtype, "cache_dtype": fp8}
    trial.check(paged([(1, 1)], zeros, zeros, lambda _: codes.reshape(4, 64), heads=(4, 4), **rest))


def _write_every_value(trial: Trial, fp8: str, dtype: str) -> None:
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(64, 4, 256)
    k, v = bits.view(numpy_dtype(dtype)), np.zeros(bits.shape, numpy_dtype(dtype))
    k_cache, v_cache = np.zeros((2, 4, 16, 4, 256), numpy_dtype(fp8))
    with np.errstate(invalid="ignore"):  # Some are signalling NaNs.
        trial.check(WriteCache(k, v, k_cache, v_cache, np.arange(64)))


def _unpaged(trial: Trial, layout: Any, dtype: str, mask: str = "", **rest: Any) -> None:
    q, k, v = (trial.normal((2, *sides, 40), dtype) for sides in ((6, 35), (2, 70), (2, 70)))
    if mask == "boolean":  # Left padding, whose keys hold anything.
        rest["mask"] = np.arange(70) >= np.array([50, 0]).reshape(2, 1, 1, 1)
        k[0, :, :50] = v[0, :, :50] = np.nan
    elif mask == "additive":
        rest["mask"] = trial.normal((6, 35, 70), dtype)
        rest["mask"][:, 3] = rest["mask"][..., 9] = v[:, :, 9] = -np.inf
    q, k, v = (x if layout == "bhld" else x.swapaxes(1, 2).copy() for x in (q, k, v))
    trial.check(Attention(q, k, v, layout=layout, **rest))


def _unpaged_window(trial: Trial, size: int, dtype: str, result: str) -> None:
    """The keys before every query's window hold anything."""
    q, k, v = (trial.normal((2, *sides, size), dtype) for sides in ((4, 270), (2, 2501), (2, 2501)))
    k[:, :, :132] = v[:, :, :132] = np.nan
    out = np.full(q.shape, np.nan, numpy_dtype(result))
    trial.check(Attention(q, k, v, layout="bhld", causal=True, window=2100, out=out))


def _write(trial: Trial, dtype: str, cache_dtype: str) -> None:
    k, v = (trial.normal((5, 3, 20), dtype) for _ in range(2))
    k[0, 0, :4], k[1] = (6e4, -np.inf, np.nan, 500), np.nan
    both = trial.normal((4, 3, 7, 40), "float32").astype(numpy_dtype(cache_dtype)).swapaxes(1, 2)
    op = WriteCache(k, v, both[..., :20], both[..., 20:], np.array([27, -1, 0, 7, 13], np.int32))
    trial.check(op)
    for op.k_scale, op.v_scale in permutations([3.0, np.array([0.01], np.float32)]):
        trial.check(op)
    for slot in (28, -2, 27):
        op.slots[-1] = slot
        trial.check_bad_index(op, "slots", None, ())
    op.slots[-1] = 13
    for scale in (0, -1, np.inf, np.nan):
        bad = op.replacing({"v_scale": np.array([scale], np.float32)})
        trial.check_bad_index(bad, "v_scale", None, ())


def _write_layouts(trial: Trial, cache_dtype: str) -> None:
    """Each narrows the vectors. A token is more than one block's share."""
    k, v = (trial.normal((3, 9, 136), "bfloat16") for _ in range(2))
    cache = np.zeros((2, 4, 9, 136), numpy_dtype(cache_dtype))
    op = WriteCache(k, v, cache, cache.copy(), np.array([7, 0, 2]), k_scale=0.3)
    trial.check(op)
    trial.check(op.replacing({"v": misaligned(v)}))
    trial.check(op.replacing({"k_cache": every_other(op.k_cache)}))


def _write_many(trial: Trial) -> None:
    """Two tokens that share a slot may be any distance apart."""
    k, cache = trial.normal((1600, 1, 8), "float16"), np.zeros((100, 16, 1, 8), np.float16)
    slots = np.where(np.arange(1600) % 5 == 3, -1, np.arange(1600) * 7 % 1600)
    op = WriteCache(k, k, cache, cache.copy(), slots)
    trial.check(op)
    for first, second in ((0, 1599), (511, 1535), (511, 512), (1025, 1026)):
        op.slots = slots.copy()
        op.slots[second] = slots[first]
        trial.check_bad_index(op, "slots", None, ())


def _case(title: str, check: Any, op: str = "paged_attention", **rest: Any) -> Case:
    return Case(title, partial(check, **rest), op=op)


def attention_sweeps() -> Iterator[Case]:
    def on_pages(title: str, **rest: Any) -> Iterator[Case]:
        for kind, lengths in (("decode", DECODE), ("mixed", MIXED)):
            dtype = next(dtypes)
            yield _case(
                f"paged {kind}: {title}, {dtype}", _paged, lengths=lengths, dtype=dtype, **rest
            )

    dtypes = cycle(ATTENTION_TYPES)
    for name, features in (_FEATURES | {"every feature": EVERY_FEATURE}).items():
        yield from on_pages(name, **features)
    for size, page in _GEOMETRIES:
        yield from on_pages(f"D = {size}, pages of {page}", head_size=size, page_size=page)
    for fp8 in FP8:
        yield from on_pages(fp8, cache_dtype=fp8, k_scale=0.7, v_scale=np.array(3, np.float32))
    scales = {"k_scale": np.array([1.7], np.float32), "v_scale": 0.3}
    yield from on_pages("FP8 and every feature", cache_dtype=FP8[0], **scales, **EVERY_FEATURE)
    for dtype, lengths in (("float16", DECODE), ("bfloat16", MIXED)):
        yield _case(f"paged: large scores, {dtype}", _large_scores, lengths=lengths, dtype=dtype)
        yield _case(f"paged: one rounding, {dtype}", _rounds_once, dtype=dtype)
    for layout, dtype in zip(LAYOUTS, dtypes, strict=False):
        yield _case(f"paged: {layout}, {dtype}", _laid_out, layout=layout, dtype=dtype)
    for dtype, size, lengths in _PLAIN:
        title = f"paged {lengths[0][0]} queries: D = {size}, {dtype}"
        yield _case(
            title, _paged, lengths=lengths, dtype=dtype, head_size=size, heads=(2, 1), padding=0
        )
    for index_dtype in ("int32", "int64"):
        yield _case(f"paged: wild {index_dtype} indices", _wild_indices, index_dtype=index_dtype)
    yield _case("paged decode: wild indices", _wild_indices, index_dtype="int32", lengths=DECODE)
    yield _case("paged with lse: wild indices", _wild_indices, index_dtype="int32", return_lse=True)
    yield _case("paged: bad scales", _bad_scales)
    for fp8, dtype in zip(FP8, cycle(("bfloat16", "float16"))):
        yield _case(f"paged: every {fp8}", _every_fp8_code, fp8=fp8, dtype=dtype)
        yield _case(
            f"write every {dtype} as {fp8}", _write_every_value, "write_cache", fp8=fp8, dtype=dtype
        )
    yield _case("paged: equal, huge scores", _equal_huge_scores)
    uneven = [(1, 520), (19, 70), *[(1, 3 + 7 * i) for i in range(9)], (0, 4), (3, 3)]
    for queries, keys in ((1, 1024), (2, 1), (300, 1 << 20)):
        title = f"paged: wrong hints of {queries}x{keys}"
        yield _case(title, _wrong_hints, lengths=uneven, max_q_len=queries, max_kv_len=keys)
    yield _case("paged: nothing to do", _nothing_to_do)
    yield _case("paged: NaN that counts", _nan_that_counts)

    forms: dict[str, dict[str, Any]] = {
        "plain": {},
        "causal": {"causal": True},
        "a boolean mask": {"mask": "boolean", "causal": True},
        "an additive mask": {"mask": "additive", **EVERY_FEATURE},
    }
    for (name, rest), layout in product(forms.items(), ("blhd", "bhld")):
        title = f"attention {layout}: {name}, {(dtype := next(dtypes))}"
        yield _case(title, _unpaged, "attention", layout=layout, dtype=dtype, **rest)
    yield _case("attention: a mask of the lowest float", _lowest_mask, "attention")
    yield _case("attention: a mask over many tiles", _long_mask, "attention")
    for cache_dtype in (*ATTENTION_TYPES, *FP8):
        dtype = next(dtypes) if cache_dtype in FP8 else cache_dtype
        title = f"write {dtype} to a cache of {cache_dtype}"
        yield _case(title, _write, "write_cache", dtype=dtype, cache_dtype=cache_dtype)
    for name in ("bfloat16", FP8[0]):
        yield _case(f"write layouts to {name}", _write_layouts, "write_cache", cache_dtype=name)
    yield _case("write many tokens, and two to one slot", _write_many, "write_cache")
    yield from (case._replace(huge=True) for case in _large_sweeps())


def _large_sweeps() -> Iterator[Case]:
    dtypes = cycle(("bfloat16", "float16", "bfloat16"))
    for (size, page, heads, features), dtype in zip(_LARGE, dtypes, strict=False):
        title = f"paged, long: D = {size}, pages of {page}, {features.get('cache_dtype', dtype)}"
        rest: dict[str, Any] = features | {"heads": heads, "head_size": size, "page_size": page}
        yield _case(title, _paged, lengths=LONG, dtype=dtype, **rest)
    for kind, lengths, size in (("long", LONG, 128), ("600 requests", _CROWD, 64)):
        rest = {"lengths": lengths, "head_size": size, "dtype": "bfloat16", "index_dtype": "int32"}
        yield _case(f"paged, {kind}: wild indices", _wild_indices, **rest)
    rest = {"lengths": LONG, "head_size": 128, "index_dtype": "int32", "return_lse": True}
    yield _case("paged with lse, long: wild indices", _wild_indices, **rest)
    rest |= {"page_size": 1, "cache_dtype": FP8[0], "dtype": "bfloat16"}
    yield _case("paged with lse, long, FP8 on pages of 1: wild indices", _wild_indices, **rest)
    rest["lengths"] = _PROMPTS
    yield _case("paged prompts, FP8 on pages of 1: wild indices", _wild_indices, **rest)
    for title, own in (
        (
            "FP8 on pages of 3",
            {
                "cache_dtype": FP8[2],
                "page_size": 3,
                "heads": (2, 2),
                "head_size": 80,
                "causal": False,
            },
        ),
        ("FP8", {"cache_dtype": FP8[1], "head_size": 192, "value_size": 128, "k_scale": 0.7}),
        ("FP8 and every feature", {"cache_dtype": FP8[0], **EVERY_FEATURE, "window": 203}),
    ):
        yield _case(f"paged prompts: {title}", _paged, lengths=_PROMPTS, **own)
    yield _case("paged: 600 requests, bfloat16", _paged, lengths=_CROWD, dtype="bfloat16")
    for dtype in ATTENTION_TYPES:
        yield _case(f"paged, long: same sign, {dtype}", _same_sign, dtype=dtype)
    for size, result in ((64, "float32"), (128, "bfloat16"), (256, "float16")):
        title = f"attention, long: D = {size}, {(dtype := next(dtypes))} to {result}"
        yield _case(title, _unpaged_window, "attention", size=size, dtype=dtype, result=result)
