"""Cases for `batch_invariant`: a row's bits follow from its own query and keys alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from glasshost.arrays.dtypes import FP8
from glasshost.dispatch import options
from glasshost.ops.attention.cases.sweeps import EVERY_FEATURE, HEADS, random_paged
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial

_SMALL: dict[str, Any] = {"dtype": "bfloat16", "heads": (2, 1), "head_size": 32}


def _unrounded(trial: Trial, op: Attention | PagedAttention) -> Values:
    """In float32, since rounding to 16 bits would hide most differences."""
    with options(batch_invariant=True):
        result: Values = trial.check(op.replacing({"out": np.full(op.q.shape, np.nan, np.float32)}))
    return result


def _beside(trial: Trial, others: list[tuple[int, int]], length: int = 4097, **rest: Any) -> None:
    together = random_paged(trial, [(1, length), *others], **_SMALL | rest)
    first = {name: getattr(together, name)[:1] for name in ("q", "kv_lens", "block_table")}
    alone = together.replacing({**first, "cu_seqlens_q": together.cu_seqlens_q[:2]})
    if _unrounded(trial, together)[0].tobytes() != _unrounded(trial, alone)[0].tobytes():
        raise Mismatch("a request's bits depend on the requests beside it")


def _in_chunks(trial: Trial, queries: int, keys: int, **rest: Any) -> None:
    """The chunks end on both sides of a multiple of 512 keys, and two of them are decodes."""
    whole = random_paged(trial, [(queries, keys)], **_SMALL | rest, padding=0)
    expected = _unrounded(trial, whole)
    for first, end, hint in (
        (0, 5, 1),
        (5, queries - 2, keys),
        (-2, -1, 1024),
        (-1, queries, keys),
    ):
        first, end = first % queries, end if end > 0 else queries + end
        lengths = {"cu_seqlens_q": [0, end - first], "kv_lens": [keys - queries + end]}
        chunk = whole.replacing({name: np.array(x, np.int32) for name, x in lengths.items()})
        chunk = chunk.replacing({"q": whole.q[first:end], "max_kv_len": hint})
        if _unrounded(trial, chunk).tobytes() != expected[first:end].tobytes():
            raise Mismatch(f"the bits of queries {first} to {end} depend on the prefill's chunks")


def _under_a_mask(trial: Trial) -> None:
    """Which tiles are skipped depends on a row's neighbours, and a whole split is hidden."""
    q, k, v = (trial.normal((1, 2, n, 16), "float16") for n in (40, 1300, 1300))
    keys, rows = np.arange(1300), np.arange(40)[:, None]
    op = Attention(q, k, v, layout="bhld", mask=(keys < 3 + 9 * rows) | (keys > 1290 - 5 * rows))
    alone = op.replacing({"q": q[:, :, 7:8], "mask": op.mask[7:8]})
    if _unrounded(trial, op)[:, :, 7:8].tobytes() != _unrounded(trial, alone).tobytes():
        raise Mismatch("a query's bits depend on the masks of the queries beside it")


def invariance_cases() -> Iterator[Case]:
    def case(title: str, check: Any, huge: bool = False, **rest: Any) -> Case:
        return Case(
            f"paged: batch invariant{title}", partial(check, **rest), huge, "paged_attention"
        )

    yield case(", FP8", _beside, others=[(40, 40)], cache_dtype=FP8[0], length=600, head_size=128)
    yield case(" beside 63 others", _beside, others=[(1, 9 + i) for i in range(63)])
    yield case(" beside a prefill", _beside, others=[(99, 99)])
    yield case(" in chunks", _in_chunks, queries=40, keys=1550)
    every: dict[str, Any] = EVERY_FEATURE | {
        "causal": True,
        "window": 1100,
        "heads": HEADS,
        "dtype": "float32",
    }
    yield case(" in chunks, every feature", _in_chunks, queries=20, keys=1545, **every)
    yield case(" in long chunks", _in_chunks, True, queries=700, keys=5200, head_size=128)
    yield Case("attention: batch invariant under a mask", _under_a_mask, op="attention")
