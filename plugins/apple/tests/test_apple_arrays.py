"""MLX arrays, torch's MPS tensors and our own. On a Mac these tests use the real GPU."""

import sys

import mlx.core as mx
import numpy as np
import pytest
import torch

import glasshost as gh
from glasshost import bench

CANDIDATES = ["apple.simt", "apple.tiled", "apple.mlx"]
on_mocks = pytest.mark.skipif(sys.platform == "darwin", reason="it looks inside the mock")


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("float32")


def assert_equal(result, expected):
    np.testing.assert_array_equal(gh.to_device(result, "cpu").numpy(), expected)


@pytest.mark.parametrize("candidate", CANDIDATES)
def test_mlx_arrays_whatever_they_turn_out_to_be(metal, candidate):
    x = integers(3, 16, 16)
    forms = [
        lambda x: x,
        lambda x: x.swapaxes(1, 2),
        lambda x: x[:, ::-1],
        lambda x: x.reshape(-1)[1:513].reshape(2, 16, 16),  # Contiguous, and not aligned.
    ]
    for form in forms:
        result = gh.run(gh.Gemm(form(mx.array(x)), form(mx.array(x) + 1)), candidate=candidate)
        assert isinstance(result, mx.array)
        assert_equal(result, form(x) @ form(x + 1))


@pytest.mark.parametrize("candidate", CANDIDATES)
def test_inputs_of_under_eight_elements(metal, candidate):
    a, bias = integers(2, 2), integers(2)
    op = gh.Gemm(mx.array(a).T, mx.array(a), c=mx.array(3.0), bias=mx.array(bias))
    assert_equal(gh.run(op, candidate=candidate), a.T @ a + 3 + bias)


def test_empty_mlx_arrays_and_mlx_types(metal):
    nothing = gh.run(gh.Gemm(mx.ones((0, 3)), mx.ones((3, 2)), out_dtype=mx.bfloat16))
    assert (nothing.shape, nothing.dtype) == ((0, 2), mx.bfloat16)
    assert_equal(gh.run(gh.Gemv(mx.ones((2, 0)), mx.ones((0,)), bias=mx.ones(2))), [1, 1])


@pytest.mark.parametrize("candidate", CANDIDATES)
def test_under_mx_compile_even_on_first_use(metal, candidate, monkeypatch):
    monkeypatch.setattr(metal, "trusted", False)

    @mx.compile
    def layer(x, w, bias):
        op = gh.Gemm(x + 1, w.T, alpha=0.5, bias=bias, activation="relu")
        return 2 * gh.run(op, candidate=candidate)

    w, bias = integers(24, 16), integers(24)
    for x in (integers(9, 16), -integers(9, 16)):
        expected = 2 * np.maximum((x + 1) @ w.T / 2 + bias, 0)
        assert_equal(layer(*map(mx.array, (x, w, bias))), expected)


@on_mocks
def test_nothing_is_evaluated_until_the_caller_asks(metal):
    a = mx.ones((4, 4))
    gh.run(gh.Gemm(a, a))  # Compiles.
    metal.metal.history.clear()
    square = gh.run(gh.Gemm(a, a))
    cube = gh.run(gh.Gemm(square, a))
    assert metal.metal.history == []
    assert_equal(cube, 16)
    assert len(metal.metal.history) == 2


def test_each_lazy_result_keeps_its_own_scalars(metal):
    a = mx.ones((4, 4))
    results = [gh.run(gh.Gemm(a, a, alpha=alpha)) for alpha in (2, 3, 2)]
    assert_equal(mx.stack(results)[:, 0, 0], [8, 12, 8])


def test_what_mlx_cannot_do_is_refused(metal):
    a, host = mx.ones((4, 4)), np.ones((4, 4), "float32")
    for out in (mx.ones((4, 4)), host):
        with pytest.raises(gh.UnsupportedError, match="out: MLX cannot write in place"):
            gh.run(gh.Gemm(a, a, out=out), device=metal)
    with pytest.raises(gh.UnsupportedError, match="plan: MLX cannot write in place"):
        gh.plan(gh.Gemm(a, a))
    with pytest.raises(gh.OpError, match="b: expected an MLX array, as a is; got DeviceArray"):
        gh.run(gh.Gemm(a, gh.to_device(host, metal)))
    with pytest.raises(gh.OpError, match="a: is on metal; expected cpu"):
        gh.run(gh.Gemm(a, a), device="cpu")


@on_mocks
def test_without_metal_mlx_arrays_are_the_hosts():
    a = mx.ones((4, 4))
    assert gh.explain(gh.Gemm(a, a)).candidate == "cpu.numpy"
    assert gh.run(gh.Gemm(a, a)).tolist() == [[4] * 4] * 4
    with pytest.raises(gh.UnsupportedError, match="in place"):
        gh.run(gh.Gemm(a, a, out=mx.ones((4, 4))))


def test_a_plan_on_our_own_arrays(metal):
    a, total = (gh.to_device(x, "metal") for x in (integers(5, 4, 4), np.zeros((5, 4, 4), "f")))
    step = gh.plan(gh.Gemm(a, a, c=total.mT, out=total.mT), gh.Gemm(total, a))
    assert_equal(total, 0)
    for times in (1, 2):
        expected = times * (a.numpy() @ a.numpy()).swapaxes(1, 2)
        assert_equal(step(), expected @ a.numpy())
        np.testing.assert_array_equal(np.from_dlpack(total), expected)


def test_explain_lists_the_copies(metal):
    lazy, ours = mx.ones((4, 4)), gh.to_device(np.ones((8, 4), "float32"), metal)
    (copy,) = gh.explain(gh.Gemm(ours[:4], ours[:4], out=ours[4:])).copies
    assert copy == "out: computed in a new array, then copied"
    (copy,) = gh.explain(gh.Gemm(lazy, lazy)).copies
    assert "row-contiguous" in copy
    assert gh.explain(gh.Gemm(lazy, lazy), candidate="apple.mlx").copies == []


def test_timing_covers_the_evaluation_of_a_lazy_result(metal):
    results = []

    def work():
        results.append(gh.run(gh.Gemm(mx.ones((4, 4)), mx.ones((4, 4)))))
        return results

    assert metal.time(work, 0)() > 0
    if metal.mocked:
        assert len(metal.metal.history) == 2  # The trial compilation, and the work.


@pytest.mark.parametrize("candidate", CANDIDATES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_tensors_at_their_strides(mps, candidate, dtype):
    x = torch.tensor(integers(4, 3, 8, 8), dtype=dtype, device=mps)
    expected = x.clone()
    expected[:, 2] = (x[:, 0].mT @ x[:, 1]).mT
    result = gh.run(gh.Gemm(x[:, 0].mT, x[:, 1]), candidate=candidate)
    assert (result.device, result.dtype) == (x.device, dtype)
    assert torch.equal(result, expected[:, 2].mT)
    gh.run(gh.Gemm(x[:, 0].mT, x[:, 1], out=x[:, 2].mT), candidate=candidate)
    assert torch.equal(x, expected)


def test_torch_overlap_is_refused_on_cached_calls_too(mps):
    a, b, out = (torch.ones(64, 64, device=mps) for _ in range(3))
    gh.run(gh.Gemm(a, b, out=out))
    with pytest.raises(gh.OpError, match="out: shares memory with a"):
        gh.run(gh.Gemm(a, b, out=a))


@on_mocks
def test_torch_is_waited_for_before_and_after(metal, mps):
    a = torch.ones(4, 4)
    gh.run(gh.Gemm(a, a))
    metal.metal.history.clear()
    gh.run(gh.Gemm(a, a))
    assert [x == "wait" for x in metal.metal.history] == [True, True, False, True]


def test_the_benchmarks_run(metal, mps):
    def first_and_last(benchmarks):
        assert not [x for x in benchmarks if "float64" in x.args]
        return benchmarks[0], benchmarks[-1]

    rows = [*bench.measure("small", metal, 1e-5, first_and_last)]
    rows += bench.measure("gemm", metal, 1e-5, lambda benchmarks: benchmarks[3:5])
    assert {row.candidate for row in rows} == {*CANDIDATES, "apple.deep"}
    assert all(row.seconds > 0 and row.must is None for row in rows)


def test_a_plan_follows_a_tensor_that_moves(mps):
    a, identity = torch.ones(4, 4, device=mps), torch.eye(4, device=mps)
    step = gh.plan(gh.Gemm(a, identity))
    a.data = torch.arange(16.0, device=mps).reshape(4, 4)
    assert (step() == a).all()
    a.data = a.T
    with pytest.raises(gh.OpError, match="a: its strides changed"):
        step()


@pytest.mark.parametrize("candidate", CANDIDATES)
def test_mlxs_transforms_are_right_or_raise(metal, candidate):
    x = integers(3, 16, 16)

    def square(a):
        return gh.run(gh.Gemm(a, a), candidate=candidate)

    for transform in (mx.vmap, lambda f: mx.grad(lambda a: f(a).sum())):
        if candidate == "apple.mlx":
            assert_equal(transform(square)(mx.array(x)), transform(lambda a: a @ a)(mx.array(x)))
        else:
            with pytest.raises(ValueError, match="Not implemented"):
                mx.eval(transform(square)(mx.array(x)))


def test_an_inference_tensor_may_be_out(mps):
    with torch.inference_mode():
        a, out = torch.ones(4, 4, device=mps), torch.zeros(4, 4, device=mps)
    assert (gh.run(gh.Gemm(a, a, out=out)) == 4).all()


def test_an_old_torch_is_told_so(mps, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0"))
    with pytest.raises(gh.OpError, match="cannot share"):
        gh.run(gh.Gemm(*[torch.ones(4, 4, device=mps)] * 2))


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64"])
def test_our_memory_holds_any_type(metal, dtype):
    values = integers(3, 5).astype(dtype)
    assert_equal(gh.to_device(values, metal)[::-1], values[::-1])


def test_a_replayed_size_gets_its_own_result(convert, replays):
    b = integers(8, 8)
    for rows in (*range(130, 142), 300):
        a = integers(rows, 8)
        assert_equal(gh.run(gh.Gemm(convert(a), convert(b))), a @ b)
    assert replays[-1].problem.m == 300
