import re
import subprocess
import sys

import pytest

from glasshost.dispatch import candidates
from glasshost.dispatch.receipts import has_receipt

# A first-use test cannot run inside a graph capture, or at a size that no memory holds.
NEED_A_RECEIPT = {
    "test_the_first_call_ever_may_be_inside_a_capture",
    "test_out_of_memory_is_a_device_error_and_nothing_more",
}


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


@pytest.fixture(autouse=True)
def fresh_receipt(request, listing):
    if request.node.originalname in NEED_A_RECEIPT:
        arch = re.search(r"sm_\d+", listing)[0]
        if not all(has_receipt(x, arch) for x in candidates() if x.name.startswith("nvidia.")):
            pytest.skip(f"the shipped receipt for {arch} is stale or missing")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch
