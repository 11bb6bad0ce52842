"""Helpers for plugins' tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from glasshost import verify
from glasshost.arrays import spec
from glasshost.dispatch import candidates, find_device, forget_decisions
from glasshost.dispatch.discovery import find_target
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.resolve import resolve
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.settings import on_trial
from glasshost.kit import Dialect
from glasshost.kit.source import Headers
from glasshost.ops import Gemm, Gemv, Op, PagedAttention, Quantize, WriteCache
from glasshost.plugin import Device, Launch
from glasshost.verify.trial import Checkable


def assert_conforms(report: verify.Report) -> None:
    """Nothing failed, and every candidate that is on was put to some test."""
    failures = [
        f"{name} on {case}: {why}"
        for name, x in report.tallies.items()
        for case, why in x.failed.items()
    ]
    off = {x.name for x in candidates() if x.is_off}
    idle = [
        f"{name} claimed no case"
        for name, tally in report.tallies.items()
        if not tally.claimed and name.partition(":")[0] not in off
    ]
    if failures or idle:
        raise AssertionError("\n".join(failures + idle))


def check_op(op: Checkable | Quantize, device: str | Device, candidate: str | None = None) -> None:
    """Hold one op on NumPy arrays to the contract."""
    case = verify.Case(
        "one op",
        lambda trial: trial.check_encoding(op) if isinstance(op, Quantize) else trial.check(op),
    )
    with on_trial():
        case.check(verify.Trial(case, find_device(device), candidate, "glasshost"))


def launches_for(op: Op, arch: str, candidate: str) -> list[Launch]:
    """What a candidate would launch, or nothing if it refuses."""
    target = find_target(arch, {})
    assert target, f"no plugin knows {arch}"
    problem = Operands(op, allow_specs=True).problem
    recipe = resolve(problem, target, None, Selector.parse(candidate)).recipe
    return [step for step in (recipe.steps if recipe else ()) if isinstance(step, Launch)]


def paged_spec(
    batch: int,
    q_len: int,
    kv_len: int,
    *,
    heads: tuple[int, int] = (32, 8),
    head_size: int = 128,
    page_size: int = 16,
    dtype: str = "bfloat16",
    cache_dtype: str | None = None,
    **rest: Any,
) -> PagedAttention:
    """Equal requests, on specs."""
    pages = -(-kv_len // page_size)
    cache = spec((batch * pages, page_size, heads[1], head_size), cache_dtype or dtype)
    return PagedAttention(
        spec((batch * q_len, heads[0], head_size), dtype),
        cache,
        cache,
        cu_seqlens_q=spec((batch + 1,), "int32"),
        kv_lens=spec((batch,), "int32"),
        block_table=spec((batch, pages), "int32"),
        **{"max_q_len": q_len, "max_kv_len": kv_len, **rest},
    )


def typical_attention(plugin: str) -> Iterator[tuple[Op, str]]:
    """As `typical_ops`, for the attention kernels."""
    yield paged_spec(4, 4096, 4096), plugin
    yield (decode := paged_spec(8, 1, 4096)), plugin
    yield paged_spec(8, 1, 4096, cache_dtype="float8_e4m3fn"), plugin
    new = spec((8, 8, 128), "bfloat16")
    yield WriteCache(new, new, decode.k_cache, decode.v_cache, decode.kv_lens), plugin


def typical_ops(plugin: str) -> Iterator[tuple[Op, str]]:
    """Ops on specs, each with a candidate, that between them reach every GEMM kernel of the kit."""
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        large, batch = spec((4096, 4096), dtype), spec((1000, 64, 64), dtype)
        yield Gemm(large, large.mT), f"{plugin}.tiled"
        yield Gemm(batch, batch), f"{plugin}.simt"
    tiny, odd, vector = spec((1000, 6, 6)), spec((999, 999), "bfloat16"), spec((999,), "bfloat16")
    yield Gemm(tiny, tiny.mT, c=tiny), f"{plugin}.simt"
    yield Gemm(odd, odd, bias=vector, activation="gelu"), f"{plugin}.tiled"
    weights, middling = spec((4096, 4096), "bfloat16"), spec((1024, 1024), "float16")
    yield Gemm(spec((16, 4096), "bfloat16"), weights.mT), f"{plugin}.tiled"
    yield Gemm(weights, weights.mT, c=weights), f"{plugin}.tiled"
    yield Gemm(middling.mT, middling, c=middling), f"{plugin}.tiled"
    yield Gemv(odd, vector, activation="swish"), f"{plugin}.simt"
    yield Gemv(spec((4096, 4096)).mT, spec((4096,))), f"{plugin}.simt"
    yield Gemm(spec((9, 0)), spec((0, 9)), activation="gelu_tanh"), f"{plugin}.simt"


@contextmanager
def planted_fault(header: str, right: str, wrong: str) -> Iterator[None]:
    """While it lasts, kernels are built with one piece of a header replaced."""
    sound = Dialect.headers

    def faulty(dialect: Dialect) -> Headers:
        texts = dict(sound(dialect))
        if (count := texts[header].count(right)) != 1:
            raise LookupError(f"{header} has {right!r} {count} times; expected once")
        return tuple({**texts, header: texts[header].replace(right, wrong)}.items())

    forget_decisions()
    try:
        with mock.patch.object(Dialect, "headers", faulty):
            yield
    finally:
        forget_decisions()
