"""The entry point. Importing it does not import MLX."""

from glass_apple.architectures import typical_target
from glass_apple.candidates import AppleSimt, AppleTiled, TiledNax
from glass_apple.discovery import find_devices
from glass_apple.library import MlxMatmul
from glasshost.plugin import VendorPlugin

_CANDIDATES = [AppleSimt(), AppleTiled(), TiledNax(), MlxMatmul()]

plugin = VendorPlugin("metal", find_devices, typical_target, _CANDIDATES, interface_version=1)
