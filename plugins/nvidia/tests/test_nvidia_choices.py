"""Which candidate runs, on pinned architectures. No driver is involved."""

import pytest

import glasshost as gh


def gemm(m, n, k, dtype="float32", batch=(), **rest):
    return gh.Gemm(gh.spec((*batch, m, k), dtype), gh.spec((*batch, n, k), dtype).mT, **rest)


def linear(k=4096, **rest):
    return gemm(4096, 4096, k, "bfloat16", bias=gh.spec((4096,), "bfloat16"), **rest)


@pytest.mark.parametrize(
    ("side", "tier"), [(3, "thread"), (6, "thread"), (14, "warp"), (64, "block")]
)
def test_the_tier_follows_the_size(side, tier):
    explanation = gh.explain(gemm(side, side, side, batch=(1000,)), arch="sm_90")
    assert (explanation.candidate, explanation.details["tier"]) == ("nvidia.simt", tier)


@pytest.mark.parametrize(
    ("op", "arch", "candidate"),
    [
        (gemm(4096, 4096, 4096, "bfloat16"), "sm_90", "nvidia.cublaslt"),
        (gemm(4096, 4096, 4096), "sm_90", "nvidia.tiled"),
        (gemm(4096, 4096, 4096), "sm_89", "nvidia.cublaslt"),
        (gemm(64, 64, 262144), "sm_90", "nvidia.splitk"),
        (gemm(3, 5120, 8192), "sm_90", "nvidia.splitk"),
        (gemm(30, 1536, 384), "sm_90", "nvidia.tiled"),
        (gemm(1, 2048, 8192), "sm_90", "nvidia.cublaslt"),
        (gemm(3, 5120, 8192), "sm_89", "nvidia.cublaslt"),
        (gemm(128, 128, 65536), "sm_90", "nvidia.cublaslt"),
        (linear(activation="gelu_tanh"), "sm_90", "nvidia.cublaslt"),
        (linear(), "sm_80", "nvidia.tiled"),
        (linear(k=256, activation="swish"), "sm_100", "nvidia.tiled"),
        (gh.Gemm(gh.spec((12, 1, 65, 65)), gh.spec((12, 100000, 65, 1))), "sm_90", "nvidia.tiled"),
        (gemm(32768, 32768, 4096, "float16", activation="gelu"), "sm_100", "nvidia.tiled"),
        (gh.Gemv(gh.spec((4096, 4096)), gh.spec((4096,))), "sm_90", "nvidia.simt"),
        (gh.Gemv(gh.spec((8192, 3072)), gh.spec((3072,))), "sm_90", "nvidia.simt"),
        (gh.Gemv(gh.spec((49152, 960)), gh.spec((960,))), "sm_90", "nvidia.cublaslt"),
        (gh.Gemv(gh.spec((64, 10**6)), gh.spec((10**6,))), "sm_90", "nvidia.cublaslt"),
    ],
)
def test_the_winner(op, arch, candidate):
    assert gh.explain(op, arch=arch).candidate == candidate


def test_options_change_the_winner():
    with gh.options(precision="fast"):
        assert gh.explain(gemm(4096, 4096, 4096), arch="sm_90").candidate == "nvidia.cublaslt"
    with gh.options(batch_invariant=True):
        explanation = gh.explain(linear(), arch="sm_90")
    assert explanation.candidate == "nvidia.wgmma"
    assert explanation.refused["nvidia.cublaslt"] == "does not handle batch_invariant"


@pytest.mark.parametrize(
    ("op", "epilogue", "copied"),
    [
        (linear(activation="gelu_tanh"), "fused", []),
        (linear(activation="gelu"), "separate", ["out"]),
        (linear(alpha=0), "separate", ["out"]),
        (linear(activation="relu"), "in_place", ["out"]),
        (linear(c=gh.spec((4096, 4096), "bfloat16")), "separate", ["out"]),
        (gemm(4095, 4097, 4093, "bfloat16"), "fused", ["a", "b", "out"]),
        (gemm(4095, 4096, 4096, "bfloat16"), "fused", []),
        (gh.Gemm(gh.spec((99, 99), strides=(198, 2)), gh.spec((99, 99))), "fused", ["a"]),
    ],
)
def test_the_librarys_copies_are_listed(op, epilogue, copied):
    explanation = gh.explain(op, arch="sm_90", candidate="nvidia.cublaslt")
    assert explanation.details["epilogue"] == epilogue
    assert [copy.partition(":")[0] for copy in explanation.copies] == copied


def test_a_broadcast_operand_is_not_expanded():
    explanation = gh.explain(
        gh.Gemm(gh.spec((12, 1, 3, 3)), gh.spec((12, 100000, 3, 1))), arch="sm_90"
    )
    assert (explanation.candidate, explanation.copies) == ("nvidia.simt", [])


@pytest.mark.parametrize(
    ("selector", "side", "reason"),
    [
        ("nvidia.simt:tier=thread", 32, "one thread holds at most"),
        ("nvidia.simt:tier=grid", 8, "has no tier 'grid'"),
        ("nvidia.simt", 129, "takes sides up to 64, or in a batch up to 128"),
        ("nvidia.tiled:tile=1;#error", 99, "has no tile"),
    ],
)
def test_refusals(selector, side, reason):
    explanation = gh.explain(gemm(side, side, side, batch=(9,)), arch="sm_90", candidate=selector)
    assert explanation.candidate is None
    assert reason in explanation.refused[selector.partition(":")[0]]


@pytest.mark.parametrize(
    ("batch", "winner"), [(4, "nvidia.mx_stream"), (512, "nvidia.cublaslt_mx")]
)
def test_a_batchs_rows_count_together_against_shared_mx_weights(batch, winner):
    codes, scales = gh.spec((4096, 2048), "uint8"), gh.spec((4096, 128), "uint8")
    op = gh.Gemm(gh.spec((batch, 16, 4096), "bfloat16"), gh.Dequantize(codes.mT, scales.mT, "e2m1"))
    assert gh.explain(op, arch="sm_90").candidate == winner
