"""Device functions, compiled by NVRTC alone and run on the emulator."""

import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

import glasshost as gh
from glass_nvidia import device_function, suggested_backend
from glass_nvidia.compiler import COMPILER
from glass_nvidia.testing import linalg_calls
from glass_nvidia.testing.device_calls import check_device_function, examples
from glasshost.plugin import Kernel
from glasshost.testing import EmulatedKernel, KernelFault


def emulated(kernel, options):
    COMPILER.build(kernel, ["--gpu-architecture=sm_75", *options])
    return EmulatedKernel(kernel, "glass_nvidia.testing", {}, warp_size=32)


def in_a_block_of(block):
    def run(function, source, arrays):
        addresses = struct.pack(f"{len(arrays)}P", *(x.ctypes.data for x in arrays))
        kernel = emulated(Kernel("caller", source), function.options)
        kernel.launch(
            (1, 1, 1), block or (function.threads, 1, 1), function.scratch_bytes, addresses
        )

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


@pytest.mark.parametrize("example", linalg_calls.examples())
@pytest.mark.parametrize(
    ("how", "block"),
    [({"scope": "thread"}, None), ({}, (5, 3, 3)), ({"body": "block"}, (8, 8, 1))],
    ids=["thread", "first warp", "block"],
)
def test_linear_algebra_gives_the_bits_of_run(hopper, example, how, block):
    op = linalg_calls.examples()[example]
    linalg_calls.check_against_run(op, in_a_block_of(block), hopper, **how)


@pytest.mark.parametrize(
    ("how", "block"), [({"scope": "warp"}, None), ({"body": "thread"}, (3, 1, 1))]
)
def test_the_other_teams(hopper, how, block):
    op = linalg_calls.examples()["a failure"]
    linalg_calls.check_against_run(op, in_a_block_of(block), hopper, **how)


@pytest.mark.parametrize(("how", "threads"), [({}, 31), ({"body": "block"}, 96)])
def test_a_block_of_the_wrong_size_traps(hopper, how, threads):
    op = linalg_calls.examples()["a failure"]
    with pytest.raises(KernelFault, match="trapped"):
        linalg_calls.check_against_run(op, in_a_block_of((threads, 1, 1)), hopper, **how)


@pytest.mark.parametrize(
    ("op", "how", "error", "words"),
    [
        (gh.Inv(gh.spec((9, 3, 3))), {}, gh.UnsupportedError, "with no batch"),
        (
            gh.fuse(np.sin, ndim=1).op(gh.Take(gh.spec((9, 3)), gh.spec((), "int32"))),
            {},
            gh.UnsupportedError,
            "without gh.Take",
        ),
        (gh.Inv(gh.spec((3, 4))), {}, gh.OpError, "needs square matrices"),
        (gh.Eigh(gh.spec((33, 33))), {}, gh.UnsupportedError, "takes up to 32"),
        (gh.Inv(gh.spec((14, 14))), {"scope": "thread"}, gh.UnsupportedError, "give it to a warp"),
        (gh.Inv(gh.spec((3, 3))), {"body": "nvidia"}, gh.OpError, "body: expected"),
        (gh.Inv(gh.spec((3, 3))), {"pointers": True}, gh.OpError, "pointers"),
        (gh.Inv(np.eye(3)), {}, gh.OpError, "expected a glasshost.spec"),
    ],
)
def test_what_linear_algebra_refuses(op, how, error, words):
    with pytest.raises(error, match=words):
        device_function(op, **how)


def test_a_fused_functions_own_names_stay_out_of_the_source():
    @gh.fuse(ndim=1)
    def secret_title(secret_argument):
        return 2 * secret_argument

    function = device_function(secret_title.op(gh.spec((3,))))
    assert "secret" not in function.source
    assert "takes    secret_argument, out, scratch" in function.explanation


@pytest.mark.parametrize(("side", "scope"), [(4, "thread"), (24, "warp")])
def test_the_suggested_scope_is_the_tier_of_run(side, scope):
    assert suggested_backend(gh.Cholesky(gh.spec((side, side))), arch="sm_90") == scope
