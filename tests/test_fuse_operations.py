"""Each thing that can be traced gives what the undecorated function gives."""

import math
import numbers

import numpy as np
import pytest
import scipy.linalg
import torch

import glasshost as gh
from glasshost.testing.helpers import thinned
from glasshost.testing.programs import random_program

BATCH = 4
TABLE, TENSOR = np.arange(9.0).reshape(3, 3), torch.arange(1.0, 4.0, dtype=torch.float64)
NAMES = {"np": np, "torch": torch, "math": math, "scipy": scipy, "gh": gh}
NAMES |= {"array": np.array, "zeros": np.zeros, "TABLE": TABLE, "TENSOR": TENSOR}


def assert_same(function, convert=np.array):
    """It takes a positive definite 3x3 `a`, a 3x4 `b`, a 3-vector `v` and a scalar `t`."""
    random = np.random.default_rng(0)
    a, b, v, t = (random.uniform(-1, 1, (BATCH, *x)) for x in ((3, 3), (3, 4), (3,), ()))
    arguments = a @ a.swapaxes(1, 2) + np.eye(3), b, v, t
    results = gh.fuse(function, ndim=(2, 2, 1, 0))(*arguments)
    for i in range(BATCH):
        own = [convert(x[i]) for x in arguments]
        expected = function(*own[:3], own[3][()])
        assert isinstance(results, tuple) == isinstance(expected, tuple)
        pairs = [(results, expected)]
        for x, y in zip(results, expected, strict=True) if isinstance(results, tuple) else pairs:
            y = np.asarray(y)
            assert (x[i].shape, x.dtype == bool) == (y.shape, y.dtype == bool)
            np.testing.assert_allclose(x[i], y, rtol=1e-11, atol=1e-12)


def of_expression(text, **names):
    return eval(f"lambda a, b, v, t: ({text})", NAMES | names)


def of_statements(text):
    """They are separated by semicolons, and leave their result in `y`."""
    names = dict(NAMES)
    exec(f"def function(a, b, v, t):\n    {text}\n    return y", names)
    return names["function"]


IN_ANY_LIBRARY = [
    "a @ b, a @ v, v @ b, v @ v, b.T @ a, b.mT",
    "a + v, 2 - a, a * t, 1 / a, -b, +b, abs(b), a % 0.3, -2 % a",
    "a**2, a**-3, a**0, abs(a) ** 0.5, abs(a) ** t, 2**b, a**11",
    "a < v, a <= a, a > 0, 0.5 >= b, a == a.T, a != v",
    "(a > 0) & (v > 0), (a > 0) | (v > 0), (a > 0) ^ (v > 0), ~(v > 0)",
    "(a > 0) + (v > 0), (a > 0) * (v > 0), (a > 0) + 1, sum([v[0] > 0, v[1] > 0, t > 0])",
    "b[1], b[:, -1], b[1:, ::2], b[None, 0], b[..., 2], b[[2, 0]], b[[0, 1], [3, 2]], b[2, 3]",
    "b.reshape(4, 3), b.reshape(-1), b.reshape((2, 6)), b.T.flatten(), b[:0], v[None].squeeze()",
    "len(b) * b.shape[1] * b.ndim * v, *v",
    "b.sum(), b.sum(0), b.mean(1), b.prod(), b.max(), b.min(), a.trace(), b.cumsum(1), b.cumsum(0)",
    "(b > 0).any(), (b > 0).all(0), (b > 0).sum(), v.dot(v), b.clip(-0.5, 0.5), a.diagonal()",
    "xp.stack([v, 2 * v]), xp.stack([v, v], axis=1), xp.concat([a, b], axis=1)",
    "xp.eye(3, dtype=a.dtype) + xp.zeros((3, 1)) + xp.ones(3) + xp.zeros_like(a), xp.ones_like(v)",
    "xp.sqrt(abs(b)), xp.exp(b), xp.log(abs(b)), xp.sin(b), xp.cos(b), xp.tan(b), xp.tanh(b)",
    "xp.atan2(a, v), xp.acos(b), xp.asin(b), xp.atan(b), xp.abs(b), xp.sign(b), xp.hypot(a, v)",
    "xp.floor(3 * b), xp.ceil(3 * b), xp.trunc(3 * b), xp.square(b), xp.sinh(b), xp.cosh(b)",
    "xp.log1p(b), xp.expm1(b), xp.log2(abs(b)), xp.log10(abs(b)), xp.reciprocal(b)",
    "xp.minimum(a, v), xp.maximum(a, v), xp.clip(b, -0.5, 0.2), xp.where(b > 0, b, t)",
    "xp.isnan(b), xp.isinf(b), xp.isfinite(b), xp.logical_and(a, v > 0), xp.logical_not(b > 0)",
    "xp.sum(b, axis=0), xp.mean(b, axis=-1, keepdims=True), xp.tril(b), xp.triu(b, 1)",
    "(9 * a) // 2, 3 // a, a // v, TENSOR.numpy()[0] // v, xp.copysign(a, v), xp.sinc(b - b[0])",
    "xp.round(9 * b), xp.round(xp.floor(9 * b) / 2), xp.round(b, decimals=2), (99 * b).round()",
    "xp.copysign(v, -0.0), xp.isclose(a, a.T), xp.isclose(a, v, 0.5, 0.1), xp.diff(b > 0)",
    "xp.nan_to_num(xp.where(b > 0, b, math.nan)), xp.nan_to_num(b * math.inf, neginf=-2)",
    "xp.diff(b), xp.diff(b, 2, 0), xp.isclose(b * math.inf, b[0] * math.inf)",
    "xp.einsum('ij,j', a, v), xp.einsum('i,ij,jk->k', v, a, b), xp.einsum('ji,jk->ki', a, b)",
    "xp.einsum('ii', a), xp.einsum('ii->i', a), xp.einsum('ji', b), xp.einsum('ij,ij', b, b)",
    "xp.einsum('...i,...j->...ij', v, b[0]), xp.einsum('ij,i->ij', b, v), xp.einsum('ij->j', b)",
    "xp.einsum('ij,jk,ik->i', a, b, b), xp.einsum('ij,kl->', a, b), xp.einsum(',i', t, v)",
    "xp.linalg.cholesky(a), xp.linalg.inv(a), xp.linalg.det(a), *xp.linalg.slogdet(-a)",
    "xp.linalg.solve(a, b), xp.linalg.solve(a, v), xp.linalg.matrix_power(a, -2)",
    "xp.linalg.eigvalsh(a), xp.linalg.eigh(a).eigenvectors ** 2, xp.linalg.svdvals(b)",
    "*map(abs, xp.linalg.svd(b, full_matrices=False)), *xp.linalg.qr(b.T), *xp.linalg.qr(b)",
    "xp.linalg.vector_norm(b), xp.linalg.matrix_norm(b, ord=2), xp.linalg.cross(v, a[0])",
]
IN_NUMPY = [
    "np.array([[0, -v[2], v[1]], [v[2], 0, -v[0]]]), array([t, 1]), np.asarray([v, v])",
    "np.block([[a, b], [np.zeros((1, 3)), b[:1]]]), np.vstack([a, v]), np.hstack([v, t])",
    "np.column_stack([v, b]), np.concatenate([v, [t, 1]]), np.append(v, t), np.full(2, t)",
    "np.diag(v), np.diag(b, 1), np.trace(b, 1), np.outer(v, b[0]), np.kron(a, b), np.inner(a, a)",
    "np.dot(a, b), np.dot(t, v), np.cross(v, [0, 0, 1]), np.cross(a, v), np.identity(3) * t",
    "np.linalg.norm(b), np.linalg.norm(b, axis=0), np.linalg.norm([t, 1]), np.linalg.norm(v, 3)",
    "*(np.linalg.norm(b, x) for x in (1, -1, 2, np.inf, 'nuc')), np.linalg.norm(v, np.inf)",
    "np.arctan2(a, v), np.arccos(b), np.deg2rad(b), np.var(b, ddof=1), np.std(b, 0), np.cumsum(b)",
    "np.roll(b, 1, 1), np.flip(b), np.tile(v, (2, 2)), np.repeat(v, 2), np.delete(b, 1, 0)",
    "np.linalg.trace(np.stack([a, 2 * a])), np.linalg.diagonal(np.stack([a, 2 * a]))",
    "np.vecdot(a, v, axis=0), np.vecdot(a > 0, v > 0), (a > 0) @ (v > 0), (b > 0).astype(int)",
    "np.cumsum(np.array([t, 1, v[0], np.inf * abs(t)])), abs(v) % np.inf",
    "TABLE @ a, TABLE[0] - v, np.float64(2) * v, math.pi * v, b[TABLE[0] > 0]",
    "b[np.triu_indices(3)], b[np.int64(1)], np.arange(3) * t",
    "scipy.linalg.expm(np.eye(3)) @ v, np.linalg.pinv(np.ones((3, 2))) @ v, np.eye(3) // 2",
    "np.r_[v, 1.0, t, 0:2], np.c_[a, v], np.r_[a, [v]], np.c_[v], round(9 * t), round(t, 2)",
    "np.round(99 * b, -1), np.ones(2) // 0.1, np.einsum('ij,j', a > 0, v > 0), np.rint(9 * b)",
    "np.eye(2), 1.5, a, a",
    "(v,)",
]
IN_TORCH = [
    "torch.cat([a, b], dim=1), torch.stack([v, v], -1), torch.block_diag(a, v), torch.diag(v)",
    "torch.tensor([[0, -t], [t, 0]], dtype=a.dtype)",
    "torch.full((3,), 0.5, device=v.device) * v, torch.where(v > 0, v, 0.0), torch.pow(2, v)",
    "torch.mm(a, b), torch.mv(a, v), torch.outer(v, v), torch.dot(v, v), torch.trace(a)",
    "torch.clamp(b, max=0.1), b.clamp(min=0), torch.relu(b), torch.sigmoid(b), a[0, 0].rsqrt()",
    "torch.max(a, v), torch.min(b), b.amax(dim=0), b.sum(dim=1, keepdim=True), b.norm(dim=0)",
    "torch.norm(b, 1), torch.linalg.norm(b, 1), torch.cross(b, b.flip(0), dim=0), a.inverse()",
    "b.t().transpose(0, 1), b.permute(1, 0), v.unsqueeze(1), v.expand(2, -1), b.view(2, 6)",
    "torch.cholesky_solve(b, torch.linalg.cholesky(a)), torch.linalg.cholesky(a, upper=True)",
    "torch.linalg.solve_triangular(a, b, upper=True), v.new_zeros(2), v.size(0) * v",
    "TENSOR - v, TENSOR / v, TENSOR @ a, TENSOR**v, TENSOR < v, TENSOR.where(v > 0, v)",
    "torch.eye(3).to(a) @ v, v.to(v.device, v.dtype), torch.ones(3).type_as(v), (b > 0).double()",
    "torch.diag_embed(v), torch.diag_embed(v, 1), torch.logdet(a), (-a).logdet(), TENSOR // v",
    "*torch.split(b, 3, dim=1), *v.split([1, 2]), torch.einsum('i,i', [v, v])",
    "torch.nn.functional.normalize(b), torch.nn.functional.normalize(0 * v, p=1, dim=-1)",
    "torch.finfo(v.dtype).eps * v, v if v.dtype == torch.float64 else -v",
]
WRITES_IN_NUMPY = [
    "y = zeros((4, 4)); y[:3, :3] = a; y[:3, 3] = v; y[3, 3] = t; y[0] *= 2; y[1, 1] += 1",
    "y = a * 1; row = y[0]; row += v; y.T[2] = 0; y = y, row",
    "y = a.copy(); y[[0, 1]] = y[[1, 0]]; y[1:] += y[:-1]; np.fill_diagonal(y, t)",
    "y = v + 0; y[0], y[1] = y[1], y[0]",
    "y = v + 0; first = y[0]; first += 1; y[0] = 7; y = y, first",
    "y = np.zeros(()); other = y; other += t",
    "y = v + 0; element = y[0, ...]; element += 1",
    "y = np.zeros(9); y.reshape(3, 3)[1] = v",
    "y = (2 * b).reshape(-1); y[0] = t",
    "y = np.empty(3); np.add(v, 1, out=y)",
    "y = v > 0; y[0] = t; y |= v < -0.5",
    "y = np.where(v > 0, 1, 0); y[0] = 5; y[1] += t > 0",
    "first = a @ a; y = a @ a; first[0] = 0",
    "y = np.array(TABLE); y[0] = v",
    "c = np.linspace(0, 1, 3); view = np.asarray(c); c[0] = 5; y = view * v",
    "y = np.eye(3); e = scipy.linalg.expm(y); y[0] = e @ v",
    "y = np.r_[0.0, 1.0]; y[0] = t",
    "t += 1; y = t",
]
WRITES_IN_TORCH = [
    "y = torch.zeros(3, 3, dtype=a.dtype); y[0] = v; y[1, 1] += t; y[:, 2] *= 2",
    "y = v.clone(); y[0], y[1] = y[1], y[0]",
    "y = v * 2; first = y[0]; first += 1; y = torch.sin(y)",
    "y = a.clone(); d = torch.diag(y); f = torch.flip(y, [0]); y[0, 0] = 7; y = d, f",
    "y = torch.sum(v); other = y; other += 1",
]


@pytest.mark.parametrize("text", IN_ANY_LIBRARY + IN_NUMPY)
def test_numpys_names(text):
    assert_same(of_expression(text, xp=np))


@pytest.mark.parametrize("text", IN_ANY_LIBRARY + IN_TORCH)
def test_torchs_names(text):
    assert_same(of_expression(text, xp=torch), torch.tensor)


@pytest.mark.parametrize("text", IN_ANY_LIBRARY)
def test_the_array_apis_names(text):
    assert_same(of_expression(text.replace("xp.", "a.__array_namespace__().")))


def test_array_api_compat_finds_the_namespace():
    compat = pytest.importorskip("array_api_compat")
    assert_same(lambda a, b, v, t: compat.array_namespace(a, v).linalg.solve(a, v))


@pytest.mark.parametrize("text", WRITES_IN_NUMPY)
def test_writes_and_views_as_in_numpy(text):
    assert_same(of_statements(text))


@pytest.mark.parametrize("text", WRITES_IN_TORCH)
def test_writes_and_views_as_in_torch(text):
    assert_same(of_statements(text), torch.tensor)


@pytest.mark.parametrize(
    "text",
    [
        "gh.run(gh.Cholesky(a)), gh.run(gh.Cholesky(a, upper=True)), gh.run(gh.Inv(a))",
        "*(gh.run(gh.Solve(a, b, assume_a=x)) for x in ('gen', 'pos', 'lower', 'upper'))",
        "gh.run(gh.Solve(TABLE + np.eye(3), v)), gh.run(gh.Solve(a, v, out=np.zeros(3)))",
        "*gh.run(gh.Slogdet(a)), *gh.run(gh.Eigh(a)), *gh.run(gh.Svd(b)), *gh.run(gh.Qr(b))",
        "gh.run(gh.Gemm(a, b, c=b, alpha=t, beta=2)), gh.run(gh.Gemv(a, v, bias=v))",
    ],
)
def test_glasshosts_own_ops(text):
    assert_same(of_expression(text + ","))


def test_fused_functions_nest_and_take_batches_there_too():
    unit = gh.fuse(lambda v, scale: scale * v / np.linalg.norm(v), ndim=(1, 0))
    assert_same(lambda a, b, v, t: (unit(v, 2), unit(b, v), unit(v, 1, out=np.zeros(3))))


def test_a_number_follows_pythons_rules():
    def function(x, dt):
        step = dt * 2
        earlier = step
        step += 1
        return torch.abs(x) * ((dt > 0) + (dt > 1)) + earlier

    x = torch.ones(3)
    assert torch.equal(gh.fuse(function, ndim=(1, 0))(x, 2.0), function(x, 2.0))


KINDS = float, numbers.Real, np.floating, np.generic, np.ndarray, (list, bool)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "text",
    [
        *("x", "x[0]", "x[:1]", "x @ x", "x.sum()", "x[0] > 0", "x[0, ...]", "x[:1].squeeze()"),
        *("r", "2 * r", "r > 0", "r * x[0]", "np.sqrt(r)", "np.asarray(r)", "np.array(x[0])"),
        *("np.eye(2)", "np.eye(2)[0, 0]", "np.where(r > 0, r, 0)"),
    ],
)
def test_a_value_answers_for_its_type_as_in_numpy(text, dtype):
    value_of, answers = eval(f"lambda x, r: {text}"), []

    def function(x, r):
        y = value_of(x, r)
        answers.append([np.isscalar(y), *(isinstance(y, kind) for kind in KINDS)])
        return x

    gh.fuse(function, ndim=(1, 0))(x := np.ones(2, dtype), 0.5)
    function(x, 0.5)
    assert answers[0] == answers[1]


def test_a_value_answers_for_its_type_as_in_torch():
    def function(x, r):
        for y in (x, x[0], r, torch.eye(2), np.eye(2)):
            kinds = torch.Tensor, (int, torch.Tensor), float | None, np.ndarray
            answers.append([torch.is_tensor(y), np.isscalar(y), *(isinstance(y, z) for z in kinds)])
        return x

    answers = []
    gh.fuse(function, ndim=(1, 0))(torch.ones(2), 0.5)
    function(torch.ones(2), 0.5)
    assert answers[:5] == answers[5:]
    assert "isinstance" not in globals()


@pytest.mark.parametrize("seed", thinned(range(60), 5))
def test_a_random_program(seed):
    program = random_program(seed, largest_side=(3, 6, 8, 17, 32)[seed % 5], steps=12)
    fused = gh.fuse(program.function, ndim=program.ndim)
    for dtype in ("float32", "float64"):
        arguments = program.arguments([(5,), (2, 2), ()][seed % 3], dtype)
        program.check(arguments, fused(*arguments))


def test_a_random_program_notices_a_wrong_result():
    program = random_program(0)
    arguments = program.arguments((3,), "float32")
    *others, last = gh.fuse(program.function, ndim=program.ndim)(*arguments)
    with pytest.raises(AssertionError, match="def program"):
        program.check(arguments, [*others, last + np.float32(1e-3)])
