"""MI200's and RDNA3's matrix units: what the checks allow them, and what they do not."""

from contextlib import contextmanager
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glass_amd.architectures import typical_target
from glass_amd.testing import fake_hipblaslt, mock_device
from glass_amd.testing.matrix_units import matrix_product
from glasshost import verify
from glasshost.dispatch import forget_decisions
from glasshost.ops.attention.cases.paging import paged
from glasshost.testing.helpers import assert_conforms, check_op, one_in, planted_fault

LIBRARY = "amd.hipblaslt"
DENSE = [x for x in verify.cases(huge=False) if x.op == "gemm" and "float16" in x.name]
SUBNORMAL = 2.0**-15


@contextmanager
def mock(arch, **told):
    """`told` changes what the checks are told of the card, and not how it computes."""
    with mock_device(arch) as device:
        device.card.compiles_one_in = one_in(16)
        device.target = replace(device.target, **told)
        forget_decisions()
        yield device


def normal(*shape, dtype="float16"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check_case(name, device, candidate):
    (case,) = (x for x in DENSE if x.name == name)
    tally = verify.check(device, candidate=candidate, only=[case], variants=False).tallies
    assert tally[candidate].claimed
    return tally[candidate].passed


def test_the_model_of_rdna3_is_off_only_where_signs_differ():
    def dot(a, b):
        return matrix_product(np.float16([a]), np.float16([b]).T, "gfx1100").item()

    assert dot([1, 1], [1, -1]) == -(2.0**-24)
    assert dot([1, 0, 3, 8], [1, 0, 8, 4]) == 57
    assert 0 < abs(dot([-1, 0, 3, 8], [1, 0, 8, 4]) - 55) < 1e-5


@pytest.mark.parametrize("arch", ["gfx1100", "gfx90a"])
def test_the_library_passes_every_16_bit_case(arch):
    with mock(arch) as device:
        assert_conforms(verify.check(device, candidate=LIBRARY, only=DENSE))


@pytest.mark.parametrize(
    ("arch", "told", "case"),
    [
        ("gfx1151", {"has_exact_integer_sums": True}, "sums: gemm 65x66x67 bfloat16"),
        ("gfx90a", {"flushed_types": ()}, "gelu_tanh: gemm 32x40x24 batch 7 float16"),
    ],
)
def test_it_would_fail_without_the_allowance(arch, told, case):
    with mock(arch) as device:
        assert check_case(case, device, LIBRARY)
    with mock(arch, **told) as device:
        assert not check_case(case, device, LIBRARY)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx90a"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("k", [3, 4223])
def test_the_first_use_passes(arch, dtype, k):
    op = gh.Gemm(normal(72, k, dtype=dtype), normal(k, 80, dtype=dtype))
    with mock(arch) as device:
        result = gh.run(op, device=device, candidate=LIBRARY)
        verify.compare(result, verify.reference(op, device.target))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx90a"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("k", [1, 2, 3, 64, 2001])
def test_both_bounds_hold(arch, dtype, k):
    target, a, b = typical_target(arch), normal(60, k, dtype=dtype), normal(k, 50, dtype=dtype)
    verify.compare(matrix_product(a, b, arch), verify.reference(gh.Gemm(a, b), target))
    # Terms of one sign, of any size down to the subnormals, and a first one that dwarfs the rest.
    a, b = abs(a), abs(b)
    a[:20] *= dtype(ml_dtypes.finfo(dtype).smallest_normal)
    a[20:40, 0] = 2.0**13
    for op in (gh.Gemm(a, b), gh.Gemm(-a, b)):
        expected = verify.reference(op, target, worst_case=True)
        verify.compare(matrix_product(op.a, op.b, arch), expected)


def test_only_the_flushed_terms_widen_the_bound():
    a, b = np.float16([[1, 2], [SUBNORMAL, 2]]), np.float16([[3, 3], [1, -SUBNORMAL]])

    def widening(arch, dtype):
        op = gh.Gemm(a.astype(dtype), b.astype(dtype))
        return verify.reference(op, typical_target(arch)).tolerance - verify.reference(op).tolerance

    np.testing.assert_allclose(widening("gfx90a", "f2"), SUBNORMAL * np.array([[0, 2], [3, 5]]))
    for arch, dtype in (("gfx90a", "f4"), ("gfx942", "f2"), ("gfx1100", "f2")):
        assert not widening(arch, dtype).any()


def with_subnormals(kind):
    x, small = normal(72, 64), (normal(72, 64) * SUBNORMAL / 4).astype("float16")
    if kind == "dense":
        return gh.Gemm(x, small.T, out_dtype="float32")
    if kind == "grouped":
        return gh.GroupedGemm(small, x.T[None], np.int32([0, 72]), out_dtype="float32")
    sizes = {
        "queries": (SUBNORMAL, 2e4, 1),
        "keys": (2e4, SUBNORMAL, 1),
        "values": (1, 1, SUBNORMAL),
    }
    makers = [lambda shape, x=x: x * np.tanh(normal(*shape, dtype="f4")) for x in sizes[kind]]
    return paged([(40, 40)], *makers, dtype="float16")


@pytest.mark.parametrize("kind", ["dense", "grouped", "queries", "keys", "values"])
def test_our_kernels_flush_on_mi200_and_keep_its_bound(kind):
    op, candidate = with_subnormals(kind), "amd.tiled" if kind == "dense" else None
    with mock("gfx90a") as device:
        check_op(op, device, candidate)
    with mock("gfx90a", flushed_types=()) as device, pytest.raises(verify.Mismatch):
        check_op(op, device, candidate)


def test_plain_units_get_no_allowance():
    sound = "return __builtin_bit_cast(_Float16, bits);"
    flushing = f"if (!(bits & 0x7c00)) return 0; {sound}"
    op, plain = with_subnormals("dense"), "amd.tiled:units=plain"
    with mock("gfx90a") as device:
        check_op(op, device, plain)
        with planted_fault("prelude.h", sound, flushing), pytest.raises(verify.Mismatch):
            check_op(op, device, plain)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        (lambda sums: np.nextafter(sums, np.inf), "one rounding: gemm 65x66x67 bfloat16"),
        (lambda sums: sums + 2.0**-8, "sums: gemm 65x66x67 float16"),
    ],
    ids=["an ulp on integers of one sign", "outside the bound"],
)
def test_a_faulty_rdna3_still_fails(monkeypatch, fault, case):
    monkeypatch.setattr(fake_hipblaslt, "matrix_product", lambda *x: fault(matrix_product(*x)))
    with mock("gfx1100") as device:
        assert not check_case(case, device, LIBRARY)
