"""Conversions to and from quantised formats."""

from functools import partial

from glasshost.core.definition import OpDefinition, parts_of_package
from glasshost.ops.quantize.formats import QUANTIZED_FEATURES, SCALING_FEATURES
from glasshost.ops.quantize.op import Dequantize, Quantize

_part = parts_of_package(__name__)

_definition = partial(
    OpDefinition,
    features=SCALING_FEATURES | QUANTIZED_FEATURES,
    form_words=frozenset({"transposed"}),
    cpu=_part("cpu:recipe"),
    cases=_part("cases.suite:cases"),
    kernels=_part("kernels.candidates:portable"),
    self_tests=_part("cases.self_tests:attempts"),
    inputs=_part("cases.inputs:ScalingInputs"),
    command_line=_part("command_line:described"),
    survey=_part("survey:kinds"),
    benchmarks={"mx": _part("bench:benchmarks")},
)

DEFINITIONS = tuple(
    _definition(
        op=op,
        reference=_part(f"reference:{op.name}_reference"),
        samples=_part(f"cases.samples:{op.name}_samples"),
    )
    for op in (Quantize, Dequantize)
)
