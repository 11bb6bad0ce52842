"""The driver's form of a launch's tensor maps. Each holds its array's address."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from glass_nvidia.driver import cuda
from glass_nvidia.fleet import DRIVER_LIBRARY
from glass_nvidia.hopper.tensor_maps import TensorMap
from glasshost.plugin import Frame, Values

# Every kernel takes two maps, though it may use neither.
_MAPS, _MAP_BYTES = 2, 128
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
        self, maps: Sequence[TensorMap], frame: Frame, rest: int, checked: Callable[..., Any]
    ) -> None:
        self._checked, self._places = checked, [frame.index(x.operand) for x in maps]
        self._shapes = list(map(_shape, maps))
        self._addresses: list[int | None] = [None] * len(maps)
        self._room = ctypes.create_string_buffer(_MAP_BYTES * (_MAPS + 1))
        first = ctypes.addressof(self._room) + -ctypes.addressof(self._room) % _MAP_BYTES
        self._starts = [first + _MAP_BYTES * i for i in range(_MAPS)]
        self._pointers = (ctypes.c_void_p * (_MAPS + 1))(*self._starts, rest)
        self.parameters = ctypes.addressof(self._pointers)

    def fill(self, values: Values) -> None:
        for i, place in enumerate(self._places):
            if (address := values[place]) != self._addresses[i]:
                self._addresses[i] = None  # In case it fails half-way.
                self._checked(encode_tensor_map, self._starts[i], address, *self._shapes[i])
                self._addresses[i] = address


def encode_tensor_map(to: int, address: int, sizes: Any, *more: Any) -> tuple[Any]:
    return (cuda.CUresult(_encoder()(to, _ELEMENTS, len(sizes), address, sizes, *more, *_FORM)),)


@cache
def _encoder() -> Callable[..., int]:
    """The driver's own function. The bindings' gives it a map that is not aligned as it must be."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    signature = ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)
    return signature(("cuTensorMapEncodeTiled", ctypes.CDLL(DRIVER_LIBRARY)))


@lru_cache(maxsize=256)
def _shape(x: TensorMap) -> tuple[Any, ...]:
    """The sizes, the strides, the box, and the steps within it. The driver only reads them."""
    sizes, strides, box = x.sizes, x.byte_strides, x.box
    wide, narrow = ctypes.c_uint64 * len(sizes), ctypes.c_uint32 * len(box)
    return wide(*sizes), wide(*strides), narrow(*box), narrow(*[1] * len(box))
