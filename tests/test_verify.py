"""The conformance suite can fail: each kind of wrong candidate is caught."""

import ctypes
import itertools
import multiprocessing
import re
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glasshost import verify
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device, forget_decisions
from glasshost.dispatch.call import Call
from glasshost.plugin import Plugin, Recipe
from glasshost.verify.oracle import round_to
from glasshost.verify.processes import check_in_processes
from glasshost.verify.suite import Report, Tally

CALLS = itertools.count()


def skip_last_element(launch, out, a):
    kept = out.flat[-1]
    launch()
    out.flat[-1] = kept


def write_past_the_end(launch, out, a):
    launch()
    if np.isnan(np.frombuffer(ctypes.string_at(out.ctypes.data - 4, 4), np.float32)):  # A guard.
        ctypes.memset(out.ctypes.data + out.nbytes, 1, 1)


def scribble_on_an_input(launch, out, a):
    launch()
    a.flat[0] += 1


def use_tf32(launch, out, a):
    exact = a.copy()
    a.view(np.uint32)[...] &= 0xFFFFE000
    launch()
    a[...] = exact


def vary_between_calls(launch, out, a):
    launch()
    if next(CALLS) % 2:
        out.flat[0] = np.nextafter(out.flat[0], np.float32(0))


class Faulty(Numpy):
    name = "faulty.gemm"

    def __init__(self, fault):
        self.fault = fault

    def recipe(self, problem, target, settings):
        (sound,) = super().recipe(problem, target, settings).steps
        fault = self.fault

        class Step:
            def prepare(self, device, frame):
                launch = sound.prepare(device, frame)
                return lambda values, stream: fault(
                    lambda: launch(values, stream),
                    problem.result.view(values[frame.index("out")]),
                    problem.a.layout(problem.batch).view(values[frame.index("a")]),
                )

        return Recipe(self.name, problem, (Step(),))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (skip_last_element, "element|other bits"),
        (write_past_the_end, "outside the result"),
        (scribble_on_an_input, "outside the result"),
        (use_tf32, "elements are wrong"),
        (vary_between_calls, "other bits"),
    ],
)
def test_a_faulty_candidate_fails(install, fault, message):
    install(Plugin([Faulty(fault)], interface_version=1))
    only = [case for case in verify.cases() if case.name == "sums: gemm 65x66x67 float32"]
    report = verify.check("cpu", candidate="faulty", only=only)
    (reason,) = report.tallies["faulty.gemm"].failed.values()
    assert re.search(message, reason)
    assert not report.ok


def test_checking_nothing_is_not_a_pass():
    assert not verify.check("cpu", candidate="cpu:algorithm=none", only=verify.cases()[:3]).ok


def test_a_second_rounding_is_a_mismatch():
    a, bias = (np.array(x, ml_dtypes.bfloat16) for x in ([[256, 1]], [1]))
    expected = verify.reference(gh.Gemm(a, np.ones((2, 1), a.dtype), bias=bias))
    verify.compare(np.array([[258]], a.dtype), expected)
    with pytest.raises(verify.Mismatch):
        verify.compare(np.array([[256]], a.dtype), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_oracle_rounds_as_numpy_does(dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32) & 0xFFFFF000
    with np.errstate(all="ignore"):
        values = bits.view(np.float32)
        np.testing.assert_array_equal(
            round_to(values.astype(float), dtype), values.astype(dtype).astype(float)
        )


def test_case_names_are_unique():
    names = [case.name for case in verify.cases()]
    assert len(names) == len(set(names))


def test_a_guard_that_cached_calls_skip_is_caught(monkeypatch):
    sound = Call.__init__

    def without_guard(call, *arguments):
        sound(call, *arguments)
        call.guard = SimpleNamespace(check=lambda addresses: None)

    only = [case for case in verify.cases() if case.name == "out that overlaps"]
    monkeypatch.setattr(Call, "__init__", without_guard)
    forget_decisions()
    try:
        assert not verify.check("cpu", only=only).ok
    finally:
        forget_decisions()


def test_a_sum_of_reports_loses_no_failure():
    def report(tally, skipped):
        return Report("cpu", "", "", "numpy", 3, {"cpu.numpy": tally}, skipped)

    total = report(Tally(passed=2, refused=1), {})
    total.add(report(Tally(refused=1, failed={"wide": "wrong"}), {"reversed": "no such strides"}))
    assert total.tallies == {"cpu.numpy": Tally(2, 2, {"wide": "wrong"})}
    assert (total.cases, total.skipped, total.ok) == (6, {"reversed": "no such strides"}, False)
    with pytest.raises(gh.Error, match="source changed"):
        total.add(replace(total, sources={"cpu.numpy": "edited"}))


def test_a_process_that_dies_is_an_error():
    def kill_the_workers():
        for worker in multiprocessing.active_children():
            worker.kill()

    given = {"candidate": None, "arrays": "numpy", "only": verify.cases(huge=False)}
    with pytest.raises(gh.Error, match="a process died"):
        check_in_processes(1, find_device("cpu"), progress=kill_the_workers, **given)


def test_workers_end_with_a_killed_parent():
    program = """
import os, signal
from glasshost import dispatch, verify
from glasshost.verify.processes import check_in_processes
check_in_processes(
    2, dispatch.find_device("cpu"), candidate=None, arrays="numpy", only=verify.cases(huge=False),
    progress=lambda: os.kill(os.getpid(), signal.SIGKILL),
)
"""
    # A worker that stayed would hold the pipes open.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert ended.returncode == -signal.SIGKILL
