"""How Hopper's kernels are put together and launched, and what their candidates share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

from glass_nvidia.architectures import Cuda
from glass_nvidia.hopper.tensor_maps import HopperKernel, MappedLaunch, TensorMap
from glasshost.kit.source import Config
from glasshost.ops.gemm.kernels.candidate import GemmCandidate
from glasshost.plugin import Kernel, Launch, Problem, Target

P = TypeVar("P", bound=Problem)

ARCHITECTURE = "sm_90"
# The name by which `Device.lacks` knows wgmma. Only a mock lacks it.
UNITS = "wgmma"
TYPES = ("float16", "bfloat16")

# As in warp_specialization.h: one producer warpgroup, and a consumer warpgroup for each 64 rows.
WARPGROUP_THREADS, WARPGROUP_ROWS = 128, 64
# The mbarriers and the scheduler pipeline, rounded up to the tiles' alignment.
CONTROL_BYTES = 1024


class Hopper(Cuda):
    """With this package's headers too."""

    @cached_property
    def sources(self) -> tuple[str, ...]:
        families = "glasshost.ops.{}.kernels", "glass_nvidia.{}"
        own = (x.format(name) for x in families for name in ("attention", "sparse", "moe"))
        return *super().sources, *own, "glass_nvidia.quantized", "glass_nvidia.hopper"

    def kernel(self, name: str, config: Config) -> Kernel:
        return HopperKernel(**vars(super().kernel(name, config)))


class _Mapped(Hopper):
    """For the kernels that take tensor maps."""

    entry_header = "mapped_entry.h"


HOPPER, MAPPED = Hopper(), _Mapped()


class HopperCandidate(GemmCandidate[P]):
    def __init__(self) -> None:
        super().__init__(HOPPER)
        self.needs = (UNITS, *self.needs)

    def excludes(self, problem: Problem, target: Target) -> str | None:
        elsewhere = target.arch != ARCHITECTURE and f"runs on {ARCHITECTURE}, not on {target.arch}"
        return super().excludes(problem, target) or elsewhere or None


def threads_for(rows: int) -> int:
    return WARPGROUP_THREADS * (1 + rows // WARPGROUP_ROWS)


def with_maps(
    launch: Launch, maps: Sequence[TensorMap], starts_early: bool = False
) -> MappedLaunch:
    fields: dict[str, Any] = vars(launch) | {"starts_early": starts_early, "maps": tuple(maps)}
    return MappedLaunch(**fields)
