import sys

import mlx.core as mx
import pytest
import torch

import glasshost as gh
from glass_apple.testing import mock_device
from glasshost.arrays import METAL, torch_arrays
from glasshost.bench import timing


@pytest.fixture
def m3():
    with mock_device("applegpu_g15s") as device:
        device.trusted = True  # First-use tests would add launches of their own.
        yield device


@pytest.fixture
def m5():
    with mock_device("applegpu_g17g") as device:
        device.trusted = True
        yield device


@pytest.fixture
def metal(request):
    """The real GPU on a Mac, and a mocked one elsewhere."""
    if sys.platform != "darwin":
        return request.getfixturevalue("m3")
    return next(device for device in gh.devices() if device.name == "metal")


@pytest.fixture
def mps(metal, monkeypatch):
    """torch's name for the device. On a mock, its CPU tensors pass for MPS ones."""
    if not metal.mocked:
        return "mps"
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    monkeypatch.setattr(torch_arrays, "_place", lambda device, role: METAL)
    for module in (torch_arrays, timing):
        monkeypatch.setattr(module, "torch_device", lambda place: "cpu")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: metal.metal.history.append("wait"))
    return "cpu"


@pytest.fixture(params=["mlx", "ours", "torch"])
def convert(request, metal):
    """Makes a NumPy array one of each library that Metal takes."""
    if request.param != "torch":
        return mx.array if request.param == "mlx" else lambda x: gh.to_device(x, metal)
    device = request.getfixturevalue("mps")

    def to_torch(x):
        bits = torch.from_numpy(x.view(f"i{x.itemsize}").copy())
        return bits.to(device).view(getattr(torch, x.dtype.name))

    return to_torch
