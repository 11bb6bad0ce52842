"""The example plugin, installed on its own and checked as its guide says."""

import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys, numpy, glasshost as gh
from glass_nvidia.testing import mock_device
from glasshost.cli import main

with mock_device("sm_90") as device:
    a = numpy.arange(18, dtype="float32").reshape(2, 3, 3)
    explanation = gh.explain(gh.Gemm(a, a), device=device)
    assert (explanation.candidate, explanation.remarks) == ("tiny.three", [])
    assert (gh.run(gh.Gemm(a, a), device=device) == a @ a).all()
    sys.argv[1:] = "check --candidate tiny --match batch --quick --json".split()
    main()
"""


def test_one_cuda_kernel_needs_no_runtime_of_its_own(tmp_path):
    project = Path(__file__).parents[2] / "docs/examples/glass-tiny"
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.check_call([sys.executable, "-m", "pip", *install, tmp_path, project])
    path = os.pathsep.join([str(tmp_path), *sys.path])
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env={**os.environ, "PYTHONPATH": path}
    )
    tally = json.loads(output)["tallies"]["tiny.three"]
    assert (tally["passed"] > 0, tally["failed"]) == (True, {})
