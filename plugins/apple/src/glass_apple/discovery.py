"""Finding the GPU, or the reason that there is none."""

import sys

from glasshost.plugin import Absent, Device, DeviceError, GpuFleet

fleet = GpuFleet("Metal")


def find_devices() -> list[Device | Absent]:
    if fleet.is_forked:
        return [Absent("metal", fleet.fork_message)]
    if sys.platform != "darwin" and not fleet.opened:
        return [Absent("metal", "Metal needs macOS on Apple silicon")]
    try:
        from glass_apple.device import open_device

        return fleet.open_all(1, lambda ordinal: open_device())
    except ImportError as error:
        return [Absent("metal", f"MLX cannot be imported; it needs an arm64 Python ({error})")]
    except DeviceError as error:
        return [Absent("metal", str(error))]
