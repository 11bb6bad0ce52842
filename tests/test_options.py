import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glasshost as gh
from glasshost.dispatch.settings import current_numerics

A = np.ones((2, 2), np.float32)


def test_none_inherits_from_the_context_then_the_environment(monkeypatch):
    assert current_numerics() == ("exact", False)
    monkeypatch.setenv("GLASSHOST_PRECISION", "fast")
    with gh.options(batch_invariant=True):
        with gh.options(checked=True, tuning=False):
            assert current_numerics() == ("fast", True)
        with gh.options(precision="exact", batch_invariant=False):
            assert current_numerics() == ("exact", False)
    assert current_numerics() == ("fast", False)


def test_options_are_local_to_the_thread_and_the_task():
    async def task(precision):
        with gh.options(precision=precision):
            await asyncio.sleep(0)
            return current_numerics().precision

    async def both():
        return await asyncio.gather(task("fast"), task("exact"))

    assert asyncio.run(both()) == ["fast", "exact"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with gh.options(precision="fast"):
            assert pool.submit(current_numerics).result().precision == "exact"


def test_a_cached_call_does_not_outlive_a_change_of_options(monkeypatch):
    def run():
        return gh.run(gh.Gemm(A, A), candidate="cpu:algorithm=matmul")

    run()
    with gh.options(batch_invariant=True), pytest.raises(gh.UnsupportedError):
        run()
    monkeypatch.setenv("GLASSHOST_BATCH_INVARIANT", "1")
    with pytest.raises(gh.UnsupportedError):
        run()


@pytest.mark.parametrize("name", ["precision", "batch_invariant", "checked", "tuning"])
def test_a_bad_option_is_named(name):
    with pytest.raises(gh.OpError, match=name), gh.options(**{name: 7}):
        pass


@pytest.mark.parametrize(
    "name", ["GLASSHOST_PRECISION", "GLASSHOST_BATCH_INVARIANT", "GLASSHOST_CHECKED"]
)
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(gh.OpError, match=name):
        gh.run(gh.Gemm(A, A))
