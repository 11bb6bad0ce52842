"""Matrix products on a GPU or the CPU, with the fastest kernel that is right."""

from typing import TYPE_CHECKING

from glasshost.arrays import DeviceArray, spec
from glasshost.errors import DeviceError, Error, OpError, UnsupportedError
from glasshost.ops import (
    Attention,
    Clamp,
    Dequantize,
    GatherGemm,
    Gemm,
    Gemv,
    GroupedGemm,
    MaskedGemm,
    PagedAttention,
    Quantize,
    SegmentedGemm,
    WriteCache,
)

if TYPE_CHECKING:
    from glasshost.dispatch import (
        Explanation,
        candidates,
        devices,
        explain,
        options,
        plan,
        run,
        to_device,
    )
    from glasshost.plugin import Device
    from glasshost.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "Attention",
    "Clamp",
    "Dequantize",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Explanation",
    "GatherGemm",
    "Gemm",
    "Gemv",
    "GroupedGemm",
    "MaskedGemm",
    "OpError",
    "PagedAttention",
    "Quantize",
    "SegmentedGemm",
    "UnsupportedError",
    "WriteCache",
    "candidates",
    "devices",
    "explain",
    "options",
    "plan",
    "run",
    "spec",
    "to_device",
    "tune",
]

if not TYPE_CHECKING:
    # pluggy and the entry-point machinery cost as much to import as NumPy, so they wait.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'glasshost' has no attribute {name!r}")
        from glasshost import dispatch, plugin, tuning

        namespace = globals()
        namespace.update({x: getattr(dispatch, x) for x in __all__ if x in dispatch.__all__})
        namespace.update(Device=plugin.Device, tune=tuning.tune)
        # While a module has this function, Python looks all its attributes up the slow way.
        namespace.pop("__getattr__", None)
        return namespace[name]

    def __dir__():
        return sorted({*globals(), *__all__})
