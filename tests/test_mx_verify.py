"""MX's conformance cases and self-tests can fail, and mimic the user's problem."""

from dataclasses import replace

import numpy as np
import pytest

import glasshost as gh
from glasshost import verify
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device
from glasshost.dispatch.operands import Operands
from glasshost.ops.quantize import cpu as mx
from glasshost.plugin import Plugin, ScalingProblem
from glasshost.verify.self_test import self_test_fault

CPU = find_device("cpu")


def stored(*shape, format="e2m1", dtype="uint8", **options):
    """Checkpoint weights `[..., N, K]`, as a product takes them."""
    *rest, k = shape
    items = k // gh.spec((), dtype).itemsize // (2 if format == "e2m1" else 1)
    elements, scales = gh.spec((*rest, items), dtype), gh.spec((*rest, k // 32), "uint8")
    return gh.Dequantize(elements.mT, scales.mT, format, **options)


X, INDEX = gh.spec((300, 2880), "bfloat16"), gh.spec((33,), "int32")
A = gh.Dequantize(gh.spec((9, 40, 2880), "float8_e4m3fnuz"), gh.spec((9, 40, 90), "uint8"))
OPS = {
    "quantize": gh.Quantize(X, "e2m1", rounding="rceil"),
    "quantize columns": gh.Quantize(gh.spec((5, 4096, 300)), "e4m3", axis=1),
    "dequantize": A,
    "dequantize words": stored(300, 2880, dtype="uint32", out_dtype="float16"),
    "gemm": gh.Gemm(X, stored(1000, 2880), bias=gh.spec((1000,)), activation="gelu"),
    "both, batched": gh.Gemm(A, stored(24, 2880, format="e5m2", dtype="uint32")),
    "materialised": gh.Gemm(X, stored(200, 2880, out=gh.spec((200, 2880), "float16").mT)),
    "grouped": gh.GroupedGemm(X, stored(32, 200, 2880), INDEX, bias=gh.spec((32, 200))),
    "gather": gh.GatherGemm(gh.spec((33, 1, 2880)), stored(8, 200, 2880), b_index=INDEX),
}


class Recording(Numpy):
    name = "recording.mx"

    def priority(self, problem, target):
        return 99

    def recipe(self, problem, target, settings):
        self.last = problem
        return super().recipe(problem, target, settings)


def variant(p):
    """What a kernel might be compiled for."""
    encoded = [p.encoded] if isinstance(p, ScalingProblem) else getattr(p, "product", p).encoded
    parts = [(x.column_major, x.line_alignment) for each in encoded for x in each.parts]
    return p.kind, p.dtypes, parts, [variant(x) for x in getattr(p, "expansions", ())]


@pytest.fixture
def first_use(install):
    install(Plugin([candidate := Recording()], interface_version=1))

    def test(name):
        user = Operands(OPS[name], allow_specs=True).problem
        return self_test_fault(candidate.recipe(user, CPU.target, {}), CPU), user, candidate.last

    return test


@pytest.fixture
def misplaced_scales(monkeypatch):
    values, quantize = mx.EncodedArray.values, mx.quantize

    def read(x, *rest):
        return values(replace(x, parts={**x.parts, "scales": x.parts["scales"][..., ::-1]}), *rest)

    def write(*arguments):
        codes, scales = quantize(*arguments)
        return codes, np.roll(scales, 1, -1)

    monkeypatch.setattr(mx.EncodedArray, "values", read)
    monkeypatch.setattr(mx, "quantize", write)


@pytest.mark.parametrize("name", OPS)
def test_a_self_test_is_of_the_users_variant(first_use, name):
    fault, user, self_test = first_use(name)
    assert fault == ""
    assert variant(self_test) == variant(user)


@pytest.mark.parametrize("name", OPS)
def test_a_self_test_finds_misplaced_scales(first_use, misplaced_scales, name):
    assert "are wrong" in first_use(name)[0]


@pytest.mark.parametrize("op", ["quantize", "dequantize", "gemm", "grouped_gemm", "gather_gemm"])
def test_the_suite_finds_misplaced_scales(misplaced_scales, op):
    only = [x for x in verify.cases(huge=False) if x.name.startswith("mx ") and x.op == op]
    failed = verify.check("cpu", candidate="cpu", only=only).tallies["cpu.numpy"].failed
    assert failed
    assert all(why.startswith("Mismatch") for why in failed.values())
