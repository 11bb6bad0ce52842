"""The entry point. Importing it does not import MLX."""

from typing import Any

from glass_apple.architectures import typical_target
from glass_apple.candidates import AppleSimt, AppleTiled, TiledNax
from glass_apple.discovery import find_devices
from glass_apple.library import MlxMatmul
from glass_apple.write_cache import MlxWriteCache
from glasshost.plugin import Candidate, VendorPlugin

_CANDIDATES: list[Candidate[Any]] = [
    AppleSimt(),
    AppleTiled(),
    TiledNax(),
    MlxMatmul(),
    MlxWriteCache(),
]

plugin = VendorPlugin("metal", find_devices, typical_target, _CANDIDATES, interface_version=1)
