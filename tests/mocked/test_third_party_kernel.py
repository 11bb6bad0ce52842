"""The plugin in docs/plugins.md, run as it is printed there."""

import re
from pathlib import Path

import numpy as np
import pytest

import glasshost as gh
from glasshost import verify


@pytest.mark.parametrize("vendor", ["nvidia"])
def test_one_cuda_kernel_needs_no_runtime_of_its_own(device, install):
    page = Path(__file__).parents[2] / "docs/plugins.md"
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], namespace)
    install(namespace["plugin"])
    device.card.compiles_one_in = 1

    a = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    assert gh.explain(gh.Gemm(a, a), device=device).candidate == "tiny.three"
    np.testing.assert_array_equal(gh.run(gh.Gemm(a, a), device=device), a @ a)
    report = verify.check(device, candidate="tiny", only=verify.cases(huge=False)[:25])
    assert report.ok
