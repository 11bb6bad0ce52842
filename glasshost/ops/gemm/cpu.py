"""`Gemm` and `Gemv` on NumPy's `matmul`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasshost.arrays import Layout
from glasshost.core.device import Device
from glasshost.core.frame import Frame, Launcher, Values
from glasshost.core.matrices import Matrices
from glasshost.core.numpy_step import CPU_CANDIDATE
from glasshost.core.recipe import Recipe
from glasshost.ops.gemm.cpu_epilogue import Epilogue, widened
from glasshost.ops.gemm.problem import GemmProblem, MxProblem
from glasshost.ops.quantize.cpu import Scaling
from glasshost.ops.quantize.cpu_decoding import EncodedArray
from glasshost.ops.quantize.encoded import Encoded

Factor = NDArray[Any] | EncodedArray
# Given `a`, `b`, `out` and the epilogue, it writes `out`. Batch axes broadcast.
Product = Callable[[Any, Any, NDArray[Any], Epilogue], None]

# A view owns no memory, so it serves whatever lies at its address. A model's layers of one shape
# share a launcher, and each would otherwise spend as long on its views as on a small product.
_KEPT_VIEWS = 256
# The sums of a block this large stay in the cache while `_multiply_in_order` walks along k.
_BLOCK_ELEMENTS = 1 << 15


def recipe(problem: GemmProblem) -> Recipe:
    in_order = problem.numerics.batch_invariant
    product = partial(numpy_product, in_order=True) if in_order else numpy_product
    step = Multiply(problem.stacked(), product)
    encoded = [x.codes.name for x in problem.encoded]
    narrow = [x.name for x in (problem.a, problem.b) if x.dtype != problem.sum_dtype]
    copies = [f"{x}: widened to {problem.sum_dtype}" for x in narrow if x not in encoded]
    if encoded:
        copies.append(f"{', '.join(encoded)}: expanded to float32, the larger a piece at a time")
    if problem.out.dtype != problem.sum_dtype:
        copies.append(f"out: summed in a {problem.epilogue_dtype} buffer first")
    elif problem.c:
        copies.append("out: summed in a buffer first, if c lies in the same memory")
    details = {"algorithm": "in_order" if in_order else "matmul"}
    own = Recipe(CPU_CANDIDATE, problem, (step,), details=details, copies=tuple(copies))
    return after_expansions(own)


def after_expansions(product: Recipe) -> Recipe:
    """First it writes each `Dequantize` that has an `out`."""
    if not isinstance(problem := product.problem, MxProblem):
        return product
    steps = product.steps if problem.result.size else ()
    return replace(product, steps=(*map(Scaling, problem.expansions), *steps))


@dataclass(frozen=True)
class Multiply:
    """The step that hands `product` a problem's operands as NumPy arrays."""

    problem: GemmProblem
    product: Product

    def prepare(self, device: Device, frame: Frame) -> Launcher:
        p, product = self.problem, self.product
        a, b, c, bias, out = (
            _reader(x, p.batch, frame)
            for x in (p.a_encoded or p.a, p.b_encoded.T if p.b_encoded else p.b, p.c, p.bias, p.out)
        )
        scalars = itemgetter(*map(frame.index, GemmProblem.scalars))

        def launch(values: Values, stream: int) -> None:
            alpha, beta, low, high = scalars(values)
            epilogue = Epilogue(c(values), bias(values), alpha, beta, low, high, p.activation)
            with np.errstate(all="ignore"):
                product(a(values), b(values), out(values), epilogue)

        return launch


def numpy_product(
    a: Factor, b: Factor, out: NDArray[Any], epilogue: Epilogue, *, in_order: bool = False
) -> None:
    is_double = not isinstance(a, EncodedArray) and a.itemsize == 8
    sums = epilogue.sums_for(out, np.float64 if is_double else np.float32)
    _multiply(a, b, sums, in_order=in_order)
    epilogue.finish(sums, out)


def plain_product(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], epilogue: Epilogue) -> None:
    """With no epilogue and nothing to widen. Testing for those takes as long as a small product."""
    _matmul(a, b, out)


def _reader(
    x: Matrices | Encoded | None, batch: tuple[int, ...], frame: Frame
) -> Callable[[Values], Any]:
    if x is None:
        return lambda values: None
    if isinstance(x, Encoded):
        readers = {part.name: _reader(part, batch, frame) for part in x.parts}
        readers |= {name: itemgetter(frame.index(name)) for name in x.scalars.values()}
        return lambda values: EncodedArray.of(x, {name: y(values) for name, y in readers.items()})
    views, index = _Views(x.layout(batch)), frame.index(x.name)
    return lambda values: views[values[index]]


class _Views(dict[int, NDArray[Any]]):
    """By address. Each is made when it is first asked for."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __missing__(self, address: int) -> NDArray[Any]:
        if len(self) >= _KEPT_VIEWS:
            self.clear()
        self[address] = view = self._layout.view(address)
        return view


def _multiply(a: Factor, b: Factor, sums: NDArray[Any], *, in_order: bool) -> None:
    """`sums = a @ b`, in the type of `sums`. An encoded `b` comes transposed, so that k is last."""
    if isinstance(a, EncodedArray) and isinstance(b, EncodedArray):
        if math.prod(a.shape) <= math.prod(b.shape):
            a = a.values()
        else:
            b = b.values().swapaxes(-1, -2)
    a, b = (x if isinstance(x, EncodedArray) else widened(x, sums.dtype) for x in (a, b))
    if isinstance(a, EncodedArray):
        for rows in a.pieces():
            _multiply(a.values(rows), b, sums[..., rows, :], in_order=in_order)
    elif isinstance(b, EncodedArray):
        for columns in b.pieces():
            piece = b.values(columns).swapaxes(-1, -2)
            _multiply(a, piece, sums[..., columns], in_order=in_order)
    elif in_order and a.size:
        _multiply_in_order(a, b, sums)
    else:
        _matmul(a, b, sums)


def _matmul(a: NDArray[Any], b: NDArray[Any], sums: NDArray[Any]) -> None:
    if a.size:
        np.matmul(a, b, sums)
    else:
        sums[...] = 0


def _multiply_in_order(a: NDArray[Any], b: NDArray[Any], sums: NDArray[Any]) -> None:
    """Add the products by rising k. BLAS picks its order from the sizes, so it cannot serve."""
    rows = max(1, _BLOCK_ELEMENTS * sums.shape[-2] // sums.size)
    for first in range(0, sums.shape[-2], rows):
        block = np.zeros_like(sums[..., first : first + rows, :])
        for k in range(a.shape[-1]):
            block += a[..., first : first + rows, k, None] * b[..., k, None, :]
        sums[..., first : first + rows, :] = block
