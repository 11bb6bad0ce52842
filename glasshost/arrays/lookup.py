"""Which library an array is from. None is imported until one of its arrays turns up."""

import sys
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from glasshost.arrays import dlpack
from glasshost.arrays.layout import MAX_ALIGNMENT, Layout, addressable
from glasshost.arrays.library import Array, ArrayLibrary, Matcher, OwnArray, Reader, View
from glasshost.arrays.numpy_arrays import CuPy, NumPy
from glasshost.errors import OpError


def _derives_from(kind: type, module: str, name: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and issubclass(kind, getattr(loaded, name, ()))


@cache
def _instance(library: type[ArrayLibrary]) -> ArrayLibrary:
    return library()


@lru_cache(maxsize=256)
def _torch_libraries(kind: type) -> tuple[ArrayLibrary, ...]:
    """For a kind of tensor: its library elsewhere, and on Metal. Nothing for any other type."""
    if not _derives_from(kind, "torch", "Tensor"):
        return ()
    from glasshost.arrays.torch_arrays import Torch, TorchOnMetal

    return _instance(Torch), _instance(TorchOnMetal)


def library_of(array: Array) -> ArrayLibrary | None:
    """The library, or None for a type that we know only through DLPack, if at all."""
    kind: type = type(array)
    if kind is np.ndarray:
        return _instance(NumPy)
    if torch_libraries := _torch_libraries(kind):
        return torch_libraries[bool(array.is_mps)]
    if issubclass(kind, OwnArray):
        return _instance(kind.library)
    if issubclass(kind, np.ndarray):
        return None if _derives_from(kind, "numpy.ma", "MaskedArray") else _instance(NumPy)
    if _derives_from(kind, "cupy", "ndarray"):
        return _instance(CuPy)
    if is_mlx(array) and sys.modules["mlx.core"].metal.is_available():
        from glasshost.arrays.mlx_arrays import Mlx

        return _instance(Mlx)
    return None


def is_mlx(array: Array) -> bool:
    return _derives_from(type(array), "mlx.core", "array")


def matcher_for(arrays: Sequence[Array]) -> Matcher:
    """Recognises operands like these. The caller sees to it that the same ones are None."""
    libraries = {
        i: library for i, x in enumerate(arrays) if x is not None and (library := library_of(x))
    }
    if len(set(libraries.values())) == 1 and (quick := libraries[0].matcher(arrays)):
        return quick
    checks = [
        (
            i,
            type(arrays[i]),
            x.signature,
            x.signature(arrays[i]),
            x.address,
            _misalignment(x.address(arrays[i])),
        )
        for i, x in libraries.items()
    ]

    def match(arrays: Sequence[Array]) -> tuple[int, ...] | None:
        addresses = [0] * len(arrays)
        for i, kind, signature_of, signature, address_of, misalignment in checks:
            array = arrays[i]
            if type(array) is not kind or signature_of(array) != signature:
                return None
            addresses[i] = address_of(array)
            if _misalignment(addresses[i]) != misalignment:
                return None
        return tuple(addresses)

    return match


def reader_for(arrays: Sequence[Array]) -> Reader | None:
    library, *others = {library_of(x) for x in arrays if x is not None}
    return library.reader(arrays) if library and not others else None


def _misalignment(address: int) -> int | None:
    return address % MAX_ALIGNMENT if address else None


def view_of(array: Array, role: str) -> tuple[View, object]:
    """Describe any array, and return what must stay alive for the view to hold."""
    if library := library_of(array):
        view, owner = library.view(array, role), library.storage(array)
    elif isinstance(array, Layout):
        raise OpError(f"{role}: a spec has no data; it stands in for an array in explain() only")
    elif issubclass(type(array), np.ndarray):
        raise OpError(f"{role}: the mask of a masked array would be ignored; call filled() first")
    elif isinstance(array, np.generic):
        raise OpError(f"{role}: is a NumPy scalar; expected an array, such as numpy.asarray gives")
    elif hasattr(array, "__dlpack__"):
        view, owner = dlpack.borrow(array, role)
    else:
        kind = type(array).__name__
        raise OpError(f"{role}: expected a NumPy, torch, CuPy, MLX or DLPack array; got {kind}")
    if view.address % view.layout.itemsize and view.layout.size:
        raise OpError(f"{role}: its address is not a multiple of {view.layout.itemsize} bytes")
    layout = addressable(view.layout, role)
    return view if layout is view.layout else view._replace(layout=layout), owner
