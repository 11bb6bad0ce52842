"""First uses on a real card, as if it had no receipt. A kernel that is switched off warns."""

from itertools import product

import numpy as np
import pytest

import glasshost as gh
from glasshost.arrays.device_array import empty
from glasshost.dispatch import find_device, forget_decisions, trust
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.preparing import prepare
from glasshost.dispatch.selector import Selector
from glasshost.plugin import Candidate, Kernel, Launch, Plugin, Recipe, Value
from glasshost.testing.helpers import paged_spec, typical_attention, typical_family
from glasshost.verify import real_size

LIBRARY = "nvidia.cublaslt"


@pytest.fixture(autouse=True)
def tested(monkeypatch, tmp_path):
    """The problems that are tested at their real size, on a card of which nothing is known."""
    problems, sound = [], real_size.real_size_fault

    def spy(op, recipe, *rest):
        problems.append(recipe.problem)
        return sound(op, recipe, *rest)

    monkeypatch.setenv("GLASSHOST_CACHE", str(tmp_path))
    monkeypatch.setattr(real_size, "real_size_fault", spy)
    monkeypatch.setattr(trust, "has_receipt", lambda *_: False)
    monkeypatch.setattr(trust, "_records", type(trust._records)())
    forget_decisions()
    yield problems
    forget_decisions()


def first_use(op, candidate=None):
    """All that comes before an op's first launch."""
    problem = Operands(op, allow_specs=True).problem
    return prepare(lambda: op, problem, find_device("cuda:0"), Selector.parse(candidate), 0)[2]


def halves(*shape):
    return gh.spec(shape, "bfloat16")


def mx(*shape, format="e4m3"):
    *rest, k = shape
    codes = gh.spec((*rest, k // 2 if format == "e2m1" else k), "uint8")
    return codes, gh.spec((*rest, k // 32), "uint8"), format


def weights(*shape, format="e4m3"):
    codes, scales, _ = mx(*shape, format=format)
    return gh.Dequantize(codes.mT, scales.mT, format)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "sides",
    [(1, 4096, 4096), (24, 14336, 4096), (4096, 4096, 4096), (999, 1001, 513), (64, 64, 65536)],
)
def test_the_library_passes_at_real_sizes(tested, sides, dtype):
    m, n, k = sides
    a, b, bias = (gh.spec(shape, dtype) for shape in ((m, k), (n, k), (n,)))
    for more in ({}, {"bias": bias, "activation": "gelu_tanh"}, {"c": bias, "alpha": 2}):
        tested.clear()
        runner = first_use(gh.Gemm(a, b.mT, **more), LIBRARY)
        assert [x.k for x in tested] == [k]
        assert runner.algorithms
        assert all(runner.algorithms)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_the_library_passes_on_mx_operands(tested, precision):
    with gh.options(precision=precision):
        for a in (halves(2048, 4096), gh.Dequantize(*mx(2048, 4096))):
            first_use(gh.Gemm(a, weights(4096, 4096)), f"{LIBRARY}_mx")
    assert len(tested) == 2


def test_a_loop_over_new_sizes_is_tested_only_for_new_algorithms(tested):
    ops = [gh.Gemm(halves(m, 4096), halves(4096, 4096).mT) for m in range(2, 514)]
    algorithms = {tuple(first_use(op, LIBRARY).algorithms) for op in ops}
    assert 1 < len(tested) == len(algorithms) < len(ops) // 2


OTHERS = [
    gh.Gemv(halves(4096, 4096), halves(4096)),
    gh.Gemm(gh.spec((100_000, 6, 6)), gh.spec((100_000, 6, 6))),
    gh.Gemm(halves(4, 4096), weights(14336, 4096, format="e2m1")),
    gh.GroupedGemm(halves(4096, 2048), weights(8, 2048, 2048), gh.spec((9,), "int32")),
    gh.Quantize(halves(4096, 4096), "e2m1"),
    gh.Dequantize(*mx(4096, 4096)),
    gh.Attention(*[halves(2, 16, 2048, 64)] * 3, layout="bhld", causal=True, window=500),
    gh.Attention(*[halves(2, 999, 16, 128)] * 3, layout="blhd", mask=halves(999, 999)),
    paged_spec(64, 1, 32768, dtype="float16", softcap=30.0, sinks=gh.spec((32,))),
]


@pytest.mark.parametrize(
    ("op", "candidate"),
    [*typical_family("nvidia"), *typical_attention("nvidia"), *product(OTHERS, ["nvidia"])],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_our_kernels_pass_at_real_sizes(tested, monkeypatch, op, candidate):
    monkeypatch.setattr("glasshost.verify.self_test.self_test_fault", lambda *_: None)
    first_use(op, candidate)
    assert len(tested) == 1


def test_a_wrong_kernel_that_refuses_its_self_test_gets_no_users_data(install):
    source = 'extern "C" __global__ void seven(float* out) { out[threadIdx.x] = 7; }'

    class Wrong(Candidate):
        name, platform = "wrong.deep", "cuda"
        ops, features = frozenset({"gemm"}), frozenset({"float32"})

        def priority(self, problem, target):
            return 1 if problem.k >= 4096 else "takes deep products only"

        def recipe(self, problem, target, settings):
            launch = Launch(Kernel("seven", source), 1, problem.result.size, (Value("out"),))
            return Recipe(self.name, problem, (launch,))

    install(Plugin([Wrong()], interface_version=1))
    op = gh.Gemm(np.ones((2, 4096), "float32"), np.ones((4096, 2), "float32"))
    with pytest.warns(RuntimeWarning, match=r"wrong\.deep is switched off"):
        assert (gh.run(op, device="cuda:0") == 4096).all()


def test_with_no_room_for_the_test_the_library_waits_until_there_is(torch):
    first_use(gh.Gemm(halves(256, 256), halves(256, 256)), LIBRARY)
    large = gh.Gemm(halves(16384, 16384), halves(16384, 16384))
    ballast = gh.spec((torch.cuda.mem_get_info()[0] - (1 << 30),), "uint8")
    ballast = empty(find_device("cuda:0"), ballast)
    with pytest.warns(RuntimeWarning, match="no room"), pytest.raises(gh.UnsupportedError):
        first_use(large, LIBRARY)
    del ballast
    assert all(first_use(large, LIBRARY).algorithms)


def test_a_graph_is_captured_after_a_warm_up(torch, tested):
    a = torch.ones(2048, 2048, device="cuda", dtype=torch.float16)
    gh.run(gh.Gemm(a, a), candidate=LIBRARY)
    forget_decisions()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gh.run(gh.Gemm(a, a), candidate=LIBRARY)
        with pytest.raises(gh.DeviceError, match="warm up first"):
            gh.run(gh.Gemm(a[:3], a), candidate=LIBRARY)
    graph.replay()
    assert (result == 2048).all()
    assert len(tested) == 1
