"""What the host ships with. Dispatch loads it by name, as it does a plugin, and so knows no op."""

from dataclasses import replace

from glasshost.core.definition import Lazy
from glasshost.core.plugin import Plugin
from glasshost.cpu import plugin_with
from glasshost.dispatch.plugins import Registry, SelfTests
from glasshost.ops import attention, fuse, gemm, linalg, moe, quantize, sparse
from glasshost.ops.gemm.cpu_torch import Torch
from glasshost.ops.linalg.vectorised.candidate import Llvm

_FAMILIES = gemm, sparse, attention, quantize, linalg, fuse, moe
DEFINITIONS = [replace(x, is_traceable=True) for family in _FAMILIES for x in family.DEFINITIONS]


def install(registry: Registry) -> None:
    registry.register(Plugin(ops=DEFINITIONS, interface_version=1), "ops")
    registry.register(plugin_with(Llvm(), Torch()), "cpu")
    registry.self_tests = SelfTests(
        small=Lazy("glasshost.verify.self_test:self_test_fault"),
        real_size=Lazy("glasshost.verify.real_size:real_size_fault"),
    )
