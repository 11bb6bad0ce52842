"""A size that is replayed from a trace must get just what a fresh process would give it."""

import os
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import glasshost as gh
from glasshost import spec
from glasshost.arrays import DeviceArray
from glasshost.dispatch import find_device, forget_decisions, trust
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.replay import HOT
from glasshost.dispatch.resolve import resolve
from glasshost.dispatch.selector import ANY
from glasshost.testing.helpers import paged_spec

halves, indices = partial(spec, dtype="bfloat16"), partial(spec, dtype="int32")


@gh.fuse(ndim=2)
def sandwich(f, p):
    return f @ p @ f.T


def linear(rows, n=1024, k=512, dtype="float16", **more):
    return gh.Gemm(spec((*rows, k), dtype), spec((n, k), dtype).mT, **more)


def mx(*shape):
    scales = spec((*shape[:-1], shape[-1] // 32), "uint8")
    return gh.Dequantize(spec(shape, "uint8").mT, scales.mT, format="e4m3")


def w4a16(n, k):
    codes, scales = indices((n, k // 8)).mT, halves((n, k // 128)).mT
    return gh.Dequantize(codes, scales, "uint4", block=(128, 1), axis=-2, zeros=8)


def attention(queries, keys):
    cache = halves((2, 2, keys, 64))
    return gh.Attention(halves((2, 8, queries, 64)), cache, cache, layout="bhld", causal=True)


def expert_layer(n):
    w_in, w_out = halves((8, 256, 512)).mT, halves((8, 512, 128)).mT
    return gh.MoE(halves((n, 512)), w_in, w_out, indices((n, 2)), spec((n, 2)))


def write_cache(n):
    new, cache = halves((n, 8, 128)), halves((64, 16, 8, 128))
    return gh.WriteCache(new, new, cache, cache, indices((n,)))


# Each takes two sizes, of which the second takes few values.
OPS = {
    "tall": lambda n, _: linear([n], 8, 8, "float32", out=spec((n, 8))),
    "points": lambda n, _: linear([n], 3, 3, "float32"),
    "layers": lambda n, few: linear([n], 512 * few, 2048 // few),
    "wide layers": lambda n, few: linear([n], 7168 * few, 4096, "bfloat16"),
    "epilogue": lambda n, _: linear([n], bias=spec((1024,), "float16"), activation="silu"),
    "sequences": lambda n, few: linear([few, n], dtype="bfloat16"),
    "columns of out": lambda n, _: linear([n], out=spec((n, 1024), "float16", (3072, 1))),
    "deep": lambda n, _: gh.Gemm(spec((64 * n, 4)).mT, spec((64 * n, 4))),
    "batch": lambda n, few: gh.Gemm(spec((n, few + 5, 6)), spec((n, 6, 6))),
    "gemv": lambda n, _: gh.Gemv(spec((n, 512)), spec((512,))),
    "mx": lambda n, _: gh.Gemm(halves((n, 1024)), mx(1024, 1024)),
    "quantized": lambda n, few: gh.Gemm(spec((n, 1024), "float16"), w4a16(512 * few, 1024)),
    "quantize blocks": lambda n, _: gh.Quantize(halves((n, 256)), "e4m3", block=(1, 128)),
    "quantize": lambda n, _: gh.Quantize(halves((n, 256)), format="e4m3"),
    "grouped": lambda n, _: gh.GroupedGemm(halves((n, 512)), halves((8, 512, 512)), indices((9,))),
    "gather": lambda n, _: gh.GatherGemm(spec((n, 4, 4)), spec((9, 4, 4)), b_index=indices((n,))),
    "moe": lambda n, _: expert_layer(n),
    "decode": lambda n, few: paged_spec(n, 1, 512 * few),
    "prefill": lambda n, few: paged_spec(few, n, 8192),
    "attention": lambda n, _: attention(n, n),
    "growing keys": lambda n, _: attention(1, n),
    "write_cache": lambda n, _: write_cache(n),
    "cholesky": lambda n, _: gh.Cholesky(spec((n, 4, 4))),
    "solve": lambda n, few: gh.Solve(spec((n, few + 2, few + 2)), spec((n, few + 2, 1))),
    "fused": lambda n, _: sandwich.op(spec((n, 3, 3)), spec((n, 3, 3))),
}


@pytest.fixture
def rng(request):
    return random.Random(f"{os.environ['GLASSHOST_TEST_SEED']} {request.node.name}")


def without_memory(op, device):
    """Its arrays are far apart, at addresses that must never be read."""
    layouts = enumerate(op.arrays().items(), 1)
    return op.replacing({name: DeviceArray(device, x, i << 44, None) for i, (name, x) in layouts})


def assert_replays_are_fresh_dispatches(op_of, device, rng, replays, monkeypatch):
    idle = SimpleNamespace(run=lambda values, stream: None)
    monkeypatch.setattr(trust, "tested_runner", lambda *_: idle)
    monkeypatch.setattr(device, "allocate", lambda nbytes: 1 << 50)
    monkeypatch.setattr(device, "free", lambda address: None)
    # Runs of neighbours make traces, and the others probe their guards from both sides.
    sizes = [start + i for start in (130, rng.randrange(4000)) for i in range(4 * HOT)]
    sizes += [(1 << rng.randrange(14)) + rng.choice((-1, 0, 1)) for _ in range(30)]
    sizes += [rng.randrange(1 << rng.randrange(1, 14)) for _ in range(60)]
    for size in sizes:
        op = without_memory(op_of(size, rng.choice((1, 2, 4))), device)
        count = len(replays)
        gh.run(op)
        for call in replays[count:]:
            operands = Operands(op)
            fresh = resolve(operands.problem, device.target, device, ANY)
            assert (call.problem, call.source) == (operands.problem, fresh.source)
            ours, theirs = vars(call.recipe), vars(replace(fresh.recipe, fallback=None))
            # A `partial` is equal only to itself.
            assert ours == theirs or repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", OPS)
def test_on_a_gpu(name, device, rng, replays, monkeypatch):
    monkeypatch.setattr(device, "lacks", lambda library: None)
    assert_replays_are_fresh_dispatches(OPS[name], device, rng, replays, monkeypatch)
    # A table looks its rows up by the sizes that it takes for fixed, which these two vary.
    # Only Hopper's expert layer has no subproblem.
    assert replays or name in ("deep", "gemv") or (name == "moe" and device.arch != "sm_90")


@pytest.mark.parametrize("name", OPS)
def test_on_the_cpu(name, rng, replays, monkeypatch):
    assert_replays_are_fresh_dispatches(OPS[name], find_device("cpu"), rng, replays, monkeypatch)
    # The recipes of these may hold a closure or a subproblem.
    assert replays or name in ("grouped", "gather", "moe")


def test_fp8_on_both_sides(device, rng, replays, monkeypatch):
    def product(rows, _):
        a = gh.Dequantize(spec((rows, 4096), "uint8"), spec((rows, 32)), "e4m3", block=(1, 128))
        b = spec((14336, 4096), "uint8").mT, spec((112, 32)).mT
        return gh.Gemm(a, gh.Dequantize(*b, "e4m3", block=(128, 128)), out_dtype="bfloat16")

    monkeypatch.setattr(device, "lacks", lambda library: None)
    with gh.options(precision="fast"):
        assert_replays_are_fresh_dispatches(product, device, rng, replays, monkeypatch)
    assert replays


def make_hot(op_of, **more):
    """Leaves a trace that covers 200 rows, among others."""
    for rows in range(130, 131 + HOT):
        gh.run(op_of(rows), **more)


def operands_for(rows, width=8):
    rng = np.random.default_rng(rows)
    return [rng.standard_normal(x, np.float32) for x in ((rows, width), (width, width))]


@pytest.mark.parametrize(("width", "candidate"), [(8, None), (72, "cublaslt")])
def test_the_bits_are_those_of_a_first_call(device, vendor, replays, width, candidate):
    def product(rows):
        return gh.Gemm(*(gh.to_device(x, device) for x in operands_for(rows, width)))

    candidate = candidate and {"nvidia": "nvidia.cublaslt", "amd": "amd.hipblaslt"}[vendor]
    first = gh.run(product(200), candidate=candidate).numpy()
    forget_decisions()
    make_hot(product, candidate=candidate)
    count = len(replays)
    for _ in range(3):  # It is replayed, then matched as one of its family, then matched quickly.
        assert gh.run(product(200), candidate=candidate).numpy().tobytes() == first.tobytes()
    assert len(replays) == count + 1
