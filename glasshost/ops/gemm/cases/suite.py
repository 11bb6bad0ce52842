"""All of the family's conformance cases."""

from collections.abc import Iterator

from glasshost.ops.gemm.cases.examples import dense_examples
from glasshost.ops.gemm.cases.float16_range import float16_range_cases
from glasshost.ops.gemm.cases.mx import mx_product_cases
from glasshost.ops.gemm.cases.quantized import quantized_product_cases
from glasshost.ops.gemm.cases.split_k import split_k_sweeps
from glasshost.ops.gemm.cases.sweeps import dense_sweeps
from glasshost.verify.trial import Case


def cases() -> Iterator[Case]:
    yield from dense_examples()
    yield from dense_sweeps()
    yield from split_k_sweeps()
    yield from mx_product_cases()
    yield from quantized_product_cases()
    yield from float16_range_cases()
