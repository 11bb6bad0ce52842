"""All of the family's conformance cases."""

from collections.abc import Iterator

from glasshost.ops.quantize.cases.blocks import block_cases
from glasshost.ops.quantize.cases.sweeps import mx_scaling_cases
from glasshost.verify.trial import Case


def cases() -> Iterator[Case]:
    yield from mx_scaling_cases()
    yield from block_cases()
