"""Timing on a device, with torch's tensors and torch as the peer."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from glasshost.arrays.torch_arrays import Torch, torch_device
from glasshost.bench.rows import Bar, Row
from glasshost.dispatch import explain, run, to_device
from glasshost.ops import Gemm, Gemv
from glasshost.plugin import Device, UnifiedDevice
from glasshost.verify import compare, reference

Work = Callable[[], object]

# The peer that stands for the memory's own speed.
COPY = "copy"

_CACHE_FLUSH_BYTES = 256 << 20
_TURNS = 25
# Copies that go ahead of the turns. If the device caught up with the host, it would wait between
# an event and its kernel, and the host's time would pass for the device's.
_HEAD_START = 20
_CHECKED_ROWS = 48


class Workbench:
    """`scale` shrinks the work, for a quick look. The bars hold only at 1."""

    def __init__(self, device: Device, scale: float = 1.0) -> None:
        self.device, self.scale = device, scale
        self.torch_device = torch_device(device.place)
        self.stream = Torch().stream_getter(device.place)()
        self.traffic_bytes = int(scale * (2 << 30))
        self._generator = torch.Generator(self.torch_device).manual_seed(0)
        self._flush = self.empty((int(scale * _CACHE_FLUSH_BYTES),), "uint8")

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.torch_device)

    def random(self, shape: Sequence[int], dtype: str) -> Any:
        return self.empty(shape, dtype).normal_(generator=self._generator)

    def times(self, works: Sequence[Work], turns: int = _TURNS) -> list[float]:
        """The median time of each, with a cold cache. They take turns, so drift hits all alike."""
        for work in works:
            work()
        for _ in range(0 if isinstance(self.device, UnifiedDevice) else _HEAD_START):
            self._copy()
        timers: list[list[Callable[[], float]]] = [[] for _ in works]
        for _ in range(turns):
            for work, own in zip(works, timers, strict=True):
                self._flush.zero_()
                own.append(self.device.time(work, self.stream))
        return [statistics.median(timer() for timer in own) for own in timers]

    def race(
        self,
        title: str,
        op: Gemm | Gemv,
        bars: Sequence[Bar],
        peers: Mapping[str, Work],
        candidate: str | None = None,
    ) -> list[Row]:
        """Check `op`, then time it beside each bar's peer."""
        self.check(op, candidate)
        works = {**peers, COPY: self._copy}
        # Each input and the result count once.
        traffic = sum(x.numel() * x.element_size() for x in op.arrays().values())
        winner, rows = explain(op, candidate=candidate).candidate or "", []
        for bar in bars:
            # In pairs, so that each side always follows the other.
            ours, theirs = self.times([lambda: run(op, candidate=candidate), works[bar.peer]])
            share = traffic / self.traffic_bytes if bar.peer == COPY else 1
            rows.append(Row.against(bar, title, winner, ours, theirs * share))
        return rows

    def check(self, op: Gemm | Gemv, candidate: str | None = None) -> None:
        """Against the reference, on a sample along the first axis that includes both ends."""
        op.out.fill_(torch.nan)
        run(op, candidate=candidate)
        picks = (
            torch.linspace(0, len(op.out) - 1, _CHECKED_ROWS, dtype=torch.float64).long().unique()
        )
        is_batched = op.a.ndim > 2
        follows_out = {"a", "c", "out"} | ({op.operands[1]} if is_batched else set())
        sample = {
            name: x[picks] if name in follows_out and len(x) == len(op.out) else x
            for name, x in op.arrays().items()
        }
        on_host = op.replacing({name: to_device(x, "cpu").numpy() for name, x in sample.items()})
        compare(on_host.out, reference(on_host))

    @cached_property
    def _copy(self) -> Work:
        source = self.random((self.traffic_bytes // 8,), "float32")
        target = torch.empty_like(source)
        return lambda: target.copy_(source)
