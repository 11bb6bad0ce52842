"""cuBLASDx's headers, and what it takes to compile with them."""

import logging
import re
import threading
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from glasshost.plugin import DeviceError, Kernel

LIBRARY = "cuBLASDx"
ARCHITECTURES = tuple(f"sm_{x}" for x in (75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121))

_HINT = "install glass-nvidia with its extra [mathdx], or [mathdx-cu12] for CUDA 12"
_RELEASE = "25.6."
# The CUTLASS in that release does not compile with CCCL 3.3, and 3.2 is untried.
_FIRST_UNFIT_CCCL = 3_002_000
# Taken once and never given back, however many threads compile.
_announced = threading.Lock()


@dataclass(frozen=True)
class MathdxKernel(Kernel):
    """It includes cuBLASDx, and its blocks are rows of `team` threads."""

    team: int = 32


def version() -> str:
    try:
        return distribution("nvidia-mathdx").version
    except PackageNotFoundError:
        return ""


def compiler_options() -> tuple[str, ...]:
    """For NVRTC. Raises `DeviceError` if a header is missing."""
    if not (found := version()):
        raise DeviceError(f"cuBLASDx's headers were not found; {_HINT}")
    if not found.startswith(_RELEASE):
        raise DeviceError(f"nvidia-mathdx is {found}, and {_RELEASE}x is needed; {_HINT}")
    root = Path(str(distribution("nvidia-mathdx").locate_file("nvidia/mathdx")))
    folders = root / "include", root / "external/cutlass/include", *_cuda_headers()
    return (
        "--device-as-default-execution-space",
        f"-DGLASS_MATHDX={found.replace('.', '_')}",  # So that caches notice an upgrade.
        *(f"--include-path={x}" for x in folders),
    )


def unusable() -> str | None:
    try:
        compiler_options()
    except DeviceError as error:
        return str(error)
    return None


def announce_compiling() -> None:
    if _announced.acquire(blocking=False):
        logging.getLogger("glasshost").warning(
            "glasshost is compiling a cuBLASDx kernel. Each takes some 10 s, and is kept on disk."
        )


def _cuda_headers() -> list[str]:
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    try:
        runtime, cccl = map(find_nvidia_header_directory, ("cudart", "cccl"))
        if runtime is None or cccl is None:
            raise DeviceError(f"CUDA's runtime or CCCL headers were not found; {_HINT}")
        major = _macro(Path(runtime, "cuda_runtime_api.h"), "CUDART_VERSION") // 1000
        if major != (wanted := nvrtc.nvrtcVersion()[1]):
            raise DeviceError(f"{runtime} is of CUDA {major}, and NVRTC of {wanted}; {_HINT}")
        if _macro(Path(cccl, "cuda/std/__cccl/version.h"), "CCCL_VERSION") >= _FIRST_UNFIT_CCCL:
            raise DeviceError(f"{cccl} is too new for cuBLASDx; {_HINT}")
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"looking for CUDA's headers failed ({error}); {_HINT}") from None
    return [runtime, cccl]


def _macro(header: Path, name: str) -> int:
    found = re.search(rf"define\s+{name}\s+(\d+)", header.read_text("utf-8", "replace"))
    return int(found[1]) if found else 0
