"""The built-in plugin."""

from glasshost.cpu.candidate import Numpy
from glasshost.cpu.device import CpuDevice
from glasshost.plugin import VendorPlugin

_DEVICE = CpuDevice()

plugin = VendorPlugin(
    "cpu", lambda: [_DEVICE], {"cpu": _DEVICE.target}.get, [Numpy()], interface_version=1
)
