"""The driver's form of a launch's tensor maps. Each holds its array's address."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from glass_nvidia.driver import cuda
from glass_nvidia.hopper.tensor_maps import TensorMap
from glasshost.plugin import Frame, Values

_FORM = (
    cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
    cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # That is, with zeros.
)


class EncodedMaps:
    """One thread's. `parameters` is the launch's array of pointers: to each map, then to `rest`."""

    def __init__(
        self, maps: Sequence[TensorMap], frame: Frame, rest: int, call: Callable[..., Any]
    ) -> None:
        self._places, self._call = [frame.index(x.operand) for x in maps], call
        self._shapes = list(map(_shape, maps))
        self._addresses: list[int | None] = [None] * len(maps)
        self._encoded: list[Any] = [None] * len(maps)
        self._pointers = (ctypes.c_void_p * (len(maps) + 1))(*self._encoded, rest)
        self.parameters = ctypes.addressof(self._pointers)

    def fill(self, values: Values) -> None:
        for i, place in enumerate(self._places):
            if (address := values[place]) != self._addresses[i]:
                self._encoded[i] = self._call(
                    cuda.cuTensorMapEncodeTiled,
                    cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    len(self._shapes[i][0]),
                    address,
                    *self._shapes[i],
                    *_FORM,
                )
                self._pointers[i], self._addresses[i] = self._encoded[i].getPtr(), address


def _shape(x: TensorMap) -> tuple[list[Any], ...]:
    """The sizes, the strides, the box, and the steps within it."""
    wide = ([cuda.cuuint64_t(n) for n in each] for each in (x.sizes, x.byte_strides))
    narrow = ([cuda.cuuint32_t(n) for n in each] for each in (x.box, [1] * len(x.box)))
    return (*wide, *narrow)
