"""`MoE` on the CPU: NumPy routes, gates and sums, round the two grouped products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glasshost.arrays import Layout
from glasshost.core.device import Device
from glasshost.core.frame import Frame, Launcher, Values
from glasshost.core.numpy_step import CPU_CANDIDATE
from glasshost.core.recipe import Recipe
from glasshost.ops.gemm.cpu_epilogue import Epilogue, widened
from glasshost.ops.moe.activation import CLAMPED_SWIGLU
from glasshost.ops.moe.problem import MoeProblem
from glasshost.ops.moe.products import OFFSETS, ROWS, SUMS, product_step, products_scratch

Arguments = dict[str, Any]

# For each pair, its place in the order of the experts.
_PLACES = "places"


@dataclass(frozen=True)
class _Stage:
    """Hands a function some operands and scratch as NumPy arrays, and the scalars."""

    function: Callable[[MoeProblem, Arguments], None]
    layouts: tuple[tuple[str, Layout], ...]

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        p: Any = frame.problem
        arrays = [(name, layout, frame.index(name)) for name, layout in self.layouts]
        scalars = [(name, frame.index(name)) for name in MoeProblem.scalars]

        def launch(values: Values, stream: int) -> None:
            arguments = {name: layout.view(values[i]) for name, layout, i in arrays}
            with np.errstate(all="ignore"):
                self.function(p, arguments | {name: values[i] for name, i in scalars})

        return launch


def _route(p: MoeProblem, x: Arguments) -> None:
    """Pairs with an id of -1 come first, where the products take them for padding."""
    p.check_indices(x)
    ids = x["ids"].ravel()
    order = ids.argsort(kind="stable")
    x[_PLACES].reshape(-1)[order] = np.arange(p.pairs)
    x[OFFSETS][...] = np.bincount(ids + 1, minlength=p.experts + 1).cumsum()
    x[ROWS][...] = x["x"][order // max(p.top_k, 1)]


def _activate(p: MoeProblem, x: Arguments) -> None:
    sums, width = x[SUMS], p.intermediate
    gate, up = sums[:, :width], sums[:, width:]
    if p.gate == "interleaved":
        gate, up = sums[:, ::2], sums[:, 1::2]
    low, high, alpha = (sums.dtype.type(x[name]) for name in MoeProblem.scalars)
    if p.activation == CLAMPED_SWIGLU:
        gate, up = np.minimum(gate, high), np.clip(up, low, high) + 1
        gate /= 1 + np.exp(-alpha * gate)
    else:
        gate = np.ascontiguousarray(gate)
        Epilogue(low=low, high=high, activation=p.activation).finish(gate, gate)
    x[ROWS][...] = gate * up if p.gate else gate


def _sum(p: MoeProblem, x: Arguments) -> None:
    total, weights = np.zeros(p.result.shape, p.sum_dtype), widened(x["weights"], p.sum_dtype)
    for j in range(p.top_k):
        term = x[SUMS][x[_PLACES][:, j]]
        term *= np.where(x["ids"][:, j] < 0, 0, weights[:, j])[:, None]
        total += term
    x["out"][...] = total


def recipe(p: MoeProblem) -> Recipe:
    first, second = product_step(p, "w_in"), product_step(p, "w_out")
    into, back = first.op.arrays(), second.op.arrays()
    places = Layout.contiguous((p.tokens, p.top_k), "int32")

    def stage(function: Callable[[MoeProblem, Arguments], None], *own: str, **more: Any) -> _Stage:
        return _Stage(function, (*((name, p.layouts[name]) for name in own), *more.items()))

    steps = (
        stage(_route, "x", "ids", places=places, offsets=into["offsets"], rows=into["x"]),
        first,
        stage(_activate, sums=into["out"], rows=back["x"]),
        second,
        stage(_sum, "ids", "weights", "out", places=places, sums=back["out"]),
    )
    scratch = products_scratch(p) | {_PLACES: places.nbytes}
    copies = ("x: gathered in the order of the experts",)
    return Recipe(CPU_CANDIDATE, p, steps, scratch, {"algorithm": "sorted"}, copies=copies)
