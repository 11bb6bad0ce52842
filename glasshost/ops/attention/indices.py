"""What index arrays mean, read on the host. A bad index raises `OpError`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasshost.core.checks import require_running_totals, require_within
from glasshost.errors import OpError

Indices = NDArray[Any]


class Request(NamedTuple):
    number: int
    rows: range
    kv_len: int


def visible_keys(problem: Any, positions: range, kv_len: int) -> range:
    """The keys that any query at those positions can see."""
    reach = problem.window or kv_len + abs(positions.start) + len(positions)
    ahead = 0 if "causal" in problem.uses else reach - 1
    return range(max(positions.start - reach + 1, 0), min(positions.stop + ahead, kv_len))


def paged_requests(
    problem: Any, starts: Indices, kv_lens: Indices, table: Indices
) -> list[Request]:
    """Those that have queries. Lengths and pages that no query needs may be anything."""
    tokens = problem.result.shape[0]
    pages, page_size = problem.layouts["k"].shape[:2]
    require_running_totals("cu_seqlens_q", starts, tokens)

    requests = []
    for number in np.flatnonzero(np.diff(starts)).tolist():
        rows, kv_len = range(*starts[number : number + 2].tolist()), int(kv_lens[number])
        whose = f" for request {number}"
        require_within("kv_lens", kv_lens[number], 0, table.shape[1] * page_size, whose)
        if keys := visible_keys(problem, range(kv_len - len(rows), kv_len), kv_len):
            used = table[number, keys[0] // page_size : keys[-1] // page_size + 1]
            require_within("block_table", used, 0, pages - 1, whose)
        requests.append(Request(number, rows, kv_len))
    return requests


def packed_requests(problem: Any, q_starts: Indices, k_starts: Indices) -> list[Request]:
    """Those that have queries. The others' keys count too, since they place their neighbours'."""
    require_running_totals("cu_seqlens_q", q_starts, problem.tokens)
    require_running_totals("cu_seqlens_k", k_starts, problem.layouts["k"].shape[0])
    rows, kv_lens = q_starts.tolist(), np.diff(k_starts).tolist()
    busy = np.flatnonzero(np.diff(q_starts)).tolist()
    return [Request(i, range(rows[i], rows[i + 1]), kv_lens[i]) for i in busy]


def written_tokens(slots: Indices, capacity: int) -> Indices:
    """The tokens that have a slot."""
    require_within("slots", slots, -1, capacity - 1)
    tokens = np.flatnonzero(slots >= 0)
    values, counts = np.unique(slots[tokens], return_counts=True)
    if (counts > 1).any():
        raise OpError(f"slots: has {values[counts > 1][0]} twice; expected a slot for each token")
    return tokens
