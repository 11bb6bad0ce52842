"""What follows from an op's declaration, for every op that is installed."""

import numpy as np
import pytest

import glasshost as gh
from glasshost.cli.explain import described_ops
from glasshost.core.fields import Setting
from glasshost.dispatch import registry
from glasshost.dispatch.operands import Operands
from glasshost.ops.fuse.cases.functions import leapfrog
from glasshost.plugin import Op, OpDefinition, Plugin, declared, read, written
from glasshost.testing.helpers import paged_spec

KEYS = gh.spec((9, 2, 16), "float16")
CACHE = gh.spec((4, 16, 2, 16), "float16")
OPS = [
    *(x.build(*[64] * len(x.form.split("x"))) for x in described_ops().values()),
    described_ops()["attention"].build(64, 64, unpaged=True),
    described_ops()["gemm"].build(64, 64, 64, c=True, format_a="e4m3", format_b="e2m1"),
    described_ops()["gemv"].build(64, 64, format_a="uint4:block=1x64,zeros=8,factor=fp32"),
    described_ops()["dequantize"].build(64, 64, format="int8:block=8x8,zeros=1,factor=2"),
    paged_spec(3, 1, 100),
    gh.WriteCache(KEYS, KEYS, CACHE, CACHE, gh.spec((9,), "int32")),
    gh.MergeAttention(KEYS, gh.spec((9, 2)), KEYS, gh.spec((9, 2))),
    leapfrog.op(gh.spec((9, 3)), gh.spec((3,)), gh.spec((9,)), 0.1, 0.5),
]
VALUES = [
    *(None, True, False, 0, 1, -1, 32, 5000, 0.0, 1.0, 0.5, 1e-60, gh.Clamp(0, 1), gh.Clamp(0, 2)),
    *("relu", "float16", "e5m2", "rceil", "bhld", (8, 8), (8.0, 8), (True, 8), 256),
]


def problem_or_error(op):
    try:
        return Operands(op, allow_specs=True).problem
    except gh.OpError:
        return "invalid"


def test_every_op_is_among_these():
    assert {op.name for op in OPS} == registry().definitions.keys()


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_ops_that_share_a_key_share_a_problem(op):
    """Or a cached call would run the kernel of the other."""
    for name in (x.name for x in op.fields if isinstance(x.kind, Setting) or x.kind.number):
        problems = {}
        for value in VALUES:
            try:
                key = (other := op.replacing({name: value})).unpack()[1]
            except gh.OpError:
                continue
            assert problems.setdefault(key, problem_or_error(other)) == problem_or_error(other), (
                name
            )


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_traced_shapes_and_values_are_those_of_the_problem(op):
    problem = Operands(op, allow_specs=True).problem
    outputs = {name: (x.shape, x.dtype) for name, x in problem.outputs.items() if op.outputs}
    assert op.result_shapes(op.arrays()) == outputs
    arrays, _, scalars = op.unpack()
    assert (len(arrays), op.scalars) == (len(problem.operands), problem.scalars)
    assert len(scalars) == len(op.scalars)
    assert {x: y for x, y in zip(op.operands, arrays, strict=True) if y} == op.arrays()


@declared
class Copy(Op):
    name = "copy"

    a: object = read()
    out: object = written(default=None)

    def result_shapes(self, operands):
        return {"out": operands["a"]}


def test_an_op_that_no_plugin_defines_is_refused():
    with pytest.raises(gh.OpError, match="no plugin defines Copy"):
        gh.run(Copy(np.ones(3)))


def test_a_definition_needs_a_reference():
    with pytest.raises(TypeError, match="copy has no reference"):
        OpDefinition(op=Copy, cpu=print, reference=None, cases=list)


def test_an_ops_name_is_taken_once():
    with pytest.raises(ValueError, match="another plugin has an op named Gemm"):
        registry().register(Plugin(ops=[registry().definitions["gemm"]], interface_version=1))


def test_kernels_that_fail_to_load_cost_no_vendor_its_own(install):
    parts = {"cpu": print, "reference": print, "cases": list, "kernels": lambda dialect: 1 / 0}
    install(Plugin(ops=[OpDefinition(op=Copy, **parts)], interface_version=1))
    assert "ZeroDivisionError" in registry().failures["nvidia's kernels of copy"]
    assert "nvidia.simt" in registry().candidates


def test_a_field_must_say_what_it_is():
    with pytest.raises(TypeError, match=r"Vague\.lower is not declared"):

        @declared
        class Vague(Op):
            lower: bool = True


def test_a_misspelt_argument_is_not_ignored():
    with pytest.raises(AttributeError):
        gh.Gemm(None, None).aplha = 2
