"""`nvidia.cublaslt_fp8`: the layouts of its scales, its rows, its epilogues and its refusals."""

import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glasshost.testing.helpers import check_op

LIBRARY = "nvidia.cublaslt_fp8"
SCALES, MATMUL = "block_scales", "cublasLtMatmul"
ROWS, SQUARES = (1, 128), (128, 128)


@pytest.fixture(autouse=True)
def fast():
    with gh.options(precision="fast"):
        yield


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def fp8(*shape, block):
    """Its scales differ widely, so that a misplaced one shows."""
    codes, scales = gh.run(gh.Quantize(normal(*shape), "e4m3", block=block))
    return gh.Dequantize(codes, scales * 4 ** normal(*scales.shape), "e4m3", block=block)


def transposed(x):
    return gh.Dequantize(x.elements.T, x.scales.T, x.format, block=x.block[::-1])


def factors(m, n, k, a=ROWS, b=SQUARES):
    return fp8(m, k, block=a), transposed(fp8(n, k, block=b))


def launches(device, op, settings=""):
    """Those of a call whose result is right."""
    check_op(op, device, LIBRARY + settings)
    device.card.history.clear()
    gh.run(op, device=device, candidate=LIBRARY + settings)
    return [x.what for x in device.card.history if x.what != "synchronize"]


def specs(m, n, k, formats=("e4m3", "e4m3"), block=SQUARES, batch=(), **more):
    def stored(rows, format, block):
        scales = gh.spec((*batch, -(-rows // block[0]), -(-k // block[1])))
        return gh.spec((*batch, rows, k), "uint8"), scales, format

    codes, scales, format = stored(n, formats[1], block)
    b = gh.Dequantize(codes.mT, scales.mT, format, block=block[::-1], **more)
    return gh.Gemm(gh.Dequantize(*stored(m, formats[0], ROWS), block=ROWS), b, out_dtype="bfloat16")


@pytest.mark.parametrize(
    ("a", "b"), [(ROWS, SQUARES), (SQUARES, ROWS), ((1, 656), (272, 656)), ((3, 256), (1, 656))]
)
def test_each_kind_of_block_with_partial_edges(hopper, a, b):
    assert launches(hopper, gh.Gemm(*factors(132, 272, 656, a, b))) == [SCALES, MATMUL]


def test_scales_in_the_librarys_layout_are_read_in_place(hopper):
    op = gh.Gemm(*factors(8, 144, 512))
    assert gh.explain(op, arch="sm_90", candidate=LIBRARY).copies == [
        "a_scales: rewritten in scratch"
    ]
    op.a.scales = np.asfortranarray(op.a.scales)
    assert launches(hopper, op) == [MATMUL]
    op.b.scales = np.ascontiguousarray(op.b.scales)
    assert launches(hopper, op) == [SCALES, MATMUL]


@pytest.mark.parametrize(
    ("m", "algorithm", "last"),
    [(1, "pad", "elementwise"), (135, "pad", "elementwise"), (301, "split", MATMUL)],
)
def test_rows_that_are_no_multiple_of_four(hopper, m, algorithm, last):
    op = gh.Gemm(*factors(m, 144, 272), alpha=0.5)
    assert launches(hopper, op, f":algorithm={algorithm}") == [SCALES, MATMUL, last]


def test_scales_by_token_and_by_channel_need_no_copy_at_any_row_count(hopper):
    assert launches(hopper, gh.Gemm(*factors(7, 48, 272, (1, 272), (1, 272)))) == [MATMUL]


@pytest.mark.parametrize(("m", "algorithm"), [(512, "direct"), (97, "pad"), (2222, "split")])
def test_rows_are_split_only_where_copying_the_result_costs_more(m, algorithm):
    explanation = gh.explain(specs(m, 14336, 4096), arch="sm_90", candidate=LIBRARY)
    assert explanation.details["algorithm"] == algorithm


def test_epilogues_orders_and_a_stacked_batch(hopper):
    a, b = factors(32, 48, 272)
    bias = normal(48, dtype=ml_dtypes.bfloat16)
    assert launches(hopper, gh.Gemm(a, b, bias=bias, out_dtype="bfloat16")) == [SCALES, MATMUL]
    assert launches(hopper, gh.Gemm(a, b, out=normal(48, 32).T)) == [SCALES, MATMUL]
    assert launches(hopper, gh.Gemm(fp8(4, 5, 272, block=ROWS), b)) == [SCALES, MATMUL]
    op = gh.Gemm(*factors(7, 48, 272), c=normal(7, 48), bias=normal(48), activation="relu")
    assert launches(hopper, op) == [SCALES, MATMUL, "elementwise"]


def test_a_bias_that_the_library_would_round_twice_is_added_by_our_kernel(hopper, monkeypatch):
    monkeypatch.setattr(hopper.cublaslt, "avoids_hopper_family", True)
    bias = normal(16, dtype=ml_dtypes.bfloat16)
    op = gh.Gemm(*factors(2001, 16, 256), bias=bias, out_dtype="bfloat16")
    assert launches(hopper, op) == [SCALES, MATMUL, "elementwise"]


def test_an_older_library_is_declined(hopper, monkeypatch):
    monkeypatch.setattr(hopper.cublaslt, "version", 120804)
    with pytest.raises(gh.UnsupportedError, match=r"version 12\.9"):
        gh.run(gh.Gemm(*factors(8, 16, 128)), device=hopper, candidate=LIBRARY)


@pytest.mark.parametrize(("m", "wins"), [(16, False), (512, True), (4095, True)])
def test_it_wins_with_many_rows(m, wins):
    assert (gh.explain(specs(m, 14336, 4096), arch="sm_90").candidate == LIBRARY) == wins


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (specs(256, 256, 256, ("e5m2", "e5m2")), "E5M2"),
        (specs(256, 256, 256, batch=(2,)), "batch"),
        (specs(256, 256, 256, factor=2.0), "factor"),
        (specs(256, 256, 256, block=(128, 64)), "multiple of 128"),
        (specs(256, 200, 256), "multiples of 16"),
        (gh.Gemm(fp8(8, 256, block=ROWS), fp8(256, 16, block=SQUARES)), "contiguous along k"),
    ],
)
def test_refusals(op, reason):
    assert reason in gh.explain(op, arch="sm_90", candidate=LIBRARY).refused[LIBRARY]


def test_it_needs_hopper_and_fast_precision():
    op = specs(256, 256, 256)
    assert "sm_90" in gh.explain(op, arch="sm_100").refused[LIBRARY]
    with gh.options(precision="exact"):
        assert "precision" in gh.explain(op, arch="sm_90").refused[LIBRARY]
