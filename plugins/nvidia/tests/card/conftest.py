import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def listing():
    """From another process, since a driver that is loaded here would rule out the mocks."""
    return subprocess.check_output([sys.executable, "-m", "glasshost", "devices"], text=True)


@pytest.fixture(scope="session", autouse=True)
def card(listing):
    if "cuda:0  " not in listing:
        pytest.skip("no NVIDIA card")


@pytest.fixture(scope="session")
def hopper_card(listing):
    if "sm_90" not in listing:
        pytest.skip("no Hopper card")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch
