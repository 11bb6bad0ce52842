"""`cpu.torch`, which serves 16-bit products once torch is imported."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import glasshost as gh
from glasshost import verify
from glasshost.arrays.dtypes import numpy_dtype
from glasshost.dispatch import forget_decisions
from glasshost.ops.gemm import cpu_torch
from glasshost.testing.helpers import assert_conforms, check_op, thinned


def halves(*shape):
    return gh.spec(shape, "bfloat16")


@pytest.mark.parametrize("has_onednn", [True, False])
def test_it_conforms_at_any_size(has_onednn, monkeypatch):
    monkeypatch.setattr(cpu_torch, "_FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(cpu_torch, "_FEWEST_IN_BATCH", 1)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", has_onednn)
    cases = [x for x in verify.cases(huge=False) if x.op in cpu_torch.Torch.ops and "t16" in x.name]
    try:
        report = verify.check("cpu", candidate="cpu.torch", only=thinned(cases, 2, has_onednn))
    finally:
        forget_decisions()
    assert_conforms(report)


@pytest.mark.parametrize(
    ("op", "candidate"),
    [
        (gh.Gemm(halves(9, 512), halves(512, 512).mT, bias=halves(512)), "cpu.torch"),
        (gh.Gemv(halves(512, 500), halves(500)), "cpu.torch"),
        (gh.Gemm(halves(64, 48, 48), halves(64, 48, 48), activation="relu"), "cpu.torch"),
        (gh.MaskedGemm(halves(256, 256), halves(256, 256)), "cpu.torch"),
        (gh.Gemm(gh.spec((256, 8)), gh.spec((8, 256)), activation="gelu"), "cpu.torch"),
        (gh.Gemm(halves(8, 8), halves(8, 8)), "cpu.numpy"),
        (gh.Gemm(halves(64, 512), halves(512, 512), alpha=2), "cpu.torch"),
        (gh.Gemm(halves(64, 512), halves(512, 512), alpha=0), "cpu.numpy"),
        (gh.Gemm(halves(64, 512), halves(512, 512), out_dtype="float32"), "cpu.numpy"),
        (gh.Gemm(gh.spec((64, 512)), gh.spec((512, 512))), "cpu.numpy"),
    ],
)
def test_it_takes_what_it_rounds_once(op, candidate):
    assert gh.explain(op, device="cpu").candidate == candidate


def normal(*shape, scale=1.0):
    values = np.random.default_rng(shape).standard_normal(shape) * scale
    return values.astype(numpy_dtype("bfloat16"))


@pytest.mark.parametrize(
    ("a_scale", "b_scale"),
    [(2.0**-129, 2.0**100), (2.0**100, 2.0**-129), (1, 2.0**-129), (2.0**-64, 2.0**-66)],
)
@pytest.mark.parametrize("rows", [9, 160])
def test_it_keeps_subnormals(a_scale, b_scale, rows):
    a, b = normal(rows, 128), normal(128, 128)
    a[3], b[:, 5] = normal(128, scale=a_scale), normal(128, scale=b_scale)[::-1]
    check_op(gh.Gemm(a, b), "cpu", "cpu.torch")
    check_op(gh.GroupedGemm(a, b[None], np.array([0, rows])), "cpu", "cpu.torch")
    c = normal(rows, 128, scale=2.0**-129)
    check_op(gh.Gemm(a, b, c=c, out=c), "cpu", "cpu.torch")


@pytest.mark.parametrize(
    ("b_scale", "alpha"), [(1, 0.3), (2.0**-129, 2.0**100), (2.0**-30, 2.0**-102)]
)
def test_it_scales_before_it_rounds(b_scale, alpha):
    a, b = normal(9, 128), normal(128, 128, scale=b_scale)
    check_op(gh.Gemm(a, b, alpha=alpha), "cpu", "cpu.torch")
    c = normal(9, 128, scale=b_scale)
    check_op(gh.Gemm(a, b, c=c, out=c, alpha=alpha, beta=-0.7 * alpha), "cpu", "cpu.torch")


def test_it_keeps_a_subnormal_bias_beside_a_row_of_zeros():
    a, b = normal(9, 128), normal(128, 128)
    a[3] = 0
    check_op(gh.Gemm(a, b, bias=normal(128, scale=2.0**-129)), "cpu", "cpu.torch")


@pytest.mark.parametrize("scales", [(1, 1), (2.0**-129, 2.0**50), (2.0**-65, 2.0**-65)])
def test_a_gram_matrix_keeps_subnormals(scales):
    j = normal(1024, 16)
    j[:, 3], j[:, 5] = (normal(2, 1024, scale=x)[i] for i, x in enumerate(scales))
    check_op(gh.Gemm(j.T, j), "cpu", "cpu.torch")


def test_it_needs_numpy_only_for_subnormals(monkeypatch):
    a, b = np.maximum(normal(9, 128), 0).astype(normal().dtype), normal(128, 128)
    a[3] = 0
    gh.run(op := gh.Gemm(a, b), candidate="cpu.torch")
    monkeypatch.setattr("glasshost.ops.gemm.cpu.numpy_product", None)
    gh.run(op, candidate="cpu.torch")


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", gh.Clamp(-0.3, 1.7)])
def test_a_layers_activation_is_rounded_once(activation):
    a, w, bias = normal(40, 128, scale=0.2), normal(130, 128), normal(130)
    check_op(op := gh.Gemm(a, w.T, bias=bias, activation=activation), "cpu")
    a[0, 0], a[1, 0] = np.inf, np.nan
    check_op(op, "cpu")


def test_a_layer_adds_its_bias_and_a_residual_in_place():
    a, w, c = normal(40, 128), normal(130, 128), normal(130, 40).T
    check_op(gh.Gemm(a, w.T, bias=normal(130), c=c, out=c, activation="relu"), "cpu")
    check_op(gh.Gemm(a, w.T, bias=normal(130), c=c[:1], beta=0.3), "cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_its_exact_gelu(dtype):
    a, b = (x.astype(dtype) for x in (normal(130, 1, scale=3), normal(1, 131)))
    a[:3, 0] = np.inf, np.nan, 1e30
    check_op(gh.Gemm(a, b, activation="gelu"), "cpu", "cpu.torch")


def test_it_never_imports_torch_and_survives_a_fork():
    program = """
import os, sys, numpy as np, glasshost as gh
a = np.ones((256, 256), "float16")
print(gh.explain(gh.Gemm(a, a)).candidate, "torch" in sys.modules)
import torch
print(gh.explain(gh.Gemm(a, a)).candidate, gh.run(gh.Gemm(a, a))[0, 0], flush=True)
if not os.fork():
    print(gh.run(gh.Gemm(a, a))[0, 0], flush=True)
    os._exit(0)
os.wait()
"""
    command, two = [sys.executable, "-c", program], {**os.environ, "OMP_NUM_THREADS": "2"}
    said = subprocess.check_output(command, text=True, env=two, timeout=120)
    assert said.split() == ["cpu.numpy", "False", "cpu.torch", "256.0", "256.0"]
