"""A kernel that calls a device function, and the check on it, for the emulator or a card."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import glasshost as gh
from glass_nvidia import DeviceFunction, device_function
from glasshost.arrays.layout import layout_of
from glasshost.verify import compare, reference
from glasshost.verify.oracle import Values

# Takes the function, the source of the kernel `caller` and its arrays, which it must update.
Run = Callable[[DeviceFunction, str, Sequence[Values]], None]

_CALLER = """
extern "C" __global__ void caller({T}* a, {T}* b, {T}* c, {T}* out) {{
  extern __shared__ __align__(16) char scratch[];
  {T}* reversed[4][{count}];
  for (int i = 0; i < {count}; ++i) {{
    const int j = {count} - 1 - i;
    reversed[0][i] = a + j * {0}, reversed[1][i] = b + j * {1};
    reversed[2][i] = c + j * {2}, reversed[3][i] = out + j * {3};
  }}
  {name}({alpha}, {4}, {5}, {beta}, {6}, {7}, scratch);
}}
"""


def check_device_function(op: gh.Gemm | gh.Gemv, run: Run, **how: Any) -> None:
    """For an op on NumPy arrays, with `c` and `out`, and no negative stride."""
    arrays, expected = list(op.arrays().values()), reference(op)
    specs = {name: layout_of(x, 0, name) for name, x in op.arrays().items()}
    function = device_function(op.replacing(specs), **how)
    is_batched = op.a.ndim > 2
    steps = [x.strides[0] if is_batched else 0 for x in specs.values()]
    operands = (
        [f"reversed[{i}]" for i in range(4)] if how.get("pointers") else ["a", "b", "c", "out"]
    )
    caller = _CALLER.format(
        *steps,
        *operands,
        T="double" if op.a.dtype == np.float64 else "float",
        count=len(op.a) if is_batched else 1,
        name=function.name,
        alpha=op.alpha,
        beta=op.beta,
    )
    # Twice, since a user's source may well have one function, and its headers, more than once.
    run(function, 2 * function.source + caller, arrays)
    compare(op.out, expected)


def examples() -> dict[str, gh.Gemm | gh.Gemv]:
    """New ones each time. Between them they have every kind of stride, and ragged tiles."""

    def normal(*shape: int, dtype: str = "float32") -> Values:
        return np.random.default_rng(shape).standard_normal(shape).astype(dtype)

    updated, nans = normal(3, 21, 19), np.full((2, 5), np.nan)
    return {
        "padded, transposed and in place": gh.Gemm(
            normal(3, 21, 24)[..., :17],
            normal(3, 19, 17).swapaxes(1, 2),
            c=updated,
            alpha=0.5,
            beta=-2.0,
            out=updated,
        ),
        "float64 that cuBLASDx has a tuned layout for": gh.Gemm(
            normal(48, 32, dtype="float64"),
            normal(32, 32, dtype="float64"),
            c=(wide := normal(48, 32, dtype="float64")),
            out=wide,
        ),
        "gemv with a c that is not read": gh.Gemv(
            normal(7, 5, dtype="float64").T,
            normal(14, dtype="float64")[::2],
            c=nans[0],
            beta=0,
            out=nans[1],
        ),
    }
