"""A mixture-of-experts layer."""

from glasshost.core.definition import OpDefinition, parts_of_package
from glasshost.ops.moe.op import MoE
from glasshost.ops.moe.problem import MOE_FEATURES, MOE_FORM_WORDS

_part = parts_of_package(__name__)

DEFINITIONS = (
    OpDefinition(
        op=MoE,
        features=MOE_FEATURES,
        form_words=MOE_FORM_WORDS,
        cpu=_part("cpu:recipe"),
        reference=_part("reference:moe_reference"),
        cases=_part("cases.suite:cases"),
        kernels=_part("kernels.composed:moe_candidates"),
        self_tests=_part("cases.self_tests:attempts"),
        inputs=_part("cases.inputs:MoeInputs"),
        samples=_part("cases.samples:moe_samples"),
        command_line=_part("command_line:described"),
        survey=_part("survey:kinds"),
        benchmarks={"moe": _part("bench:moe_benchmarks")},
    ),
)
