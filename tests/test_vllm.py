import numpy as np
import pytest
import torch

import glasshost as gh
from glasshost.integrations.vllm import unified_attention
from glasshost.ops.attention.cases.paging import ramp

OP = ramp((1, 8), (2, 5), heads=(4, 2), dtype="float32")


def call(cache_dtype=torch.float32, **changes):
    """Each result is the mean of the positions that its query sees."""
    x = {name: torch.tensor(array) for name, array in OP.arrays().items()}
    arguments = {
        "q": x["q"],
        "k": x["k_cache"].to(cache_dtype),
        "v": x["v_cache"].to(cache_dtype),
        "out": torch.empty_like(x["q"]),
        "cu_seqlens_q": x["cu_seqlens_q"],
        "max_seqlen_q": 2,
        "seqused_k": x["kv_lens"],
        "max_seqlen_k": 8,
        "softmax_scale": 0.125,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": x["block_table"],
        "softcap": 0,
        "q_descale": None,
        "k_descale": torch.tensor(1.0).expand(2, 2),
        "v_descale": torch.tensor(2.0).expand(2, 2),
    }
    positional = [changes.pop(name, value) for name, value in arguments.items()]
    assert unified_attention(*positional, **changes) is arguments["out"]
    return arguments["out"][:, 0, 0].tolist()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [3.5, 1.5, 2]),
        ({"window_size": (3, 0)}, [5.5, 1.5, 2.5]),
        ({"window_size": (0, 0)}, [7, 3, 4]),
        ({"causal": False}, [3.5, 2, 2]),
        ({"cache_dtype": torch.float8_e4m3fn}, [7, 3, 4]),
        ({"cache_dtype": torch.float8_e4m3fn, "v_descale": None}, [3.5, 1.5, 2]),
        ({"mm_prefix_range": None, "mm_prefix_clamp_sliding_window": True}, [3.5, 1.5, 2]),
        ({"window_aware_segments": True, "rswa_window": None, "use_td": True}, [3.5, 1.5, 2]),
        ({"sinks": torch.zeros(4)}, [28 / 9, 6 / 5, 10 / 6]),
        ({"chunk_lookback": -1, "qq_bias": None, "seq_threshold_3D": 16}, [3.5, 1.5, 2]),
    ],
)
def test_its_conventions(changes, expected):
    np.testing.assert_allclose(call(**changes), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {"qq_bias": torch.zeros(2, 2)},
        {"output_scale": 1.0},
        {"chunk_lookback": 0},
        {"use_alibi_sqrt": True},
        {"kv_quant_mode": 2},
        {"q_descale": torch.ones(1)},
        {"causal": torch.tensor([True, False])},
        {"sinks": torch.zeros(4), "alibi_slopes": torch.ones(4)},
        {"k_descale": torch.ones(2, 2), "cache_dtype": torch.float8_e5m2},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_it_does_not_implement_is_refused(changes):
    with pytest.raises(gh.UnsupportedError, match=f"^{next(iter(changes))}: "):
        call(**changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [("window_size", None), ("window_size", (-2, -1)), ("softcap", np.array([1, 2]))],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(gh.OpError, match=f"^{name}: "):
        call(**{name: value})


def test_fp8_queries_are_multiplied_by_their_scale():
    generator, fp8 = torch.Generator().manual_seed(0), torch.float8_e4m3fn
    q = torch.randn(OP.q.shape, generator=generator).to(fp8)
    k = torch.randn(OP.k_cache.shape, generator=generator).to(fp8)
    same = {"cache_dtype": fp8, "k": k, "k_descale": torch.tensor(1.5).expand(2, 2)}
    scaled = call(q=q, q_descale=torch.tensor(4.0), **same)
    np.testing.assert_allclose(scaled, call(q=4 * q.float(), **same), rtol=1e-5)
    assert not np.allclose(scaled, call(q=q.float(), **same), rtol=1e-2)
