"""The kernels through AMD's own hiprtc, which brings built-in headers and an older clang."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import glasshost as gh
from glasshost.ops.fuse.cases.functions import elementwise
from glasshost.plugin import Kernel
from glasshost.testing.helpers import (
    distinct_launches,
    paged_spec,
    thinned,
    typical_attention,
    typical_family,
    typical_ops,
)

ROCM = Path(os.environ.get("ROCM_PATH") or Path(sys.prefix, "rocm"))

pytestmark = pytest.mark.skipif(
    not (ROCM / "lib/libhiprtc.so").exists(),
    reason=f"no hiprtc in {ROCM}; scripts/test.sh installs it where micromamba is present",
)

# ROCm 6.3 knows neither gfx950 nor gfx1250. The numbers are those in an ELF header's flags.
MACHINES = {"gfx942:sramecc+:xnack-": 0x4C, "gfx90a:sramecc+:xnack-": 0x3F, "gfx1100": 0x41}

COMPILE = """
import pickle, sys
from glass_amd.compiler import COMPILER, compile_kernel
assert COMPILER.version()[0], "this is the fake"
kernels = pickle.load(sys.stdin.buffer)
pickle.dump([compile_kernel(x, sys.argv[1]) for x in kernels], sys.stdout.buffer)
"""


def compile_apart(kernels, target_id):
    """In a process of its own, since this one may hold the fake hiprtc."""
    return subprocess.run(
        [sys.executable, "-c", COMPILE, target_id],
        input=pickle.dumps(kernels),
        env={**os.environ, "ROCM_PATH": str(ROCM)},
        capture_output=True,
        check=False,
    )


def mx_ops():
    scales, x = gh.spec((4096, 128), "uint8"), gh.spec((4096, 4096), "bfloat16")
    for format, width, rows in (("e4m3", 4096, 4096), ("e2m1", 2048, 1)):
        codes = gh.spec((4096, width), "uint8")
        weights = gh.Dequantize(codes.mT, scales.mT, format)
        yield gh.Quantize(x, format), "amd"
        yield gh.Dequantize(codes, scales, format), "amd"
        yield gh.Gemm(gh.spec((rows, 4096), "bfloat16"), weights), "amd"


def device_library_ops():
    """These call erfc, exp, sin and others, which the fake hiprtc only pretends to link."""
    for dtype, activation in (("float32", "gelu"), ("float64", "gelu"), ("float64", "swish")):
        a = gh.spec((1000, 6, 6), dtype)
        yield gh.Gemm(a, a, activation=activation), "amd.simt"
    for x in (gh.spec((1000, 1), dtype) for dtype in ("float32", "float64")):
        yield elementwise.op(x, x), "amd"
    yield gh.Svd(gh.spec((1000, 12, 12))), "amd"


def cohorts(arch):
    if arch == "gfx942":
        yield paged_spec(8, 1, 4096, head_size=256), "amd.attention_d256_decode"
        yield paged_spec(400, 4096, 4096, dtype="float16"), "amd.attention_gfx942_dense_pipe"


@pytest.mark.parametrize("target_id", MACHINES)
def test_the_kernels_compile(target_id):
    arch = target_id.partition(":")[0]
    ops = [*typical_ops("amd"), *typical_attention("amd"), *typical_family("amd"), *mx_ops()]
    launches = distinct_launches([*ops, *device_library_ops(), *cohorts(arch)], arch)
    launches = thinned(launches, 2 if arch == "gfx942" else 4, list(MACHINES).index(target_id))
    kernels = [x.kernel for x in launches]
    result = compile_apart(kernels, target_id)
    assert result.returncode == 0, result.stderr.decode()
    for kernel, code in zip(kernels, pickle.loads(result.stdout), strict=True):
        assert (code[:4], code[48]) == (b"\x7fELF", MACHINES[target_id])
        assert f"{kernel.entry}.kd".encode() in code


def test_an_error_comes_with_the_compilers_log():
    result = compile_apart([Kernel("broken", "int x = missing;")], "gfx942")
    assert "CompileError: hiprtc could not compile broken" in result.stderr.decode()
    assert "undeclared identifier 'missing'" in result.stderr.decode()
