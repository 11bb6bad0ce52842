"""The checks of shapes and types that every product shares."""

from collections.abc import Mapping

from glasshost.arrays import Layout
from glasshost.arrays.dtypes import FLOATS
from glasshost.errors import OpError


def require_factors(layouts: Mapping[str, Layout], second: str, rank: int = 2) -> None:
    """`a`, and the second factor, which has `rank` axes beside its batch's."""
    for name, least in (("a", 2), (second, rank)):
        if name not in layouts:
            raise OpError(f"{name}: expected an array; got None")
        if len(shape := layouts[name].shape) < least:
            hint = "; Gemv takes a vector" if name == "b" and shape else ""
            raise OpError(f"{name}: has shape {shape}; expected at least {least} dimensions{hint}")
    a, b = layouts["a"].shape, layouts[second].shape
    if b[-rank] != a[-1]:
        expected = f"(..., {a[-1]})" if rank == 1 else f"(..., {a[-1]}, N)"
        raise OpError(f"{second}: has shape {b}; expected {expected}, since a has shape {a}")


def require_epilogue(layouts: Mapping[str, Layout], result: tuple[int, ...], rank: int) -> None:
    """The shapes of `c` and of the bias, for a result with `rank` axes beside its batch's."""
    if c := layouts.get("c"):
        sides = zip(c.shape[::-1], result[::-1][:rank], strict=False)
        if any(n not in (1, side) for n, side in sides):
            raise OpError(f"c: has shape {c.shape}, which does not broadcast to {result}")
    if (bias := layouts.get("bias")) and bias.shape != result[-1:]:
        is_by_row = rank == 2 and bias.shape == result[-2:-1]
        hint = "; to add t[i] to row i, pass c=t[:, None]" if is_by_row else ""
        raise OpError(f"bias: has shape {bias.shape}; expected {result[-1:]}{hint}")


def require_types(layouts: Mapping[str, Layout], first: str, second: str, result: str) -> None:
    types = {name: layout.dtype for name, layout in layouts.items()}
    for name, dtype in types.items():
        if dtype not in FLOATS:
            raise OpError(f"{name}: has type {dtype}; expected one of {', '.join(FLOATS)}")
    if types[second] != types[first]:
        raise OpError(
            f"{second}: has type {types[second]}; expected {first}'s type, {types[first]}"
        )
    allowed = dict.fromkeys((types[first], result, "float32"))
    for name in ("c", "bias"):
        if types.get(name, result) not in allowed:
            raise OpError(f"{name}: has type {types[name]}; expected {' or '.join(allowed)}")
