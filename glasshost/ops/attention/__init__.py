"""Attention, the merging of its parts, and writes to its paged cache."""

from functools import partial

from glasshost.core.definition import OpDefinition, SuitePart, parts_of_package
from glasshost.ops.attention.merge import MergeAttention
from glasshost.ops.attention.op import Attention, PagedAttention
from glasshost.ops.attention.problem import ALL_FEATURES
from glasshost.ops.attention.write_cache import WriteCache

_part = parts_of_package(__name__)

_definition = partial(
    OpDefinition,
    features=ALL_FEATURES,
    cpu=_part("cpu:recipe"),
    reference=_part("reference:attention_reference"),
    cases=_part("cases.suite:cases"),
    kernels=_part("kernels.portable:candidates"),
    self_tests=_part("cases.self_tests:attempts"),
    inputs=_part("cases.inputs:AttentionInputs"),
    command_line=_part("command_line:described"),
    survey=_part("survey:kinds"),
    benchmarks={
        "attention": _part("bench.generic:benchmarks"),
        "hopper": _part("bench.hopper:benchmarks"),
        "model": SuitePart(_part("bench.model:benchmarks"), is_default=False),
        "cpu": SuitePart(_part("bench.cpu:benchmarks"), is_for_cpu=True),
    },
)

DEFINITIONS = (
    _definition(op=Attention, samples=_part("cases.samples:attention_samples")),
    _definition(op=PagedAttention, samples=_part("cases.samples:paged_attention_samples")),
    _definition(
        op=WriteCache,
        reference=_part("reference:write_cache_reference"),
        samples=_part("cases.samples:write_cache_samples"),
    ),
    _definition(
        op=MergeAttention,
        reference=_part("reference:merge_reference"),
        samples=_part("cases.samples:merge_samples"),
    ),
)
