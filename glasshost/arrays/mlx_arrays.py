"""MLX arrays on Metal. They may not be computed yet, so they have no address and no strides."""

from collections.abc import Callable, Hashable
from functools import partial

import mlx.core as mx

from glasshost.arrays.dtypes import dtype_name
from glasshost.arrays.layout import Layout
from glasshost.arrays.library import Array, ArrayLibrary, View
from glasshost.arrays.memory import METAL, Memory


class Mlx(ArrayLibrary):
    is_lazy = True

    def address(self, array: Array) -> int:
        return 0

    def signature(self, array: Array) -> Hashable:
        return array.shape, array.dtype

    def view(self, array: Array, role: str) -> View:
        layout = Layout.contiguous(array.shape, dtype_name(array.dtype, role))
        return View(layout, METAL, 0, writable=False)

    def allocator(self, layout: Layout, memory: Memory) -> Callable[[], Array]:
        return partial(mx.empty, layout.shape, getattr(mx, layout.dtype))
