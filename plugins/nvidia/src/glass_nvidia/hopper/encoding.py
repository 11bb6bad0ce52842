"""The driver's form of a launch's tensor maps. Each holds its array's address."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from glass_nvidia.driver import cuda
from glass_nvidia.fleet import DRIVER_LIBRARY
from glass_nvidia.hopper.tensor_maps import RANK, FlatMap
from glasshost.plugin import Frame, Values

# Every kernel takes two maps, though it may use neither.
_MAPS, _MAP_BYTES = 2, 128
_POINTERS = struct.Struct(f"{_MAPS + 1}P")
# The four arrays in a `FlatMap`'s numbers, and the offsets of all but the first.
_SHAPE = struct.Struct(f"{RANK}q{RANK - 1}q8x{RANK}i{RANK}i")
_STRIDES, _BOX, _STEPS = 8 * RANK, 16 * RANK, 20 * RANK
# One piece of memory has padding, the aligned maps, the launch's pointers and the maps' shapes.
_Room = ctypes.c_char * (_MAP_BYTES + _MAPS * (_MAP_BYTES + _SHAPE.size) + _POINTERS.size)
_ELEMENTS = int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16)
_FORM = (
    int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
    int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
    int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
    int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # That is, with zeros.
)


class EncodedMaps:
    """One thread's. `parameters` is the launch's array of pointers: to each map, then to `rest`."""

    def __init__(
        self, maps: Sequence[FlatMap], frame: Frame, rest: int, checked: Callable[..., Any]
    ) -> None:
        self._checked, self._room = checked, _Room()
        room = ctypes.addressof(self._room)
        start = room + -room % _MAP_BYTES
        self.parameters = start + _MAPS * _MAP_BYTES
        _POINTERS.pack_into(self._room, self.parameters - room, start, start + _MAP_BYTES, rest)
        # For each map: its array's place in a call's values, its own address, and its numbers'.
        self._maps: list[tuple[int, int, int]] = []
        shape = self.parameters + _POINTERS.size
        for operand, numbers in maps:
            _SHAPE.pack_into(self._room, shape - room, *numbers)
            self._maps.append((frame.index(operand), start, shape))
            start, shape = start + _MAP_BYTES, shape + _SHAPE.size
        self._addresses: list[int | None] = [None] * _MAPS

    def fill(self, values: Values) -> None:
        for i, (place, _, _) in enumerate(self._maps):
            if values[place] != self._addresses[i]:
                self._checked(self.encode_tensor_maps, values)
                return

    def encode_tensor_maps(self, values: Values) -> tuple[Any]:
        """Those whose arrays have moved. One checked call asks for the context only once."""
        for i, (place, start, shape) in enumerate(self._maps):
            if (address := values[place]) != self._addresses[i]:
                self._addresses[i] = None  # In case it fails half-way.
                if (result := encode_tensor_map(start, address, shape))[0]:
                    return result
                self._addresses[i] = address
        return (0,)


def encode_tensor_map(to: int, address: int, shape: int) -> tuple[Any]:
    """`shape` is the address of a packed `_SHAPE`."""
    arrays = shape, shape + _STRIDES, shape + _BOX, shape + _STEPS
    status = _encoder()(to, _ELEMENTS, RANK, address, *arrays, *_FORM)
    return (status and cuda.CUresult(status),)


@cache
def _encoder() -> Callable[..., int]:
    """The driver's own function. The bindings' gives it a map that is not aligned as it must be."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    signature = ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)
    return signature(("cuTensorMapEncodeTiled", ctypes.CDLL(DRIVER_LIBRARY)))
