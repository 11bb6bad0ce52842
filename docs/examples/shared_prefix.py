"""Requests that share a prompt: attend to it once for them all, then merge in each one's own keys.

python docs/examples/shared_prefix.py [device]
"""

import sys
from typing import Any

import numpy as np

import glasshost as gh

REQUESTS, PREFIX, HEADS, KV_HEADS, SIZE = 8, 300, 8, 2, 64
OWN_LENGTHS = 1 + 5 * np.arange(REQUESTS)


def main(device: str = "auto") -> None:
    random = np.random.default_rng(0)
    q = random.standard_normal((REQUESTS, HEADS, SIZE), np.float32)  # A new token for each request.
    prefix = random.standard_normal((2, PREFIX, KV_HEADS, SIZE), np.float32)
    own = random.standard_normal((2, OWN_LENGTHS.sum(), KV_HEADS, SIZE), np.float32)
    starts = np.cumsum([0, *OWN_LENGTHS])

    def attend(keys_and_values: Any, q_starts: Any, k_starts: Any) -> Any:
        totals: dict[str, Any] = {
            "cu_seqlens_q": np.array(q_starts),
            "cu_seqlens_k": np.array(k_starts),
        }
        op = gh.Attention(q, *keys_and_values, layout="thd", return_lse=True, **totals)
        return gh.run(op, device=device)

    # To the prefix, all the queries are one request, so its keys are read once.
    shared = attend(prefix, [0, REQUESTS], [0, PREFIX])
    apart = attend(own, range(REQUESTS + 1), starts)
    merged, _ = gh.run(gh.MergeAttention(*shared, *apart), device=device)

    # The plain way gives each request its own copy of the prefix.
    copies = [x for part in np.split(own, starts[1:-1], axis=1) for x in (prefix, part)]
    totals = starts + PREFIX * np.arange(REQUESTS + 1)
    plain, _ = attend(np.concatenate(copies, axis=1), range(REQUESTS + 1), totals)
    np.testing.assert_allclose(merged, plain, atol=1e-5)
    print(f"The same result from {PREFIX + starts[-1]} keys as from {totals[-1]}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
