"""The cases and self-tests of quantised weights can fail, and mimic the user's problem."""

from dataclasses import replace
from functools import partial, partialmethod

import numpy as np
import pytest

import glasshost as gh
from glasshost import verify
from glasshost.arrays.dtypes import numpy_dtype
from glasshost.cpu.candidate import Numpy
from glasshost.dispatch import find_device
from glasshost.dispatch.operands import Operands
from glasshost.ops.quantize import cpu as mx
from glasshost.plugin import Plugin, ScalingProblem
from glasshost.verify.buffers import Buffers
from glasshost.verify.inputs import inputs_of
from glasshost.verify.oracle import Mismatch, round_to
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


def by_block(*shape, format="uint4", dtype="int32", block=(128, 1), scales="float16", **options):
    """As `stored`. An option that names a type is an array of that type."""
    *batch, n, k = shape
    items = k // gh.spec((), dtype).itemsize // (2 if format in ("uint4", "e2m1") else 1)
    blocks = (*batch, -(-n // block[1]), -(-k // block[0]))
    for name, x in options.items():
        if isinstance(x, str):
            options[name] = gh.spec(batch, x) if name == "factor" else gh.spec(blocks, x).mT
    arrays = gh.spec((*batch, n, items), dtype).mT, gh.spec(blocks, scales).mT
    return gh.Dequantize(*arrays, format, block=block, axis=-2, **options)


FP8 = {"format": "e4m3", "dtype": "float8_e4m3fn", "block": (128, 128), "scales": "float32"}
NVFP4 = {"format": "e2m1", "dtype": "uint8", "block": (16, 1), "scales": "float8_e4m3fn"}
ROWS = gh.Dequantize(gh.spec((300, 2880), "uint8"), gh.spec((300, 23)), "e4m3", block=(1, 128))
OPS |= {
    "quantize by block": gh.Quantize(X, "e4m3", block=(128, 128)),
    "dequantize by block": by_block(3, 300, 2880, zeros="uint8", factor="float32"),
    "number zeros": gh.Gemm(X, by_block(1000, 2880, zeros=8)),
    "long groups": gh.Gemm(X, by_block(200, 2880, block=(1024, 1), zeros=0.5, biases="bfloat16")),
    "FP8 on both sides": gh.Gemm(ROWS, by_block(1000, 2880, **FP8)),
    "gemv": gh.Gemv(ROWS, gh.spec((2880,), "float16")),
    "grouped NVFP4": gh.GroupedGemm(X, by_block(32, 200, 2880, **NVFP4, factor="float32"), INDEX),
    "grouped words": gh.GroupedGemm(X, by_block(32, 40, 2880, zeros="int32"), INDEX),
    "gather int8": gh.GatherGemm(
        gh.spec((33, 1, 2880)), by_block(8, 200, 2880, format="int8", factor=3), b_index=INDEX
    ),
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
    values = mx.EncodedArray.values

    def read(x, *rest):
        return values(replace(x, parts={**x.parts, "scales": x.parts["scales"][..., ::-1]}), *rest)

    def write(quantize, *arguments):
        codes, scales = quantize(*arguments)
        return codes, np.roll(scales, 1, -1)

    monkeypatch.setattr(mx.EncodedArray, "values", read)
    for name in ("quantize", "quantize_blocks"):
        monkeypatch.setattr(mx, name, partial(write, getattr(mx, name)))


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


def test_blocks_too_large_for_a_self_test_are_left_to_the_real_size(install):
    install(Plugin([candidate := Recording()], interface_version=1))
    op = gh.Gemm(gh.spec((4, 8192)), by_block(8, 8192, block=(4096, 1)))
    problem = Operands(op, allow_specs=True).problem
    assert self_test_fault(candidate.recipe(problem, CPU.target, {}), CPU) is None


def check_samples(name):
    """As the tuner and the test at the real size do."""
    op = OPS[name]
    problem = Operands(op, allow_specs=True).problem
    op = op.replacing({x: problem.outputs[x] for x in op.results})
    op = inputs_of(op).with_telling_scalars(op, problem)
    buffers = Buffers(op, problem, CPU, is_even=False)
    placed, results = buffers.poisoned()
    gh.run(placed)
    buffers.check(results)


@pytest.mark.parametrize("name", [x for x in OPS if x != "materialised"])
def test_samples_pass_right_results_and_find_misplaced_scales(name, request):
    check_samples(name)
    request.getfixturevalue("misplaced_scales")
    with pytest.raises(Mismatch, match="are wrong"):
        check_samples(name)


def failures(monkeypatch, change, *words):
    """Of the small products with those words in their names, if weights are decoded by `change`."""
    monkeypatch.setattr(mx.EncodedArray, "values", partialmethod(change, mx.EncodedArray.values))
    only = [x for x in verify.cases(huge=False) if all(word in x.name for word in words)]
    assert only
    return verify.check("cpu", candidate="cpu.numpy", only=only).tallies["cpu.numpy"].failed


def rounded(x, dtype="bfloat16"):
    return round_to(x.astype("float64"), numpy_dtype(dtype)).astype(x.dtype)


def test_the_suite_lets_weights_be_rounded_once(monkeypatch):
    def once(x, values, *rest):
        return rounded(values(x, *rest))

    assert not failures(monkeypatch, once, "quantized", "bfloat16 by")


def test_the_suite_finds_scales_that_are_rounded_first(monkeypatch):
    def twice(x, values, *rest):
        coarse = replace(x, parts={**x.parts, "scales": rounded(x.parts["scales"])})
        return rounded(values(coarse, *rest))

    assert failures(monkeypatch, twice, "bfloat16 by block FP8")


@pytest.mark.parametrize("kind", ["mx weights outside", "quantized weights outside"])
def test_the_suite_finds_weights_that_are_rounded_to_float16(monkeypatch, kind):
    assert failures(
        monkeypatch, lambda x, values, *rest: rounded(values(x, *rest), "float16"), kind
    )


@pytest.mark.parametrize("part", ["zeros", "biases", "factor"])
def test_the_suite_finds_a_part_that_is_ignored(monkeypatch, part):
    def without(x, values, *rest):
        kept = ({k: v for k, v in each.items() if k != part} for each in (x.parts, x.numbers))
        return values(mx.EncodedArray(x.encoding, *kept), *rest)

    assert failures(monkeypatch, without, "quantized", "float16 by")
