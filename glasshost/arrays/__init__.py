"""Reading and making NumPy, torch, CuPy, MLX and DLPack arrays."""

from glasshost.arrays.device_array import DeviceArray
from glasshost.arrays.layout import Layout, spec
from glasshost.arrays.library import Array, View
from glasshost.arrays.memory import DEFAULT_STREAM, HOST, METAL, Buffer, Memory, Place

__all__ = [
    "DEFAULT_STREAM",
    "HOST",
    "METAL",
    "Array",
    "Buffer",
    "DeviceArray",
    "Layout",
    "Memory",
    "Place",
    "View",
    "spec",
]
