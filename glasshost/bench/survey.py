"""The suite `survey`: shapes that are drawn by seed from what each op's definition offers."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

from glasshost.bench.results import check, with_results
from glasshost.bench.rows import Bar, Benchmark, Row
from glasshost.bench.timing import BenchContext, Work
from glasshost.core.op import Op
from glasshost.dispatch import explain
from glasshost.errors import UnsupportedError

# The share of torch's speed that a drawn shape must reach.
OF_TORCH = 0.9
# A kind's own Must holds for its geometric mean, and each shape must reach this share of it.
SHARE_OF_MUST = 0.85


class Workload(NamedTuple):
    """One drawn shape."""

    title: str
    # On torch tensors.
    op: Op
    # Plain torch code that returns the same result, by name. The fastest that runs is the peer.
    peers: Mapping[str, Work]
    # For a kind with a bar or a method of its own: it checks and times the op, in the race's place.
    own_race: Callable[[], Row] | None = None
    # The kind's own Must against the same peers, if it has one.
    must: float | None = None


Draw = Callable[[BenchContext, Random], Workload]
# What a definition's `survey` returns: how to draw a shape of each kind, by the kind's name.
Kinds = Mapping[str, Draw]


def log_uniform(random: Random, low: int, high: int) -> int:
    """An integer from `low` to `high`, as likely to lie in any doubling as in another."""
    return min(int(low * math.exp(random.random() * math.log((high + 1) / low))), high)


def benchmarks(
    bench: BenchContext, parts: Iterable[Callable[[], Kinds]], seed: int, draws: int
) -> Iterator[Benchmark]:
    """Each shape has a generator of its own, so a new op or kind changes no other's shapes."""
    for part in parts:
        for kind, draw in part().items():
            for number in range(draws):
                yield partial(_race, bench, kind, draw, f"{seed} {kind} {number}")


def _race(bench: BenchContext, kind: str, draw: Draw, seed: str) -> list[Row]:
    name = kind
    try:
        title, op, peers, own_race, must = draw(bench, Random(seed))
        name = f"{kind}, {title}"
        if own_race:
            return [replace(own_race(), kind=kind)]
        op = with_results(op)
        check(op)
        peers, left_out = working_peers(peers)
        works = [bench.timed_call(op), *peers.values()]
        (ours, *theirs), method, notes = bench.timer.compare(works)
    except Exception as error:
        error.add_note(name)
        raise
    best, peer = min(zip(theirs, peers, strict=True))
    bar = Bar(peer, SHARE_OF_MUST * must if must else OF_TORCH)
    row = Row.against(bar, title, explain(op).candidate or "", ours, best, method)
    return [replace(row, kind=kind, notes=(*left_out, *notes))]


def working_peers(peers: Mapping[str, Work]) -> tuple[dict[str, Work], list[str]]:
    """Those that take their operands, and why each of the others does not."""
    working, reasons = {}, []
    for name, work in peers.items():
        # torch gives a backend's reasons in warnings, and then raises an error that has none.
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                work()
            except RuntimeError as error:
                reason = " ".join([str(error), *(str(x.message) for x in caught)])
                reasons.append(f"{name} was left out: {reason}")
            else:
                working[name] = work
    if not working:
        raise UnsupportedError(f"no peer runs ({'; '.join(reasons)})")
    return working, reasons
