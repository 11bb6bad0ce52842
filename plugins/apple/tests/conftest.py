import sys

import pytest

import glasshost as gh
from glass_apple.testing import mock_device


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
