"""`nvidia.cublaslt_mx`: expanding, folding, and the choice between them and our own kernel."""

import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glass_nvidia.testing import mock_device
from glasshost.ops.gemm.reference import reference
from glasshost.verify.oracle import Reference, compare

LIBRARY = "nvidia.cublaslt_mx"
EXPAND, FOLD = (f"{LIBRARY}:algorithm={name}" for name in ("expand", "fold"))
BFLOAT16 = ml_dtypes.bfloat16


@pytest.fixture
def fast():
    with gh.options(precision="fast"):
        yield


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def mx(values, format, axis=-1):
    return gh.Dequantize(*gh.run(gh.Quantize(values, format, axis=axis)), format)


def transposed(x):
    return gh.Dequantize(x.elements.swapaxes(-1, -2), x.scales.swapaxes(-1, -2), x.format)


def factors(m, n, k, a="e4m3", b="e4m3"):
    return mx(normal(m, k), a), transposed(mx(normal(n, k), b))


def check(device, selector, a, b, **rest):
    """Against the contract's bound; for the FP8 units, 2^-12 of sum |a||b| more."""
    result = gh.run(gh.Gemm(a, b, **rest), device=device, candidate=selector)
    a, b = (gh.run(x) if isinstance(x, gh.Dequantize) else x.astype("float32") for x in (a, b))
    values, tolerance, *_ = reference(gh.Gemm(a, b, **rest))
    compare(result, Reference(values, tolerance + (selector == FOLD) * 2**-12 * abs(a) @ abs(b)))


def launches(device):
    return [x.what for x in device.card.history if x.what != "synchronize"]


def specs(m, n, k, a="e4m3", b="e4m3", batch=()):
    def stored(rows, format):
        codes = gh.spec((*batch, rows, k // (2 if format == "e2m1" else 1)), "uint8")
        return codes, gh.spec((*batch, rows, k // 32), "uint8")

    left = gh.spec((*batch, m, k), a) if "float" in a else gh.Dequantize(*stored(m, a), a)
    right = gh.Dequantize(*(x.mT for x in stored(n, b)), b)
    return gh.Gemm(left, right, out_dtype="bfloat16")


@pytest.mark.parametrize(
    ("op", "winner"),
    [
        (specs(8192, 8192, 8192), LIBRARY),
        (specs(4096, 5760, 2880, "bfloat16", "e2m1"), LIBRARY),
        (specs(64, 14336, 4096), "nvidia.tiled"),
        (specs(128, 14336, 4096), "nvidia.tiled"),
        (specs(1000, 14336, 4096, "float32", "e2m1"), "nvidia.tiled"),
        (specs(4096, 40000, 4096, "bfloat16", "e2m1"), "nvidia.tiled"),
        (specs(4096, 4096, 4096, "float16", "e2m1"), LIBRARY),
        (specs(4096, 4096, 4096, "float16", "e5m2"), "nvidia.tiled"),
        (specs(8192, 32, 8192), "nvidia.tiled"),
        (specs(512, 512, 512), "nvidia.tiled"),
        (specs(512, 200000, 8192, "bfloat16", "e2m1"), "nvidia.tiled"),
    ],
)
def test_it_wins_where_the_copies_pay(op, winner):
    assert gh.explain(op, arch="sm_100").candidate == winner


def test_few_rows_invariance_and_a_written_operand_are_refused():
    def reason(op):
        return gh.explain(op, arch="sm_90", candidate=LIBRARY).refused[LIBRARY]

    assert "64 rows" in reason(specs(64, 4096, 4096))
    op = specs(4096, 4096, 4096)
    with gh.options(batch_invariant=True):
        assert "batch_invariant" in reason(op)
    op.a.out = gh.spec((4096, 4096))
    assert "materialised" in reason(op)


def test_explain_lists_the_copies_of_each_route():
    op = specs(8192, 8192, 8192)
    exact = gh.explain(op, arch="sm_90")
    assert exact.details["algorithm"] == "expand"
    assert exact.copies == [f"{x}: expanded into {2**27} bytes of bfloat16 scratch" for x in "ab"]
    assert "precision" in gh.explain(op, arch="sm_90", candidate=FOLD).refused[LIBRARY]
    with gh.options(precision="fast"):
        copies = gh.explain(op, arch="sm_90").copies
    assert copies == [f"{x}: folded into {2**26} bytes of FP8 scratch" for x in "ab"]


@pytest.mark.parametrize(
    ("op", "arch", "reason"),
    [
        (specs(4096, 4096, 4096), "sm_89", "sm_90"),
        (specs(4096, 4096, 4096, "bfloat16"), "sm_90", "both operands"),
        (specs(4096, 4096, 4096, "e5m2", "e5m2"), "sm_90", "formats"),
        (specs(4096, 4096, 4096, batch=(2,)), "sm_90", "batch"),
    ],
)
def test_what_cannot_be_folded_is_expanded(fast, op, arch, reason):
    assert gh.explain(op, arch=arch).details["algorithm"] == "expand"
    assert reason in gh.explain(op, arch=arch, candidate=FOLD).refused[LIBRARY]


def test_expanding_with_batches_orders_and_epilogues(hopper):
    a, b = factors(67, 40, 96, b="e2m1")
    check(hopper, EXPAND, a, b, bias=normal(40, dtype=BFLOAT16), out_dtype="bfloat16")
    assert launches(hopper) == ["dequantize", "dequantize", "cublasLtMatmul"]
    check(hopper, EXPAND, a, b, c=normal(67, 40), activation="swish", out=normal(40, 67).T)
    check(hopper, EXPAND, mx(normal(2, 1, 65, 64), "e4m3"), mx(normal(3, 64, 9), "e5m2", axis=1))
    check(hopper, EXPAND, normal(5, 13, 96, dtype=BFLOAT16), b)


@pytest.mark.parametrize("place", ["a", "b"])
def test_columns_that_float16_cannot_hold_are_computed_again(hopper, place):
    x, w = normal(150, 64, dtype="float16"), mx(normal(200, 64), "e2m1")
    w.scales[3], w.scales[199, 1] = 127 - 40, 127 + 20
    factors = (x, transposed(w)) if place == "b" else (w, x.T)
    check(hopper, EXPAND, *factors, out_dtype="float32")
    assert launches(hopper)[-2:] == ["cublasLtMatmul", "redo_gemm"]


def test_expanding_codes_that_are_packed_across_k(hopper):
    codes = np.random.default_rng(0).integers(0, 2**31, (72, 5), "int32")
    scales = 2 ** np.rint(normal(3, 40))
    w = gh.Dequantize(codes, scales, "uint4", block=(32, 1), axis=-1, zeros=8)
    check(hopper, EXPAND, normal(65, 72, dtype=BFLOAT16), w, out_dtype="float32")


def test_expanding_where_the_library_has_no_bfloat16():
    with mock_device("sm_75") as device:
        device.trusted = True
        check(device, EXPAND, *factors(65, 8, 32))


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
def test_every_code_at_every_shift_is_rounded_once(hopper, fast, format):
    per_row, shifts = 128 if format == "e2m1" else 256, np.r_[:38, 60, 140]
    finite = np.arange(256, dtype=np.uint8)
    if format != "e2m1":
        finite[(finite & 0x7F) >= (0x7F if format == "e4m3" else 0x7C)] = 0
    # Each row's last block has the largest scale.
    codes = np.tile(finite.reshape(-1, per_row // 2), (len(shifts), 1))
    codes = np.concatenate([codes, np.full((len(codes), per_row // 8), 2, np.uint8)], axis=1)
    scales = np.full((len(codes), 5), 150, np.uint8)
    scales[:, :4] -= np.repeat(shifts, len(codes) // len(shifts)).astype(np.uint8)[:, None]
    a = gh.Dequantize(codes, scales, format)
    identity = transposed(mx(np.eye(160, dtype="float32"), "e4m3"))
    unit = 2.0 ** (150 - 127 - 6 * (format == "e2m1"))
    narrow = ml_dtypes.float8_e5m2 if format == "e5m2" else ml_dtypes.float8_e4m3fn
    expected = (gh.run(a) / unit).astype(narrow).astype("float32") * unit
    assert (gh.run(gh.Gemm(a, identity), device=hopper, candidate=FOLD) == expected).all()


def test_folding_keeps_nans_and_infinities_and_ignores_the_scales_of_zeros(hopper, fast):
    a, b = mx(np.ones((65, 64), "float32"), "e5m2"), mx(np.ones((16, 64), "float32"), "e4m3")
    a.elements[0, :32], a.scales[0, 0] = 0, 255
    a.elements[1, :32], a.scales[1, 0] = 0, 200
    a.elements[2, 0], a.scales[2, 0] = 0xFC, 0
    a.elements[3, 1] = 0x7E
    b.elements[15, 7] = 0x7F
    result = gh.run(gh.Gemm(a, transposed(b)), device=hopper, candidate=FOLD)
    np.testing.assert_array_equal(result[:5, 0], [np.nan, 32, -np.inf, np.nan, 64])
    assert np.isnan(result[:, 15]).all()


def test_folding_with_ragged_sides_orders_and_epilogues(hopper, fast):
    a, b = factors(67, 32, 160, b="e2m1")
    check(hopper, FOLD, a, b, bias=normal(32, dtype=BFLOAT16), alpha=0.5, out_dtype="bfloat16")
    assert launches(hopper) == ["fold", "fold", "cublasLtMatmul"]
    check(hopper, FOLD, a, b, bias=normal(32))
    check(hopper, FOLD, a, b, c=normal(67, 32), out=normal(32, 67).T)
    check(hopper, FOLD, mx(normal(5, 13, 160), "e4m3"), b)
    check(hopper, FOLD, a, mx(normal(160, 37), "e4m3", axis=0), out_dtype="bfloat16")
    check(hopper, FOLD, *factors(65, 1, 8192 + 64))


def test_a_second_call_gets_its_own_scales(hopper, fast):
    a, b = factors(65, 16, 32)
    for _ in range(2):
        a.scales += 1
        check(hopper, FOLD, a, b)


@pytest.mark.parametrize(
    ("quirk", "value", "steps"),
    [
        ("version", 120804, ["dequantize", "dequantize", "cublasLtMatmul"]),
        ("missing_epilogues", {2}, ["fold", "fold", "cublasLtMatmul", "elementwise"]),
    ],
)
def test_what_the_library_lacks_is_done_without(hopper, fast, monkeypatch, quirk, value, steps):
    monkeypatch.setattr(hopper.cublaslt, quirk, value)
    op = gh.Gemm(*factors(65, 16, 32), activation="relu")
    result = gh.run(op, device=hopper, candidate=LIBRARY)
    assert launches(hopper) == steps
    np.testing.assert_allclose(result, gh.run(op), atol=0.01)


@pytest.mark.filterwarnings("error")
def test_the_fp8_units_pass_the_test_of_a_first_use(fast, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_CACHE", str(tmp_path))  # A kept one remembers an earlier pass.
    monkeypatch.setattr("glasshost.dispatch.trust.has_receipt", lambda candidate, arch: False)
    with mock_device("sm_90") as device:
        gh.run(gh.Gemm(*factors(65, 16, 160)), device=device, candidate=FOLD)
        assert launches(device).count("cublasLtMatmul") > 1
