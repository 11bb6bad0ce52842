import gc
import weakref

import numpy as np
import pytest
import torch

import glasshost as gh


def test_making_a_plan_changes_nothing_and_each_call_runs_it_in_order():
    f, p, t = 2 * np.eye(2), np.eye(2), np.zeros((2, 2))
    step = gh.plan(gh.Gemm(f, p, out=t), gh.Gemm(t, f.T, c=np.ones((2, 2)), out=p))
    assert not t.any()
    assert step() is p
    np.testing.assert_array_equal(p, [[5, 1], [1, 5]])
    np.testing.assert_array_equal(step(), [[21, 5], [5, 21]])


def test_an_op_without_out_reuses_one_buffer_and_sees_new_values():
    a = np.ones((2, 2))
    step = gh.plan(gh.Gemm(a, a))
    first = step()
    a *= 2
    assert step() is first
    assert (first == 8).all()


def test_a_plan_fixes_scalars_and_keeps_its_arrays_alive():
    op = gh.Gemm(np.ones((300, 300)), np.ones((300, 300)), alpha=2)
    step = gh.plan(op)
    op.a = op.b = None
    op.alpha = 5
    gc.collect()
    clutter = [np.zeros((300, 300)) for _ in range(4)]
    assert (step() == 600).all()
    assert not any(x.any() for x in clutter)


def test_a_plan_lets_go_of_the_memory_that_a_tensor_has_left():
    a, out = torch.ones(4, 4), torch.empty(4, 4)
    step, old = gh.plan(gh.Gemm(a, a, out=out)), weakref.ref(a.untyped_storage())
    a.data = torch.ones(4, 4)
    assert old() is not None
    step()
    assert old() is None


def test_an_empty_plan_is_an_error():
    with pytest.raises(gh.OpError, match="at least one op"):
        gh.plan()


def grow_and_shrink(tensor):
    tensor.resize_(4096, 64).resize_(64, 64)


def assign_data(tensor):
    tensor.data = tensor.clone()


def free_and_refill(tensor):
    """As FSDP does between uses."""
    values, storage = tensor.clone(), tensor.untyped_storage()
    storage.resize_(0)
    taken = torch.zeros(64, 64)
    storage.resize_(values.nbytes)
    tensor.copy_(values)
    return taken


MOVES = [
    torch.Tensor.share_memory_,
    grow_and_shrink,
    assign_data,
    lambda tensor: tensor.set_(tensor.clone()),
    free_and_refill,
    lambda tensor: torch.utils.swap_tensors(tensor, tensor.clone()),
]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("which", ["a", "t", "result"])
def test_a_plan_follows_a_tensor_that_moves(move, which):
    x = {"a": torch.ones(64, 64), "t": torch.zeros(64, 64)}
    step = gh.plan(gh.Gemm(x["a"], x["a"], out=x["t"]), gh.Gemm(x["t"], x["a"]))
    x["result"] = step()
    _kept = move(x[which])
    x["a"].fill_(2)
    clutter = [torch.zeros(64, 64) for _ in range(32)]
    assert step() is x["result"]
    assert (x["t"] == 256).all()
    assert (x["result"] == 32768).all()
    assert not any(each.any() for each in clutter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.resize_(4, 8), "shape changed"),
        (torch.Tensor.t_, "strides changed"),
        (lambda x: setattr(x, "data", x.half()), "type changed"),
        (lambda x: x.set_(torch.ones(65)[1:].view(8, 8)), "alignment changed"),
        (lambda x: x.untyped_storage().resize_(0), "no memory"),
        (lambda x: x.untyped_storage().resize_(16), "storage has shrunk"),
        (torch.Tensor.requires_grad_, "needs a gradient"),
    ],
)
def test_a_plan_refuses_any_other_change_before_it_writes(change, message):
    a, b, t = torch.ones(8, 8), torch.ones(8, 8), torch.zeros(8, 8)
    step = gh.plan(gh.Gemm(a, a, out=t), gh.Gemm(t, b))
    change(b)
    for _ in range(2):
        with pytest.raises(gh.OpError, match=f"^b: .*{message}"):
            step()
    assert not t.any()


def test_a_tensor_may_not_move_onto_the_result():
    a, out = torch.ones(8, 8), torch.zeros(8, 8)
    step = gh.plan(gh.Gemm(a, a, out=out))
    a.data = out
    with pytest.raises(gh.OpError, match="out: shares memory with a"):
        step()


def test_numpy_arrays_move_and_freeze_too():
    a, out = np.ones((64, 64)), np.zeros((64, 64))
    step = gh.plan(gh.Gemm(a, a, out=out))
    for shape in ((4096, 64), (64, 64)):
        out.resize(shape, refcheck=False)
    assert (step() == 64).all()
    out.flags.writeable = False
    with pytest.raises(gh.OpError, match="out: is read-only"):
        step()


def test_a_dlpack_producer_is_asked_again():
    class Producer:
        array = np.ones((4, 4))

        def __getattr__(self, name):
            return getattr(self.array, name)

    a = Producer()
    step = gh.plan(gh.Gemm(np.ones((4, 4)), a))
    assert (step() == 4).all()
    a.array = np.full((4, 4), 2.0)
    assert (step() == 8).all()
