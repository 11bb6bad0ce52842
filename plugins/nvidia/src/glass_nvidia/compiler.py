"""NVRTC. It needs no driver and no GPU."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from glass_nvidia import mathdx
from glass_nvidia.architectures import capability
from glass_nvidia.hopper.tensor_maps import HopperKernel
from glasshost.plugin import Kernel, RuntimeCompiler

INSTALL_HINT = "install glass-nvidia with its extra [cu13], or [cu12] for a CUDA 12 driver"


class _Nvrtc(RuntimeCompiler):
    name = "NVRTC"
    suffix = ".cu"

    def library_path(self) -> str | None:
        path: str | None = load_nvidia_dynamic_lib("nvrtc").abs_path
        return path

    def destroy(self, program: Any) -> None:
        nvrtc.nvrtcDestroyProgram(program)

    def _build(self, kernel: Kernel, flags: Sequence[str]) -> bytes:
        if isinstance(kernel, mathdx.MathdxKernel):
            mathdx.announce_compiling()
        return super()._build(kernel, flags)


COMPILER = _Nvrtc(
    version=nvrtc.nvrtcVersion,
    create=nvrtc.nvrtcCreateProgram,
    compile=nvrtc.nvrtcCompileProgram,
    log=(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
    binary=(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
)


def unusable(arch: str, driver_version: int) -> str | None:
    """Why NVRTC cannot make code that this card and driver load, if it cannot."""
    try:
        major, minor = COMPILER.version()
    except (RuntimeError, OSError):
        return f"NVRTC was not found; {INSTALL_HINT}"
    if major > (driver := driver_version // 1000):
        return f"NVRTC {major}.{minor} is too new for a CUDA {driver} driver; {INSTALL_HINT}"
    if capability(arch) not in COMPILER.call(nvrtc.nvrtcGetSupportedArchs)[0]:
        return f"NVRTC {major}.{minor} does not know {arch}; {INSTALL_HINT}"
    return None


def compile_kernel(kernel: Kernel, arch: str, *more_flags: str) -> bytes:
    """The kernel's cubin, from the cache if it is there."""
    flags = [f"--gpu-architecture={arch}", "--std=c++17"]
    if isinstance(kernel, HopperKernel):
        flags[0] += "a"
        flags.append("--device-as-default-execution-space")  # Or a generic lambda is the host's.
    # The kit spells out each fused multiply-add, so that no two kernels contract differently.
    # cuBLASDx leaves its own to the compiler.
    is_mathdx = isinstance(kernel, mathdx.MathdxKernel)
    flags += [*(mathdx.compiler_options() if is_mathdx else ["--fmad=false"]), *more_flags]
    if COMPILER.version() >= (12, 9):
        flags.append("--no-cache")  # Its own cache would only repeat ours, and starts the driver.
    return COMPILER.build(kernel, flags)
