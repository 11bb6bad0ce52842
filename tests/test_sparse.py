"""The masked, gather, grouped and segmented products, on the CPU."""

import tracemalloc
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings

import glasshost as gh
from glasshost import verify
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device
from glasshost.dispatch.operands import Operands
from glasshost.ops.gemm import cpu as dense
from glasshost.ops.gemm import cpu_epilogue
from glasshost.ops.sparse import cpu as sparse
from glasshost.ops.sparse import cpu_masked
from glasshost.ops.sparse import problem as problems
from glasshost.plugin import GatherProblem, Plugin
from glasshost.testing.helpers import check_op
from glasshost.testing.strategies import sparse_products
from glasshost.verify.self_test import self_test_fault

CPU = find_device("cpu")


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("float32")


def int32(values):
    return np.array(values, "int32")


@settings(max_examples=200)
@given(sparse_products())
def test_any_shape_strides_and_types(op):
    check_op(op, "cpu")


def assert_equals_mlx(op, function, *arrays, **rest):
    def convert(x):
        return mx.array(x) if isinstance(x, np.ndarray) else x

    rest = {name: convert(x) for name, x in rest.items()}
    expected = function(*map(convert, arrays), **rest, stream=mx.cpu)
    np.testing.assert_array_equal(gh.run(op), np.array(expected), strict=True)


@pytest.mark.parametrize("size", [32, 64])
def test_masked_agrees_with_mlx(size):
    a, b = integers(2, 70, 130), integers(2, 130, 100)
    m, n, k = (-(-side // size) for side in (70, 100, 130))
    out, left, right = (integers(2, *blocks) > -2 for blocks in ((m, n), (m, k), (k, n)))
    op = gh.MaskedGemm(a, b, block_size=size, mask_out=out, mask_a=left, mask_b=right)
    masks = {"mask_out": out, "mask_lhs": left, "mask_rhs": right}
    assert_equals_mlx(op, mx.block_masked_mm, a, b, block_size=size, **masks)


@pytest.mark.parametrize(
    ("a_index", "b_index"),
    [(int32([[5], [0]]), int32([3, 3, 1])), (None, int32([2, 0, 2])), (int32([4, 4, 0, 1]), None)],
)
def test_gather_agrees_with_mlx(a_index, b_index):
    a, b = integers(2, 3, 5, 16), integers(4, 16, 9)
    op = gh.GatherGemm(a, b, a_index=a_index, b_index=b_index)
    assert_equals_mlx(op, mx.gather_mm, a, b, lhs_indices=a_index, rhs_indices=b_index)


def test_segmented_agrees_with_mlx():
    a, b, segments = integers(7, 50), integers(50, 9), int32([[0, 13], [9, 50], [20, 20], [3, 4]])
    assert_equals_mlx(gh.SegmentedGemm(a, b, segments), mx.segmented_mm, a, b, segments)


def test_a_layer_of_experts_agrees_with_torch():
    x, w, bias = (torch.from_numpy(integers(*s)) / 4 for s in ((9, 32), (4, 24, 32), (4, 24)))
    experts, offsets = torch.tensor([0, 0, 0, 0, 0, 2, 3, 3, 3]), torch.tensor([0, 5, 5, 6, 9])
    expected = torch.nn.functional.silu(torch.einsum("tk,tnk->tn", x, w[experts]) + bias[experts])
    rest = {"bias": bias, "activation": "silu"}
    torch.testing.assert_close(gh.run(gh.GroupedGemm(x, w.mT, offsets, **rest)), expected)
    gathered = gh.run(gh.GatherGemm(x[:, None], w.mT, b_index=experts, **rest))
    torch.testing.assert_close(gathered[:, 0], expected)


def test_masked_and_segmented_agree_with_torch():
    a, b = torch.from_numpy(integers(64, 128)), torch.from_numpy(integers(128, 8))
    masked = gh.run(gh.MaskedGemm(a, b, mask_a=torch.tensor([[False, True]])))
    (segment,) = gh.run(gh.SegmentedGemm(a, b, torch.tensor([[64, 128]])))
    assert torch.equal(masked, a[:, 64:] @ b[64:])
    assert torch.equal(segment, masked)


def test_a_gather_copies_neither_its_weights_nor_its_rows_for_each_entry():
    a, b = np.ones((1, 16, 2048), "float32"), np.ones((2, 2048, 8), "float32")
    tracemalloc.start()
    result = gh.run(gh.GatherGemm(a, b, b_index=np.arange(2000) % 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 2048).all()
    assert peak < 2000 * b[0].nbytes / 8


def masked():
    return gh.MaskedGemm(integers(3, 40, 70), integers(70, 8), mask_a=np.ones((1, 2), bool))


def gather():
    a, b = integers(3, 2, 8), integers(4, 8, 5)
    return gh.GatherGemm(a, b, b_index=int32([3, 0, 1]), bias=integers(4, 5))


def grouped():
    return gh.GroupedGemm(integers(6, 8), integers(2, 8, 5), int32([0, 2, 6]), bias=integers(2, 5))


def segmented():
    return gh.SegmentedGemm(integers(3, 8), integers(8, 5), int32([[0, 3], [3, 8]]))


@pytest.mark.parametrize(
    ("make", "name", "wrong"),
    [
        (masked, "mask_a", np.ones((2, 1), bool)),
        (masked, "mask_a", np.ones((1, 1), bool)),
        (masked, "mask_a", np.ones(2, bool)),
        (masked, "mask_a", np.ones((1, 2), "uint8")),
        (masked, "mask_a", np.ones((2, 1, 2), bool)),
        (masked, "mask_b", np.ones((1, 2), bool)),
        (masked, "mask_out", np.ones((1, 1), "float32")),
        (masked, "block_size", 16),
        (masked, "block_size", 64.0),
        (masked, "b", integers(71, 8)),
        (masked, "out", integers(40, 8)),
        (gather, "b_index", int32([0, 1])),
        (gather, "b_index", np.zeros(3, "float32")),
        (gather, "b_index", np.zeros(3, "uint32")),
        (gather, "b_index", [3, 0, 1]),
        (gather, "b_index", int32([4, 0, 1])),
        (gather, "a_index", int32([-2, 0, 1])),
        (gather, "a", integers(8)),
        (gather, "b", integers(4, 8, 5).astype("float16")),
        (gather, "bias", integers(5)),
        (gather, "activation", "tanh"),
        (grouped, "offsets", int32([2, 6])),
        (grouped, "offsets", int32([[0, 2, 6]])),
        (grouped, "offsets", np.array([0, 2, 6], "int16")),
        (grouped, "offsets", int32([0, 3, 2])),
        (grouped, "offsets", None),
        (grouped, "x", integers(1, 6, 8)),
        (grouped, "w", integers(2, 5, 8)),
        (grouped, "bias", integers(2, 5).astype("float16")),
        (segmented, "segments", int32([0, 3])),
        (segmented, "segments", int32([[0, 3, 8]])),
        (segmented, "segments", np.zeros((2, 2), "float32")),
        (segmented, "segments", int32([[0, 3], [3, 9]])),
        (segmented, "out_dtype", "int32"),
    ],
)
def test_a_wrong_argument_is_named_even_after_a_good_call(make, name, wrong):
    gh.run(op := make())
    with pytest.raises(gh.OpError, match=f"^{name}: "):
        gh.run(op.replacing({name: wrong}))


def test_out_may_not_be_an_input():
    op = gh.GroupedGemm(x := integers(6, 8), integers(2, 8, 8), int32([0, 2, 6]))
    gh.run(op.replacing({"out": x.copy()}))
    with pytest.raises(gh.OpError, match=r"^out: "):
        gh.run(op.replacing({"out": x}))


@pytest.mark.parametrize(
    ("make", "name", "edited"),
    [
        (masked, "mask_a", [[False, True]]),
        (gather, "b_index", [-1, 2, 2]),
        (grouped, "offsets", [1, 1, 4]),
        (segmented, "segments", [[5, 5], [1, 7]]),
    ],
)
def test_a_plan_follows_edits_in_place(make, name, edited):
    step = gh.plan(op := make())
    before = step().copy()
    getattr(op, name)[...] = edited
    assert (step() != before).any()
    np.testing.assert_array_equal(step(), gh.run(op))


def sum_in_halves(sound):
    def multiply(a, b, sums):
        half = a.shape[-1] // 2
        sound(a[..., :half], b[..., :half, :], sums)
        sums[...] = sums.astype("bfloat16") + a[..., half:] @ b[..., half:, :]

    return multiply


def lose_the_last_k(sound):
    return lambda a, b, sums: sound(a[..., :-1], b[..., :-1, :], sums)


def read_a_masked_block(sound):
    def rows(flags):
        for row, equal in sound(flags):
            yield row | (np.arange(len(row)) == 1), equal

    return rows


@pytest.mark.parametrize(
    ("module", "name", "fault", "ops"),
    [
        (dense, "_matmul", sum_in_halves, "masked gather grouped segmented"),
        (dense, "_matmul", lose_the_last_k, "masked gather grouped segmented"),
        (cpu_masked, "_equal_rows", read_a_masked_block, "masked"),
        (sparse, "picks_of", lambda sound: lambda *x: np.maximum(sound(*x), 0), "gather"),
        (cpu_epilogue, "_activate", lambda sound: lambda *_: None, "gather grouped"),
        (problems, "require_within", lambda sound: lambda *_: None, "gather segmented"),
        (problems, "require_running_totals", lambda sound: lambda *_: None, "grouped"),
    ],
)
def test_the_suite_catches_a_planted_fault(monkeypatch, module, name, fault, ops):
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    for op in ops.split():
        cases = [case for case in verify.cases(huge=False) if case.op == f"{op}_gemm"]
        reports = (verify.check("cpu", candidate="cpu", only=[case]) for case in cases)
        reasons = (why for x in reports for why in x.tallies["cpu.numpy"].failed.values())
        assert any(why.startswith("Mismatch") for why in reasons)


class Recording(Numpy):
    name = "recording.sparse"
    last = None

    def priority(self, problem, target):
        return 99

    def recipe(self, problem, target, settings):
        self.last = problem
        return super().recipe(problem, target, settings)


def variant(p):
    """What a kernel might be compiled for."""
    dense = p.product
    orders = [(x.column_major, x.line_alignment) for x in (dense.a, dense.b, dense.out)]
    layouts = {name: (x.dtype, x.alignment) for name, x in p.given}
    is_sorted = isinstance(p, GatherProblem) and p.b_pool and p.b_pool.count <= dense.count
    sides = dense.n % 128, dense.k % 128, dense.m < 64
    return p.kind, orders, layouts, sides, is_sorted, getattr(p, "block_size", None)


def bf16(*shape):
    return gh.spec(shape, "bfloat16")


WEIGHTS, FUSED = bf16(128, 2880, 4096).mT, {"bias": gh.spec((128, 2880)), "activation": "gelu"}
LARGE = {
    "masked": gh.MaskedGemm(
        bf16(9, 4096, 1000),
        bf16(4096, 1000).mT,
        block_size=128,
        mask_a=gh.spec((5, 1, 32, 8), "bool"),
        mask_out=gh.spec((32, 32), "bool"),
    ),
    "gather, sorted": gh.GatherGemm(
        bf16(512, 1, 1, 4096), WEIGHTS, b_index=gh.spec((512, 8), "int64"), **FUSED
    ),
    "gather, unsorted": gh.GatherGemm(bf16(1, 4096), WEIGHTS, b_index=gh.spec((100,), "int32")),
    "gather, tall": gh.GatherGemm(
        gh.spec((7, 9, 500, 99)), gh.spec((99, 33)), a_index=gh.spec((50,), "int32")
    ),
    "grouped": gh.GroupedGemm(bf16(9000, 4096), WEIGHTS, gh.spec((129,), "int32"), **FUSED),
    "grouped, one token": gh.GroupedGemm(
        replace(bf16(1, 4096), alignment=2), WEIGHTS, gh.spec((129,), "int64"), out_dtype="float32"
    ),
    "segmented": gh.SegmentedGemm(bf16(9000, 4096).mT, bf16(9000, 777), gh.spec((64, 2), "int32")),
}


def first_use(candidate, op):
    problem = Operands(op, allow_specs=True).problem
    return self_test_fault(candidate.recipe(problem, CPU.target, {}), CPU), problem


@pytest.mark.parametrize("name", LARGE)
def test_a_self_test_has_the_users_variant_and_finds_a_fault(install, monkeypatch, name):
    install(Plugin([candidate := Recording()], interface_version=1))
    fault, problem = first_use(candidate, LARGE[name])
    assert fault == ""
    assert variant(candidate.last) == variant(problem)
    assert candidate.last.result.size < problem.result.size
    monkeypatch.setattr(dense, "_matmul", lose_the_last_k(dense._matmul))
    assert "elements are wrong" in first_use(candidate, LARGE[name])[0]


@settings(max_examples=100)
@given(sparse_products())
def test_every_op_has_a_self_test(op):
    assume(gh.run(op).size)
    assert first_use(Numpy(), op)[0] == ""
