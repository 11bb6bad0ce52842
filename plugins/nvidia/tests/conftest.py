import subprocess

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from glass_nvidia.compiler import compile_kernel
from glass_nvidia.testing import mock_device


@pytest.fixture
def hopper():
    with mock_device("sm_90") as device:
        device.trusted = True  # First-use tests would add launches of their own.
        yield device


@pytest.fixture
def inspect(tmp_path):
    def run(tool, flag, kernel, arch):
        cubin = tmp_path / f"{abs(hash(kernel))}.cubin"
        cubin.write_bytes(compile_kernel(kernel, arch))
        return subprocess.check_output([find_nvidia_binary_utility(tool), flag, cubin], text=True)

    return run
