"""Device functions, compiled by NVRTC alone and run on the emulator."""

import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

from glass_nvidia.compiler import COMPILER
from glass_nvidia.testing.device_calls import check_device_function, examples
from glasshost.plugin import Kernel
from glasshost.testing import EmulatedKernel


def emulated(kernel, options):
    COMPILER.build(kernel, ["--gpu-architecture=sm_75", *options])
    return EmulatedKernel(kernel, "glass_nvidia.testing", {}, warp_size=32)


def in_a_block_of(block):
    def run(function, source, arrays):
        addresses = struct.pack("4P", *(x.ctypes.data for x in arrays))
        kernel = emulated(Kernel("caller", source), function.options)
        kernel.launch((1, 1, 1), block or (function.threads, 1, 1), 0, addresses)

    return run


@pytest.mark.parametrize("example", [x for x in examples() if "cuBLASDx" not in x])
@pytest.mark.parametrize(
    ("how", "block"),
    [
        ({"scope": "thread"}, None),
        ({"scope": "warp", "pointers": True}, None),
        ({"arch": "sm_80", "pointers": True}, None),
        ({"body": "block"}, (3, 5, 2)),
        ({"body": "warp"}, (7, 1, 1)),
        ({"body": "thread"}, (16, 4, 1)),
    ],
)
def test_every_scope_and_body(example, how, block):
    check_device_function(examples()[example], in_a_block_of(block), **how)


def test_the_fused_kalman_example():
    example = runpy.run_path(Path(__file__).parents[3] / "docs/examples/fused_kalman.py")
    source, options = example["kernel_source"]()
    f, p, q = np.random.default_rng(0).integers(-4, 5, (3, 71, 6, 6)).astype(np.float32)
    expected = np.concatenate([(f @ p @ f.swapaxes(1, 2) + q)[:70], p[70:]])
    arguments = struct.pack("3Pq", f.ctypes.data, p.ctypes.data, q.ctypes.data, 70)
    block = example["FILTERS_PER_BLOCK"], 1, 1
    emulated(Kernel("predict", source), options).launch((2, 1, 1), block, 0, arguments)
    np.testing.assert_array_equal(p, expected)
