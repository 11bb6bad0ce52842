"""Cases for latent attention, whose values are the first elements of the keys."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import FP8
from glasshost.ops.attention.cases.sweeps import DECODE, LONG, check_wild_indices, random_paged
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.verify.trial import Case, Trial

_KEY_SIZE, _VALUE_SIZE = 576, 512
_FEW = [(1, 45), (2, 19)]


def _latent(
    trial: Trial,
    lengths: Any,
    heads: int = 16,
    sizes: tuple[int, int] = (_KEY_SIZE, _VALUE_SIZE),
    **rest: Any,
) -> PagedAttention:
    rest = {"dtype": "bfloat16", "scale": 0.07, "return_lse": True, **rest}
    op = random_paged(trial, lengths, heads=(heads, 1), head_size=sizes[0], **rest)
    return op.replacing({"v_cache": op.k_cache[..., : sizes[1]]})


def _paged(trial: Trial, **rest: Any) -> None:
    trial.check(_latent(trial, **rest))


def _other_values(trial: Trial, **rest: Any) -> None:
    """V has the layout of a view of K's first elements, but is not one."""
    op = _latent(trial, **rest)
    trial.check(op)
    trial.check(op.replacing({"v_cache": op.k_cache[..., -_VALUE_SIZE:]}))


def _in_wider_rows(trial: Trial, row: int, sizes: tuple[int, int], **rest: Any) -> None:
    """Both are views of each row's first elements, and either may be the longer."""
    op = _latent(trial, [(1, 150), (1, 33)], sizes=(row, row), **rest)
    views = {
        name: op.k_cache[..., :n] for name, n in zip(("k_cache", "v_cache"), sizes, strict=True)
    }
    trial.check(op.replacing({"q": op.q[..., : sizes[0]].copy(), **views}))


def _wild(trial: Trial, **rest: Any) -> None:
    check_wild_indices(trial, _latent(trial, **rest))


def _unpaged(trial: Trial) -> None:
    q, k = (trial.normal((2, *sides, _KEY_SIZE), "float16") for sides in ((3, 4), (37, 2)))
    trial.check(Attention(q, k, k[..., :_VALUE_SIZE], layout="blhd", causal=True))


def latent_cases() -> Iterator[Case]:
    def case(title: str, check: Any, huge: bool, **rest: Any) -> Case:
        return Case(f"paged latent: {title}", partial(check, **rest), huge, "paged_attention")

    yield case("bfloat16", _paged, False, lengths=_FEW)
    yield case("values that are not the keys", _other_values, False, lengths=_FEW)
    for row, sizes in ((320, (320, 256)), (302, (300, 256)), (384, (320, 384))):
        yield case(
            f"{sizes[0]} and {sizes[1]} of {row}", _in_wider_rows, False, row=row, sizes=sizes
        )
    yield Case("attention: latent", _unpaged, op="attention")
    yield case("decodes, float16", _paged, True, lengths=DECODE, dtype="float16")
    yield case(
        "128 heads", _other_values, True, lengths=[*DECODE, (2, 2500)], heads=128, page_size=64
    )
    yield case("80 heads, pages of 1", _other_values, True, lengths=DECODE, heads=80, page_size=1)
    yield case("FP8", _paged, True, lengths=DECODE, cache_dtype=FP8[0], k_scale=0.6, v_scale=0.6)
    features: dict[str, Any] = {
        "window": 700,
        "softcap": 3.0,
        "sinks": np.arange(3, dtype=np.float32),
    }
    yield case(
        "prefill, 320 and 264", _paged, True, lengths=LONG, heads=3, sizes=(320, 264), **features
    )
    crowd = [(i % 3, 2 + 53 * i % 90) for i in range(450)]
    yield case("450 requests", _paged, True, lengths=crowd, heads=8, padding=70)
    yield case("wild indices", _wild, True, lengths=DECODE)
