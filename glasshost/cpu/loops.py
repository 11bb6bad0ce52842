"""Compiling a function that is written in notation.py, and running it on NumPy arrays."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from itertools import count, islice
from typing import Any

from llvmlite import ir
from numpy.typing import NDArray

from glasshost.cpu import llvm
from glasshost.cpu.notation import Array, Number, Writer
from glasshost.cpu.threads import share
from glasshost.cpu.vectors import INDEX

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)

# An array's type, its number of axes, and whether its rows are dense. The code depends on these.
_Kind = tuple[Any, int, bool]


def run(
    source_hash: str,
    function: Callable[..., None],
    arrays: list[NDArray[Any]],
    items: int,
    fewest: int,
    **constants: Any,
) -> None:
    """Runs `function(writer, item, *arrays, **constants)` for each item, `fewest` to a thread.

    It computes in float64 if the first array has that type, and otherwise in float32.
    """
    kinds = [(x.dtype, x.ndim, x.strides[-1] == x.itemsize or x.shape[-1] < 2) for x in arrays]
    code = _compiled(source_hash, llvm.vector_bytes(), function, *kinds, **constants)
    fields = [y for x in arrays for y in (x.ctypes.data, *x.shape, *x.strides)]
    share(partial(_SIGNATURE(code.address), struct.pack(f"{len(fields)}q", *fields)), items, fewest)


@cache
def _compiled(
    source_hash: str, size: int, function: Callable[..., None], /, *kinds: _Kind, **constants: Any
) -> llvm.Function:
    def write() -> Any:
        bits = 64 if kinds[0][0].itemsize == 8 else 32
        parameters = "fields", "first", "end"
        w = Writer(ir.Module(), "loop", parameters, f"float{bits}", 8 * size // bits)
        fields = (Number(w, w.load(w.at(w.given["fields"], INDEX, i))) for i in count())
        arrays = []
        for own, ndim, is_dense in kinds:
            address, *sizes = islice(fields, 1 + 2 * ndim)
            if is_dense:
                sizes[-1] = w.constant(own.itemsize)
            arrays.append(Array(address, own.name, sizes[:ndim], sizes[ndim:]))
        for item in w.span(Number(w, w.given["first"]), Number(w, w.given["end"])):
            function(w, item, *arrays, **constants)
        w.ret_void()
        return w.module

    key = source_hash, function.__module__, function.__name__, str((size, kinds, constants))
    return llvm.Function("loop", key, write, optimise=True)
