"""The first-use tests and the tuner's checks, with the CPU's code standing in for kernels."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import glasshost as gh
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device
from glasshost.dispatch.operands import Operands
from glasshost.ops.fuse.cases import functions
from glasshost.ops.linalg.primitives import PRIMITIVES
from glasshost.plugin import Plugin, Runner
from glasshost.testing.helpers import launches_for
from glasshost.tuning.jobs import Job
from glasshost.verify.real_size import real_size_fault
from glasshost.verify.self_test import self_test_fault

CPU, N = find_device("cpu"), 3001


def batch(*sides, dtype="float32"):
    return gh.spec((N, *sides), dtype)


@gh.fuse(ndim=2)
def far_from_one(a):
    return np.linalg.cholesky(a - 5000 * np.eye(3))


def kalman(h):
    square = batch(6, 6)
    return functions.kalman.op(batch(6), square, square, square, h, batch(3, 3), batch(3))


OPS = {
    "cholesky": gh.Cholesky(batch(5, 5), upper=True, info=batch(dtype="int32")),
    "cholesky, one alone": gh.Cholesky(gh.spec((20, 20), "float64")),
    "solve": gh.Solve(batch(4, 4).mT, batch(4, 2)),
    "solve, one matrix for all": gh.Solve(gh.spec((4, 4)), batch(4, 1)),
    "solve, one vector for all": gh.Solve(batch(4, 4), gh.spec((4,)), assume_a="pos"),
    "solve, broadcast": gh.Solve(gh.spec((50, 1, 3, 3)), gh.spec((70, 3, 2)), assume_a="upper"),
    "inv, batch innermost": gh.Inv(gh.spec((N, 3, 3), "float32", (1, 3 * N, N))),
    "inv, reversed with gaps": gh.Inv(gh.spec((N, 3, 3), "float64", (-40, 8, -2))),
    "slogdet, misaligned": gh.Slogdet(replace(batch(3, 3), alignment=4)),
    "eigh": gh.Eigh(batch(3, 3, dtype="float64")),
    "svd": gh.Svd(gh.spec((7, 9, 11, 2, 5))),
    "qr": gh.Qr(gh.spec((N, 6, 3), "float32", (64, 8, 1))),
    "kalman": kalman(batch(3, 6)),
    "kalman, one H for all": kalman(gh.spec((3, 6))),
    "numbers": functions.leapfrog.op(batch(3), batch(3), batch(), 0.0, 1.0),
    "truth values": functions.gate.op(batch(3, 3), batch(3)),
    "decompositions": functions.decompositions.op(batch(5, 3)),
    "gathered": functions.skin.op(
        batch(3), batch(4), *[gh.Take(gh.spec((2, 3, 4)), gh.spec((N,), "int32", (4,)))] * 4
    ),
    "gathered, broadcast": functions.edge_error.op(
        gh.Take(gh.spec((900, 3, 3), "float32", (1, 900, 2700)), gh.spec((50, 1), "int64")),
        gh.Take(gh.spec((1, 3, 3)), gh.spec((70,), "int32")),
        gh.spec((3, 3)),
        gh.Take(gh.spec((9,)), gh.spec((), "int64")),
    ),
}


@dataclass
class Spoiling:
    """A last step, which is handed the last result that is real."""

    spoil: object

    def prepare(self, device, frame):
        name, layout = [x for x in frame.problem.outputs.items() if "float" in x[1].dtype][-1]
        return lambda values, stream: self.spoil(layout.view(values[frame.index(name)]))


class StandIn(Numpy):
    name = "stand.in"

    def __init__(self, spoil):
        self.spoil, self.problems = spoil, []

    def recipe(self, problem, target, settings):
        self.problems.append(problem)
        recipe = super().recipe(problem, target, settings)
        return replace(recipe, steps=(*recipe.steps, Spoiling(self.spoil)))


def nothing(result):
    pass


def slip(result):
    result *= 1 + 2**-9


def recipe_of(op, candidate):
    return candidate.recipe(Operands(op, allow_specs=True).problem, CPU.target, {})


@pytest.fixture
def small_fault(install):
    def test(op, spoil=nothing):
        install(Plugin([candidate := StandIn(spoil)], interface_version=1))
        test.problems = candidate.problems
        return self_test_fault(recipe_of(op, candidate), CPU)

    return test


def fault_at_real_size(op, spoil=nothing):
    recipe = replace(recipe_of(op, StandIn(spoil)), candidate="cpu.numpy")
    return real_size_fault(op, recipe, Runner(recipe, CPU, 0), CPU)


@pytest.mark.parametrize("name", OPS)
def test_right_results_pass_on_the_users_own_kernel(small_fault, name):
    def kernels(problem):
        op = OPS[name].replacing(problem.layouts)
        return [x.kernel for x in launches_for(op, "sm_90", "nvidia")]

    assert small_fault(OPS[name]) == ""
    user, *_, tested = small_fault.problems
    assert tested.count < 200
    assert kernels(tested) == kernels(user) != []
    assert fault_at_real_size(OPS[name]) == ""


@pytest.mark.parametrize("name", OPS)
def test_a_slip_is_found(small_fault, name):
    assert small_fault(OPS[name], slip)
    assert "in a sample of" in fault_at_real_size(OPS[name], slip)


@pytest.mark.parametrize("name", ["cholesky", "solve", "solve, one matrix for all", "truth values"])
def test_a_failure_that_is_hidden_is_found(small_fault, name):
    assert small_fault(OPS[name], lambda x: np.nan_to_num(x, copy=False))


@pytest.mark.parametrize("name", ["solve", "solve, one matrix for all"])
def test_the_first_use_meets_a_matrix_that_needs_pivoting(small_fault, monkeypatch, name):
    right, needs = PRIMITIVES["solve_gen"], []

    def evaluate(a, *rest):
        needs.append(abs(a[..., 0]).argmax(-1).any())
        return right.evaluate(a, *rest)

    monkeypatch.setitem(PRIMITIVES, "solve_gen", right._replace(evaluate=evaluate))
    assert small_fault(OPS[name]) == ""
    assert any(needs)


@pytest.mark.parametrize("spoil", [nothing, slip])
def test_a_function_whose_domain_is_far_from_one_is_tested_in_it(small_fault, spoil):
    assert bool(small_fault(far_from_one.op(batch(3, 3)), spoil)) == (spoil is slip)


@pytest.mark.parametrize("name", ["solve", "kalman"])
def test_a_wrong_last_problem_is_found_at_the_real_size(name):
    assert "in a sample of" in fault_at_real_size(OPS[name], lambda x: np.copyto(x[-1], x[-2]))


def test_a_problem_that_is_not_written_is_found_though_it_is_in_no_sample():
    fault = fault_at_real_size(OPS["solve"], lambda x: x.view("int32")[1000].fill(-1))
    assert "8 elements of out were not written" in fault


def test_the_tuner_cuts_a_long_batch_but_no_shared_operand():
    op = gh.Solve(gh.spec((8, 8)), gh.spec((10**8, 8, 8)))
    job = Job.of(Operands(op, allow_specs=True), CPU)
    assert job.op.a == op.a
    assert job.op.b.nbytes + job.op.out.nbytes == 256 << 20


@pytest.mark.parametrize("name", ["cholesky", "svd", "kalman"])
def test_the_tuner_keeps_a_right_candidate_and_no_wrong_one(install, table, monkeypatch, name):
    monkeypatch.setattr(CPU, "cache_bytes", 4096)
    install(Plugin([StandIn(slip)], interface_version=1))
    (outcome,) = gh.tune(OPS[name], device="cpu").outcomes
    assert outcome.winner in outcome.microseconds.keys() == {"cpu.llvm", "cpu.numpy"}
    assert outcome.rejected["stand.in"].startswith("wrong: in a sample of")
