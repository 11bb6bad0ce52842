import os
import socket
import subprocess
import sys
from pathlib import Path

RANK = """
import runpy, sys, warnings
from glass_nvidia.testing import mock_device

warnings.simplefilter("error", RuntimeWarning)  # A torn cache entry would cost one.
with mock_device("sm_90") as device:
    sys.argv[1:] = "--device", device.name
    runpy.run_path({example!r}, run_name="__main__")
    assert device.card.binaries, "it compiled no kernel"
"""


def test_two_ranks_share_one_cold_compile_cache(tmp_path):
    example = Path(__file__).parents[2] / "docs/examples/tensor_parallel.py"
    (script := tmp_path / "rank.py").write_text(RANK.format(example=str(example)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    environment = {**os.environ, "GLASSHOST_CACHE": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*torchrun, script], env=environment, text=True, timeout=300)
    assert output.count("of 2 agrees with the whole layer") == 2
    assert output.count("of 2 agrees with all the experts") == 2
    assert {len(entry.name) for entry in (tmp_path / "kernels").iterdir()} == {64}
