"""Gathered arguments of fused functions, on the CPU."""

import json

import numpy as np
import pytest

import glasshost as gh
from glasshost.tuning.recorded import recorded

RANDOM = np.random.default_rng(0)
POOL, X = RANDOM.standard_normal((7, 3, 3)), RANDOM.standard_normal((5, 3))
INDEX = np.array([6, 0, 3, 3, 1])
on_each_candidate = pytest.mark.parametrize("candidate", ["cpu.numpy", "cpu.llvm"])


@gh.fuse(ndim=(2, 1, 0))
def apply(a, x, scale=2.0):
    return scale * scale * (a @ x)


@on_each_candidate
@pytest.mark.parametrize(
    "index",
    [INDEX, INDEX.astype("int32")[::-1], np.array(4), np.broadcast_to(2, 5), INDEX[:2, None]],
    ids=["int64", "reversed int32", "0-d", "repeated", "broadcast"],
)
def test_the_bits_are_those_of_the_gathered_copy(candidate, index):
    for pool, x in ((POOL, X), (POOL[::-1].mT, X[0])):
        ops = apply.op(gh.Take(pool, index), x), apply.op(pool[index], x)
        np.testing.assert_array_equal(*(gh.run(op, candidate=candidate) for op in ops))


def test_gathered_and_plain_calls_take_turns():
    difference = gh.fuse(lambda x, y: x - y, ndim=1)
    taken, index = gh.Take(X, INDEX % 5), INDEX % 5
    for _ in range(2):
        np.testing.assert_array_equal(difference(taken, X), X[index] - X)
        np.testing.assert_array_equal(difference(X, X), 0)
        np.testing.assert_array_equal(difference(X, y=taken), X - X[index])


@on_each_candidate
@pytest.mark.parametrize("bad", [7, -1, 2**32])
def test_a_plan_follows_its_index_and_a_bad_one_writes_nothing(candidate, bad):
    index, out = INDEX.copy(), np.zeros((5, 3))
    step = gh.plan(apply.op(gh.Take(POOL, index), X, out=out), candidate=candidate)
    index[4] = bad
    with pytest.raises(gh.OpError, match=f"^a_index: has {bad}; expected 0 to 6"):
        step()
    assert not out.any()
    index[4] = 5
    np.testing.assert_allclose(step(), apply(POOL[index], X))


@pytest.mark.parametrize(
    ("take", "words"),
    [
        (gh.Take(POOL, INDEX * 1.0), "a_index: has type float64; expected int32 or int64"),
        (gh.Take(POOL, INDEX > 0), "a_index: has type bool"),
        (gh.Take(POOL, [1, 2]), "a_index: expected a .* array; got list"),
        (gh.Take(POOL, None), "a_index: expected an array; got None"),
        (gh.Take(POOL, INDEX[:4]), r"batch dimensions \(4,\) do not broadcast"),
        (gh.Take(POOL[0], INDEX), "a: is a Take of an array with 2 axes; expected 3"),
        (gh.Take(POOL[None], INDEX), "a: is a Take of an array with 4 axes; expected 3"),
        (gh.Take(gh.Take(POOL, INDEX), INDEX), "a: expected a .* array; got Take"),
        (gh.Take(POOL[:0], INDEX), "a_index: is out of range, since a has no entries"),
    ],
)
def test_what_is_refused(take, words):
    with pytest.raises(gh.OpError, match=words):
        apply(take, X)


@pytest.mark.parametrize(
    ("function", "table", "index"),
    [
        (lambda table, i: table[i], X, np.zeros(4)),
        (lambda table, i: table[int(i)], X, np.zeros(4)),
        (lambda table, i: table[i], X, INDEX),
        (lambda table, i: table[i], np.zeros((33, 3)), np.zeros(4)),
    ],
    ids=["a traced index", "int of it", "an array of integers", "a long table"],
)
def test_indexing_inside_a_function_leads_to_take(function, table, index):
    with pytest.raises(gh.OpError, match=r"pass gh\.Take\(table, index\)"):
        gh.fuse(function, ndim=(2, 0))(table, index)


def test_an_empty_batch_may_have_an_empty_array():
    assert apply(gh.Take(POOL[:0], INDEX[:0]), X[0]).shape == (0, 3)


def test_out_may_not_be_a_gathered_array_even_as_another_argument():
    x, total = X.copy(), gh.fuse(lambda x, y: x + y, ndim=1)
    with pytest.raises(gh.OpError, match="out: shares memory with x"):
        total(gh.Take(x, INDEX % 5), x, out=x)
    np.testing.assert_array_equal(x, X)


def test_a_take_inside_a_trace_is_refused():
    with pytest.raises(gh.OpError, match=r"gh\.Take cannot be traced"):
        gh.fuse(lambda x: apply(gh.Take(POOL, INDEX), x), ndim=1)(X)


def test_a_parameter_may_have_an_indexs_name():
    total = gh.fuse(lambda x, x_index: x + x_index, ndim=1)
    np.testing.assert_array_equal(total(gh.Take(X, INDEX % 5), X), X[INDEX % 5] + X)
    with pytest.raises(gh.OpError, match="argument_1_index: has 6"):
        total(gh.Take(X, INDEX), X)


def test_a_recording_keeps_what_is_gathered_and_is_tuned(tmp_path, monkeypatch, table):
    monkeypatch.setenv("GLASSHOST_RECORD", str(path := tmp_path / "problems.jsonl"))
    gh.fuse(lambda a, x: x @ a, ndim=(2, 1))(gh.Take(POOL, INDEX), X)
    monkeypatch.delenv("GLASSHOST_RECORD")
    (operands,) = recorded(path)
    assert "gathered a" in str(operands.problem)
    (outcome,) = gh.tune(operands.op, device="cpu").outcomes
    assert outcome.microseconds
    assert not outcome.rejected

    entry = json.loads(path.read_text())
    entry["arguments"]["the function"]["gathered"] = [2]
    path.write_text(json.dumps(entry))
    with pytest.raises(gh.OpError, match="expected the places of arrays"):
        recorded(path)
