"""The survey's dense GEMMs and GEMVs: models' linear layers, and robots' small matrices."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
from torch.nn import functional

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.bench.models import DECODERS, ENCODERS, LARGE_ROBOTS, ROBOTS, Robot
from glasshost.bench.survey import Kinds, Workload, log_uniform
from glasshost.bench.timing import BenchContext, Work
from glasshost.ops.gemm.bench import small, weights
from glasshost.ops.gemm.bench.large import dense
from glasshost.ops.gemm.op import Gemm, Gemv

MATMUL, MULTIPLY_AND_SUM = "torch.matmul", "multiply and sum"

# Limits on one shape, which keep its memory and its time small.
_MOST_MULTIPLIES, _MOST_BATCH_BYTES, _MOST_POINTS = 1 << 39, 512 << 20, 1 << 21
# Up to this side, the broadcast product of two matrices is small enough to be worth summing.
_TINY = 8

_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": partial(functional.silu, inplace=True),
}


def _layer_type(random: Random) -> str:
    return random.choices(("bfloat16", "float16", "float32"), (6, 2, 1))[0]


def _robot_type(bench: BenchContext, random: Random) -> str:
    is_double = random.random() < 0.25 and bench.device.target.has_float64
    return "float64" if is_double else "float32"


def _rows(random: Random, low: int, high: int, n: int, k: int) -> int:
    return log_uniform(random, low, min(high, max(low, _MOST_MULTIPLIES // (n * k))))


def _batch(bench: BenchContext, random: Random, elements: int, dtype: str) -> int:
    """How many problems of so many elements each."""
    most = _MOST_BATCH_BYTES // (elements * ITEMSIZE[dtype])
    return bench.count(log_uniform(random, min(1000, most), most))


def _product_peers(a: Any, b: Any, c: Any = None) -> dict[str, Work]:
    peers: dict[str, Work] = {MATMUL: partial(torch.matmul, a, b)}
    if c is not None:
        return {"torch.baddbmm": partial(torch.baddbmm, c, a, b)}
    if sorted((*a.shape[-2:], b.shape[-1]))[1] <= _TINY:
        peers[MULTIPLY_AND_SUM] = lambda: (a[..., None] * b[..., None, :, :]).sum(-2)
    return peers


def _linear(low: int, high: int, bench: BenchContext, random: Random) -> Workload:
    """`low` and `high` bound the rows. Some inputs are the left half of wider rows."""
    layer, n, k = random.choice(DECODERS + ENCODERS).layer(random)
    m, dtype = _rows(random, low, high, n, k), _layer_type(random)
    m, n, k = bench.sides(m, n, k, unit=1)
    op, form = dense(bench, m, n, k, dtype=dtype), random.choice(("", "", "sliced x", "[K, N]"))
    if form == "sliced x":
        op.a = bench.random((m, 2 * k), dtype)[:, :k]
    elif form:
        op.b = op.b.contiguous()
    title = f"{layer}, {dtype} {m}x{n}x{k} {form}".strip()
    return Workload(title, op, {"torch.mm": partial(torch.mm, op.a, op.b)})


def _epilogue(bench: BenchContext, random: Random) -> Workload:
    layer, n, k = random.choice(DECODERS + ENCODERS)._replace(vocabulary=0).layer(random)
    m, dtype = _rows(random, 1, 16384, n, k), _layer_type(random)
    m, n, k = bench.sides(m, n, k, unit=1)
    op, title = dense(bench, m, n, k, dtype=dtype), f"{layer}, {dtype} {m}x{n}x{k}"
    if random.random() < 0.2:
        op.c = bench.random((m, n), dtype)
        peer = partial(torch.addmm, op.c, op.a, op.b)
        return Workload(f"{title}, residual", op, {"torch.addmm": peer})
    activation = random.choice(list(_ACTIVATIONS))
    op.activation = activation
    op.bias = bench.random((n,), dtype) if activation is None or random.random() < 0.7 else None
    peers: dict[str, Work] = {
        "F.linear": lambda: _ACTIVATIONS[activation](functional.linear(op.a, op.b.T, op.bias))
    }
    if op.bias is not None and activation in ("relu", "gelu_tanh"):
        fused = partial(torch._addmm_activation, use_gelu=activation != "relu")
        peers["torch._addmm_activation"] = partial(fused, op.bias, op.a, op.b)
    words = (title, None if op.bias is None else "bias", activation)
    return Workload(", ".join(filter(None, words)), op, peers)


def _robot_sides(random: Random, robots: tuple[Robot, ...]) -> tuple[str, int, int, int]:
    """Those of a GEMM in a Kalman or a Riccati step."""
    name, x, u = random.choice(robots)
    return name, *random.choice(((x, x, x), (x, x, x), (x, u, x), (u, x, x), (u, u, x), (x, x, u)))


def _batched(robots: tuple[Robot, ...], bench: BenchContext, random: Random) -> Workload:
    (name, m, n, k), dtype = _robot_sides(random, robots), _robot_type(bench, random)
    count = _batch(bench, random, m * k + k * n + 2 * m * n, dtype)
    form = random.choice(("", "b transposed", "a transposed", "a shared", "with c"))
    a = bench.random((m, k) if form == "a shared" else (count, m, k), dtype)
    b = bench.random((count, k, n), dtype)
    if form == "a transposed":
        a = a.mT.contiguous().mT
    elif form == "b transposed":
        b = b.mT.contiguous().mT
    c = bench.random((count, m, n), dtype) if form == "with c" else None
    title = f"{name}, {dtype} {count} of {m}x{n}x{k} {form}".strip()
    return Workload(title, Gemm(a, b, c=c), _product_peers(a, b, c))


def _medium(bench: BenchContext, random: Random) -> Workload:
    m, n, k = (random.randint(65, 127) for _ in range(3))
    sides = random.choice(((m, m, m), (m, n, k)))
    op = small.gemm(bench, *sides, "float32", random.choice(("", "b transposed")))
    title = f"float32 {len(op.out)} of {'x'.join(map(str, sides))}"
    peers = {small.BMM: partial(torch.bmm, op.a, op.b, out=op.out)}
    return Workload(title, op, peers, lambda: bench.race(title, op, [small.MEDIUM], peers)[0])


def _strided(bench: BenchContext, random: Random) -> Workload:
    (name, m, n, k), dtype = _robot_sides(random, ROBOTS), _robot_type(bench, random)
    count = _batch(bench, random, 4 * (m * k + k * n) + m * n, dtype)
    layouts: dict[str, Callable[[int, int], Any]] = {
        "batch innermost": lambda i, j: bench.random((i, j, count), dtype).permute(2, 0, 1),
        "blocks of larger ones": lambda i, j: bench.random((count, 2 * i, 2 * j), dtype)[:, i:, :j],
        "one step of a horizon": lambda i, j: bench.random((count, 4, i, j), dtype)[:, 1],
    }
    form = random.choice(list(layouts))
    a, b = layouts[form](m, k), layouts[form](k, n)
    title = f"{name}, {dtype} {count} of {m}x{n}x{k}, {form}"
    return Workload(title, Gemm(a, b), _product_peers(a, b))


def _tall(bench: BenchContext, random: Random) -> Workload:
    """Two sides are tiny and one is long."""
    form, side = random.choice(("transform of points", "JᵀJ")), random.choice((2, 3, 3, 4, 6, 7))
    dtype, clouds = _robot_type(bench, random), random.choice((1, 1, 16, 256))
    length = min(max(_TINY, _batch(bench, random, 2 * side * clouds, dtype)), _MOST_POINTS)
    batch = (clouds,) if clouds > 1 else ()
    x = bench.random((*batch, length, side), dtype)
    a, b = (x.mT, x) if form == "JᵀJ" else (x, bench.random((*batch, side, side), dtype).mT)
    title = f"{form}, {dtype} {clouds} of {a.shape[-2]}x{side}x{a.shape[-1]}"
    return Workload(title, Gemm(a, b), _product_peers(a, b))


def _batched_gemv(bench: BenchContext, random: Random) -> Workload:
    (name, m, _, n), dtype = _robot_sides(random, ROBOTS + LARGE_ROBOTS), _robot_type(bench, random)
    count, is_transposed = _batch(bench, random, m * n + m + n, dtype), random.random() < 0.3
    a = (
        bench.random((count, n, m), dtype).mT
        if is_transposed
        else bench.random((count, m, n), dtype)
    )
    x = bench.random((count, n), dtype)
    peers: dict[str, Work] = {
        MATMUL: lambda: (a @ x[..., None])[..., 0],
        MULTIPLY_AND_SUM: lambda: (a * x[:, None]).sum(-1),
    }
    title = f"{name}, {dtype} {count} of {m}x{n}" + ", transposed" * is_transposed
    return Workload(title, Gemv(a, x), peers)


def _large_gemv(bench: BenchContext, random: Random) -> Workload:
    layer, m, n = random.choice(DECODERS).layer(random)
    dtype, is_transposed = _layer_type(random), random.random() < 0.5
    m, n = bench.sides(m, n, unit=1)
    a = bench.random((n, m), dtype).T if is_transposed else bench.random((m, n), dtype)
    x = bench.random((n,), dtype)
    title = f"{layer}, {dtype} {m}x{n}" + ", transposed" * is_transposed
    return Workload(title, Gemv(a, x), {"torch.mv": partial(torch.mv, a, x)})


def kinds() -> Kinds:
    return {
        "linear layer, few rows": partial(_linear, 1, 256),
        "linear layer, many rows": partial(_linear, 257, 16384),
        "linear layer with an epilogue": _epilogue,
        **weights.kinds(),
        "batched small GEMM": partial(_batched, ROBOTS),
        "batched medium GEMM": partial(_batched, LARGE_ROBOTS),
        "batched GEMM with sides from 65 to 127": _medium,
        "batched strided GEMM": _strided,
        "tall and skinny GEMM": _tall,
        "batched GEMV": _batched_gemv,
        "large GEMV": _large_gemv,
    }
