"""cuBLASLt's ways, and machines that lack something."""

import gc
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glass_nvidia import compiler, discovery
from glass_nvidia.gemm import cublaslt_call
from glass_nvidia.testing import mock_device
from glasshost.dispatch import forget_decisions
from glasshost.plugin import Kernel
from glasshost.testing.helpers import check_op, planted_fault

LIBRARY = "nvidia.cublaslt"


def with_bias():
    """Sums of 257 and a bias of 1, which a second rounding would turn into 256."""
    a = np.zeros((72, 72), ml_dtypes.bfloat16)
    a[:, :2] = 256, 1
    return gh.Gemm(a, np.ones_like(a), bias=np.ones(72, a.dtype))


def launches(device):
    return [x.what for x in device.card.history if x.what != "synchronize"]


def test_a_bias_is_fused_on_hopper(hopper):
    assert (gh.run(with_bias(), device=hopper, candidate=LIBRARY) == 258).all()
    assert launches(hopper) == ["cublasLtMatmul"]


@pytest.mark.parametrize(
    ("quirk", "value"), [("missing_epilogues", {4}), ("avoids_hopper_family", True)]
)
def test_our_epilogue_takes_over_when_the_library_has_no_sound_algorithm(
    hopper, monkeypatch, quirk, value
):
    monkeypatch.setattr(hopper.cublaslt, quirk, value)
    assert (gh.run(with_bias(), device=hopper, candidate=LIBRARY) == 258).all()
    assert launches(hopper) == ["cublasLtMatmul", "elementwise"]


def test_our_kernel_takes_over_when_the_library_has_no_algorithm_at_all(hopper, monkeypatch):
    monkeypatch.setattr(hopper.cublaslt, "missing_epilogues", {1, 4})
    assert (gh.run(with_bias(), device=hopper) == 258).all()
    assert launches(hopper) == ["fused_gemm"]
    assert "no algorithm" in gh.explain(with_bias(), device=hopper).refused[LIBRARY]


@pytest.mark.parametrize("transposed", [(), ("a",), ("b", "out")])
def test_odd_sizes_are_padded_with_zeros(hopper, monkeypatch, transposed):
    monkeypatch.setattr("glasshost.ops.gemm.kernels.library_gemm._PADDED_WORK", 1)
    random = np.random.default_rng(0)
    shapes = {"a": (2, 129, 133), "b": (133, 131), "bias": (131,), "out": (2, 129, 131)}
    arrays = {
        name: random.standard_normal(shape).astype("float16") for name, shape in shapes.items()
    }
    for name in transposed:
        arrays[name] = arrays[name].swapaxes(-1, -2).copy().swapaxes(-1, -2)
    op = gh.Gemm(**arrays, activation="relu")
    assert len(gh.explain(op, arch="sm_90", candidate=LIBRARY).copies) >= 3
    check_op(op, hopper, LIBRARY)


def test_tf32_needs_precision_fast(hopper):
    identity = np.eye(96, dtype=np.float32)
    op = gh.Gemm(identity * np.float32(1 + 2**-12), identity)
    assert gh.run(op, device=hopper, candidate=LIBRARY)[0, 0] == 1 + 2**-12
    with gh.options(precision="fast"):
        assert gh.run(op, device=hopper)[0, 0] == 1


def test_descriptors_are_destroyed_with_the_decision(hopper):
    def live_records():
        forget_decisions()
        gc.collect()
        return len(hopper.cublaslt.records)

    gh.run(with_bias(), device=hopper)
    before = live_records()
    gh.run(with_bias(), device=hopper)
    assert len(hopper.cublaslt.records) > before == live_records()


def test_sizes_share_descriptors_and_each_gets_its_own_result(hopper):
    def product(rows, b):
        a = np.arange(rows * 72, dtype="float32").reshape(rows, 72) % 5
        assert (gh.run(gh.Gemm(a, b), device=hopper, candidate=LIBRARY) == a @ b).all()

    b = np.arange(72 * 72, dtype="float32").reshape(72, 72) % 7
    product(80, b)
    before = len(hopper.cublaslt.records)
    product(81, b)
    assert len(hopper.cublaslt.records) <= before + 1  # One layout serves both a and the result.
    for rows, other in ((81, b.T), (80, b[:, :64]), (72, b)):
        product(rows, other)


def test_without_cublaslt_the_reason_is_shown_and_our_kernel_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    monkeypatch.setattr(cublaslt_call, "_bindings", cublaslt_call._bindings.__wrapped__)
    with mock_device("sm_90") as device:
        assert "cannot be imported" in gh.explain(with_bias(), device=device).refused[LIBRARY]
        assert (gh.run(with_bias(), device=device) == 258).all()


def test_without_nvrtc_auto_means_the_cpu(hopper, monkeypatch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(compiler.COMPILER, "version", missing)
    assert gh.to_device(np.ones(1), "auto").device.name == "cpu"
    with pytest.raises(gh.UnsupportedError, match=r"NVRTC was not found; install .*cu13"):
        gh.run(with_bias(), device=hopper)


def test_a_compiler_that_does_not_suit_the_machine():
    assert "too new for a CUDA 11 driver" in compiler.unusable("sm_90", 11080)
    assert "does not know sm_999" in compiler.unusable("sm_999", 99000)


def test_without_a_driver_or_a_card_there_is_a_reason(monkeypatch):
    with mock_device("sm_90"):
        pass
    assert "no device is detected" in gh.devices().absent["cuda"]
    monkeypatch.setattr(discovery, "DRIVER_LIBRARY", "libabsent.so")
    assert "no NVIDIA driver" in gh.devices().absent["cuda"]
    assert "no NVIDIA driver" in str(gh.explain(with_bias(), device="cuda:0"))
    with pytest.raises(gh.DeviceError, match="no NVIDIA driver"):
        gh.run(with_bias(), device="cuda:0")


def test_a_mock_is_refused_once_another_driver_is_loaded(hopper, tmp_path):
    source, library = tmp_path / "empty.cpp", tmp_path / "driver.so"
    source.touch()
    subprocess.run(
        ["g++", "-shared", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
    )
    program = f"import ctypes, glass_nvidia.testing as t; ctypes.CDLL('{library}'); "
    program += "t.mock_device().__enter__()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "the real NVIDIA driver is loaded" in result.stderr


def test_a_compile_error_carries_the_log():
    with pytest.raises(gh.DeviceError, match="undeclared_name"):
        compiler.compile_kernel(Kernel("k", "__global__ void k() { undeclared_name(); }"), "sm_90")


@pytest.mark.parametrize(
    ("header", "right", "wrong"),
    [
        ("prelude.h", "ptx::cp_async_wait<kPending>();", "ptx::cp_async_wait<kPending + 1>();"),
        ("atoms.h", "lane / 4 + e / 2 % 2 * 8", "lane / 4 + e / 4 * 8"),
    ],
)
def test_a_loose_wait_and_a_wrong_lane_layout_are_caught(hopper, header, right, wrong):
    a = np.random.default_rng(0).standard_normal((2, 32, 32)).astype("float16")
    with planted_fault(header, right, wrong), pytest.raises(AssertionError, match="wrong"):
        check_op(gh.Gemm(a, a), hopper)
