"""All of the family's conformance cases."""

from collections.abc import Iterator

from glasshost.ops.attention.cases.examples import attention_examples
from glasshost.ops.attention.cases.invariance import invariance_cases
from glasshost.ops.attention.cases.latent import latent_cases
from glasshost.ops.attention.cases.masks import mask_cases
from glasshost.ops.attention.cases.parts import part_cases
from glasshost.ops.attention.cases.sweeps import attention_sweeps
from glasshost.verify.trial import Case


def cases() -> Iterator[Case]:
    yield from attention_examples()
    yield from attention_sweeps()
    yield from part_cases()
    yield from mask_cases()
    yield from latent_cases()
    yield from invariance_cases()
