"""cuBLASDx's headers, and what it takes to compile with them."""

import logging
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from glasshost.plugin import DeviceError, Kernel

LIBRARY = "cuBLASDx"
ARCHITECTURES = tuple(f"sm_{x}" for x in (75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121))

_HINT = "install glass-nvidia with its extra [mathdx]"
_RELEASE = "25.6."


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


@cache
def announce_compiling() -> None:
    logging.getLogger("glasshost").warning(
        "glasshost is compiling a cuBLASDx kernel. Each takes several seconds, and is kept on disk."
    )


def _cuda_headers() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    folders = {name: find_nvidia_header_directory(name) for name in ("cudart", "cccl")}
    if missing := [name for name, folder in folders.items() if folder is None]:
        raise DeviceError(f"CUDA's headers ({', '.join(missing)}) were not found; {_HINT}")
    return list(folders.values())
