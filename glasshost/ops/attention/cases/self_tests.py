"""Small self-tests of the attention ops, for their first use."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import FP8
from glasshost.core.problem import Problem
from glasshost.ops.attention.cases.paging import packed, paged
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention
from glasshost.ops.attention.problem import (
    AttentionProblem,
    MergeProblem,
    PackedProblem,
    PagedProblem,
    UnpagedProblem,
    WriteCacheProblem,
)
from glasshost.ops.attention.write_cache import WriteCache
from glasshost.verify.layouts import resembling
from glasshost.verify.oracle import Values
from glasshost.verify.self_test import Attempt
from glasshost.verify.trial import Trial

# The most keys, and the most rows of (query, head), in any kernel's tile.
_TILE = 128
# It hides some tiles, and spans the edge of another.
_WINDOW = 70
# Some candidates' gates: the most keys that are never split, and the most queries that are few.
_UNSPLIT_KEYS, _FEW_QUERIES = 512, 768
_PAGE_SIZE, _WRITTEN_TOKENS, _WRITTEN_HEADS, _MERGED_SIDE = 1024, 19, 8, 7


def attention_self_tests(p: Problem) -> list[Callable[[Trial], None]]:
    """To be tried in turn, until the candidate takes one."""
    if isinstance(p, WriteCacheProblem):
        return [partial(_check_write, p)]
    if isinstance(p, MergeProblem):
        return [partial(_check_merge, p)]
    if isinstance(p, PagedProblem | PackedProblem):
        # A self-test has too few requests to stay unsplit for their sake, but short keys do it.
        hints = dict.fromkeys((p.max_kv_len, min(p.max_kv_len, _UNSPLIT_KEYS)))
        check = _check_paged if isinstance(p, PagedProblem) else _check_packed
        return [partial(check, p, hint) for hint in hints]
    if isinstance(p, UnpagedProblem):
        # Lengths keep their remainders, on which a mask's alignment depends.
        short, long = (keys + 16 + p.max_kv_len % 16 for keys in (_TILE, _UNSPLIT_KEYS))
        sizes = [(2, 2, _queries(p), short), (1, 2, _queries(p), long)]
        if p.max_q_len > _FEW_QUERIES:
            sizes.append((1, 1, _FEW_QUERIES + 3, short))
        return [partial(_check_unpaged, p, *each) for each in sizes]
    return []


def _check_paged(p: AttentionProblem, max_kv_len: int, trial: Trial) -> None:
    normal = partial(trial.normal, dtype="float32")
    op = paged(
        [(_queries(p), _TILE + 21), (1, 37)],
        normal,
        normal,
        normal,
        heads=_heads(p, 2),
        head_size=p.head_size,
        value_size=p.value_size,
        page_size=_cut(p.layouts["k"].shape[1], _PAGE_SIZE),
        dtype="float32",
        max_q_len=p.max_q_len,
        max_kv_len=max_kv_len,
        **_features(p, _heads(p, 2)[0]),
        **_scales(p),
    )
    layouts = p.layouts | {"k_cache": p.layouts["k"], "v_cache": p.layouts["v"]}
    trial.check(op.replacing(_laid_out(layouts, op.arrays() | _results(p, op.q))))


def _check_packed(p: AttentionProblem, max_kv_len: int, trial: Trial) -> None:
    heads = _heads(p, 2)
    op = packed(
        [(_queries(p), _TILE + 21), (1, 37)],
        partial(trial.normal, dtype="float32"),
        heads=heads,
        head_size=p.head_size,
        value_size=p.value_size,
        dtype="float32",
        max_q_len=p.max_q_len,
        max_kv_len=max_kv_len,
        **_features(p, heads[0]),
    )
    op.mask = _mask(p, (heads[0], len(op.q), len(op.k)), trial)
    trial.check(op.replacing(_laid_out(p.layouts, op.arrays() | _results(p, op.q))))


def _check_unpaged(
    p: UnpagedProblem, batch: int, kv_heads: int, q_len: int, kv_len: int, trial: Trial
) -> None:
    batch, (heads, kv_heads) = min(p.requests, batch), _heads(p, kv_heads)
    q = trial.normal((batch, q_len, heads, p.head_size), "float32")
    k, v = (
        trial.normal((batch, kv_len, kv_heads, size), "float32")
        for size in (p.head_size, p.value_size)
    )
    mask = _mask(p, (batch, heads, q_len, kv_len), trial)
    op = Attention(q, k, v, layout="blhd", mask=mask, **_features(p, heads))
    arrays = _laid_out(p.layouts, op.arrays() | _results(p, q))
    # A functional device lays its result out as the op's axes are, whatever `out` is like.
    if p.layouts["out"].strides[2] > p.layouts["out"].strides[1]:
        op.layout = "bhld"
        arrays |= {x: arrays[x].swapaxes(1, 2) for x in ("q", "k", "v", *p.outputs)}
    trial.check(op.replacing(arrays))


def _mask(p: AttentionProblem, shape: tuple[int, ...], trial: Trial) -> Values | None:
    if not (mask := p.layouts.get("mask")):
        return None
    sizes = zip(shape, mask.strides, strict=True)
    noise = trial.normal(tuple(n if stride else 1 for n, stride in sizes), "float32")
    seen = noise > -0.5
    seen.flat[0] = True  # It may be the only entry.
    return seen if mask.dtype == "bool" else np.where(seen, noise, -np.inf)


def _results(p: AttentionProblem, q: Values) -> dict[str, Values]:
    shapes = {"out": (*q.shape[:-1], p.value_size), "lse": q.shape[:-1]}
    return {name: np.full(shapes[name], np.nan) for name in p.outputs}


def _check_merge(p: MergeProblem, trial: Trial) -> None:
    *rows, size = p.result.shape
    shapes = dict.fromkeys(p.layouts, tuple(min(n, _MERGED_SIDE) for n in rows))
    shapes |= {name: (*shapes[name], size) for name in ("a", "b", "out")}
    arrays = {name: np.asarray(trial.normal(x, "float32")) for name, x in shapes.items()}
    arrays["a_lse"].flat[1::5] = arrays["b_lse"].flat[2::4] = -np.inf
    trial.check(MergeAttention(None, None, None, None).replacing(_laid_out(p.layouts, arrays)))


def _check_write(p: WriteCacheProblem, trial: Trial) -> None:
    _, page_size, heads, _ = p.layouts["k_cache"].shape
    page_size, heads = _cut(max(page_size, 1), _PAGE_SIZE), _cut(heads, _WRITTEN_HEADS)
    pages, arrays = 2 + _WRITTEN_TOKENS // page_size, {}
    for name, sign in zip(filter(p.layouts.__contains__, "kv"), (1, -1), strict=False):
        token = heads, p.layouts[name].shape[-1]
        arrays[name] = trial.normal((_WRITTEN_TOKENS, *token), "float32")
        arrays[f"{name}_cache"] = trial.normal((pages, page_size, *token), "float32")
        if p.result.dtype in FP8:
            arrays[name][0, 0, 0] = sign * 6e4  # Beyond every FP8 type.
    slots = np.linspace(pages * page_size - 1, 0, _WRITTEN_TOKENS, dtype=int)
    slots[1] = -1
    op = WriteCache(None, None, None, None, slots, **_scales(p)).replacing(arrays)
    trial.check(op.replacing(_laid_out(p.layouts, op.arrays())))


def _queries(p: AttentionProblem) -> int:
    return min(max(p.max_q_len, 1), _TILE * p.kv_heads // p.heads + 3)


def _heads(p: AttentionProblem, most_kv_heads: int) -> tuple[int, int]:
    kv_heads = min(p.kv_heads, most_kv_heads)
    return p.heads // p.kv_heads * kv_heads, kv_heads


def _cut(size: int, unit: int) -> int:
    """Less than twice `unit`, with the same remainder."""
    return min(size, unit + size % unit)


def _features(p: AttentionProblem, heads: int) -> dict[str, Any]:
    """Each at a value that moves the result by far more than its error bound."""
    return {
        "causal": "causal" in p.uses,
        "return_lse": "lse" in p.uses,
        "scale": 2 * p.head_size**-0.5,
        "window": p.window and min(p.window, _WINDOW),
        "softcap": 3.0 if "softcap" in p.uses else None,
        "sinks": np.linspace(6, 3, heads) if "sinks" in p.uses else None,
        "alibi_slopes": np.linspace(0.1, 0.02, heads) if "alibi" in p.uses else None,
    }


def _scales(p: AttentionProblem | WriteCacheProblem) -> dict[str, Any]:
    scales = {"k_scale": 0.75, "v_scale": 1.5} if "cache_scales" in p.uses else {}
    return {
        name: np.full(p.layouts[name].shape, x) if name in p.layouts else x
        for name, x in scales.items()
        if name[0] in p.layouts
    }


def _laid_out(layouts: Mapping[str, Layout], arrays: Mapping[str, Values]) -> dict[str, Values]:
    return {name: resembling(layouts[name], x) for name, x in arrays.items()}


def attempts(problem: Problem, selectors: list[str]) -> Iterable[Attempt]:
    """The lengths decide the path, so another size comes before a looser selector."""
    checks = attention_self_tests(problem)
    return ((check, selector) for selector in selectors for check in checks)
