"""Samples of large products: some rows and columns of some matrices."""

import math
from collections.abc import Iterator
from typing import Any

from glasshost.ops.gemm.op import Gemm, Gemv
from glasshost.ops.gemm.reference import product_reference, reference
from glasshost.ops.quantize.cases.samples import dequantize_samples
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.quantize.reference import decoded, values_shape
from glasshost.verify.inputs import Pick, Synthetic
from glasshost.verify.oracle import Values
from glasshost.verify.sampled import Sample, Sampler, affordable, some_places, spread


def sampled_lines(op: Any) -> tuple[Values, Values, int]:
    """Rows and columns of a product's result, and how many matrices can have them sampled."""
    k = depth_of(op)
    rows, columns = (spread(n, affordable(k)) for n in op.out.shape[-2:])
    return rows, columns, affordable((len(rows) + len(columns)) * k)


def depth_of(op: Any) -> int:
    return int(shape_of(op.a)[-1])


def shape_of(x: Synthetic | Dequantize) -> tuple[int, ...]:
    return values_shape(x) if isinstance(x, Dequantize) else x.shape


def part_of(x: Synthetic | Dequantize | None, *picks: Pick) -> Any:
    """A factor is taken whole along K."""
    if isinstance(x, Dequantize):
        return decoded(x, *picks, axis=-1 if picks[-1] is None else -2)
    return None if x is None else x.take(*picks)


def product_sample(picks: tuple[Pick, ...], op: Any, a: Any, b: Any, **epilogue: Any) -> Sample:
    part = Gemm(a, b, activation=op.activation, **epilogue)
    return Sample("out", picks, product_reference(part, reference))


def with_expansions(own: Sampler) -> Sampler:
    """Adds the samples of each encoded factor that has an `out`."""

    def samples(op: Any) -> Iterator[Sample]:
        for factor, x in op.mx_factors.items():
            if x.out is not None and math.prod(x.out.shape):
                yield from dequantize_samples(x, f"{factor}_out")
        if math.prod(op.out.shape):
            yield from own(op)

    return samples


@with_expansions
def gemm_samples(op: Any) -> Iterator[Sample]:
    rows, columns, most = sampled_lines(op)
    for at in some_places(op.out.shape[:-2], most):
        a, b = part_of(op.a, *at, rows, None), part_of(op.b, *at, None, columns)
        c, bias = part_of(op.c, *at, rows, columns), part_of(op.bias, columns)
        yield product_sample(
            (*at, rows, columns), op, a, b, c=c, bias=bias, alpha=op.alpha, beta=op.beta
        )


@with_expansions
def gemv_samples(op: Any) -> Iterator[Sample]:
    rows = spread(op.out.shape[-1], affordable(k := depth_of(op)))
    for at in some_places(op.out.shape[:-1], affordable(len(rows) * k)):
        part = Gemv(
            part_of(op.a, *at, rows, None),
            op.x.take(*at, None),
            c=part_of(op.c, *at, rows),
            alpha=op.alpha,
            beta=op.beta,
            bias=part_of(op.bias, rows),
            activation=op.activation,
        )
        yield Sample("out", (*at, rows), product_reference(part, reference))
