"""An operator for each op that is installed."""

from collections.abc import Callable
from functools import cache
from typing import Any

from glasshost.core.op import Op
from glasshost.dispatch import registry
from glasshost.integrations.torch.registration import operator_name, register
from glasshost.integrations.torch.schema import result_flag


@cache
def operator(name: str) -> Callable[..., Any]:
    return register(*_offered()[name])


def operator_names() -> list[str]:
    return list(_offered())


def _offered() -> dict[str, tuple[type[Op], str | None]]:
    ops = (x.op for x in registry().definitions.values() if x.op.has_fixed_arguments)
    return {operator_name(op, x): (op, x) for op in ops for x in (None, result_flag(op))}


# All at once, since a saved graph looks its operators up in `torch.ops.glasshost`.
for _name in operator_names():
    operator(_name)

# Those that the patched layers use.
gemm, quantize, dequantize = map(operator, ("gemm", "quantize", "dequantize"))
