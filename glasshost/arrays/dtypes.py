"""Element types. Inside glasshost a type is its NumPy name, whatever library the array is from."""

from functools import cache
from typing import Any

import numpy as np

from glasshost.errors import OpError

FLOATS = ("float64", "float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
# MX scales; and torch's type for a byte of two FP4 elements, which NumPy sees as uint8.
E8M0, FP4_PAIRS = "float8_e8m0fnu", "float4_e2m1fn_x2"

ITEMSIZE = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **dict.fromkeys((*FP8, E8M0, FP4_PAIRS), 1),
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}

_SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_NUMPY_NAMES = {np.dtype(x): x for x in ("float64", "float32", "float16", "int32", "int64")}


def dtype_name(dtype: Any, role: str) -> str:
    """The name of a type given as a string or as a NumPy, torch, CuPy, MLX or JAX type."""
    # NumPy works a type's name out each time that it is asked, which takes microseconds.
    if isinstance(dtype, np.dtype) and (name := _NUMPY_NAMES.get(dtype)):
        return name
    if isinstance(dtype, str):
        name = _SHORT_NAMES.get(dtype, dtype)
    elif type(dtype).__module__ in ("torch", "mlx.core"):
        name = str(dtype).rpartition(".")[2]
    else:
        try:
            known = np.dtype(dtype)
        except (TypeError, ValueError):
            name = repr(dtype)
        else:
            name = known.name
            if not known.isnative:
                raise OpError(f"{role}: has the other byte order; convert it with astype('{name}')")
    if name not in ITEMSIZE:
        raise OpError(f"{role}: unsupported type {name}; glasshost knows {', '.join(ITEMSIZE)}")
    return name


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", *FP8, E8M0):
        import ml_dtypes

        extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extension
    return np.dtype("uint8" if name == FP4_PAIRS else name)
