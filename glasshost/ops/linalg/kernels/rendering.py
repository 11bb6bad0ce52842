"""A team's code as C++. Only our own words and numbers go into it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from glasshost.kit.source import TYPES
from glasshost.ops.linalg.kernels.code import REAL, Address, Instruction
from glasshost.ops.linalg.kernels.schedule import sums_across_barriers

_IN_PLACE = ("constant", "name", "negative", "element")


def rendered(
    instructions: list[Instruction], barrier: str, not_unrolled: str, stores_if: str = ""
) -> Iterator[str]:
    """The lines of a function's body. It needs `Real`, each memory's pointer and the names.

    `not_unrolled` goes before a loop. `stores_if` guards each store to the caller's memory.
    """
    depth, sums = 0, sums_across_barriers(instructions) if barrier else {}
    for x in instructions:
        yield from ("  " * depth + f"elementary::settle({_name(y)});" for y in sums.get(x, ()))
        depth -= x.op in ("end", "end_if")
        if line := barrier if x.op == "barrier" else _statement(x, stores_if):
            yield "  " * depth + f"{not_unrolled} " * (x.op == "loop") + line
        depth += x.op in ("loop", "if")


def _statement(x: Instruction, stores_if: str) -> str:
    own, kind = _name(x), "Real" if x.type == REAL else x.type
    operands = [*map(_name, x.operands)]
    match x.op:
        case "comment":
            return f"// {x.detail.capitalize()}."
        case "variable":
            return f"{kind} {own} = {operands[0]};"
        case "assign":
            return f"{_name(x.detail)} = {operands[0]};"
        case "loop":
            return f"for (int {own} = 0; {own} < {x.detail}; ++{own}) {{"
        case "if":
            return f"if ({operands[0]}) {{"
        case "end" | "end_if":
            return "}"
        case "break_unless":
            return f"if (!{operands[0]}) break;"
        case "load":
            return f"const auto {own} = {_load(x.detail)};"
        case "store":
            conditions = [operands[1], stores_if if x.detail.memory.strides else ""]
            guard = " && ".join(y for y in conditions if y not in ("true", ""))
            return f"if ({guard}) " * bool(guard) + _store(x.detail, operands[2:])
    # With initialisers, NVRTC's front end takes exponential time over a long chain of values.
    return "" if x.op in _IN_PLACE else f"{kind} {own}; {own} = {_expression(x, operands)};"


def _expression(x: Instruction, operands: list[str]) -> str:
    match x.op:
        case "binary":
            return f" {x.detail} ".join(operands)
        case "select":
            return "{} ? {} : {}".format(*operands)
        case "call":
            return f"elementary::{x.detail}({', '.join(operands)})"
        case "shuffle":
            return f"elementary::shuffle_xor({operands[0]}, {x.detail})"
        case "with_high_bits":
            return f"elementary::with_high_bits({operands[0]}, Real())"
        case "to_real":
            return f"Real({operands[0]})"
    return operands[0]


def _name(x: Any) -> str:
    if not isinstance(x, Instruction):
        return str(x).lower()
    match x.op:
        case "constant":
            return _literal(x.detail)
        case "name":
            return str(x.detail)
        case "negative":
            return f"(-{_name(x.operands[0])})"
        case "element":
            (load,) = x.operands
            return f"{_name(load)}.at[{x.detail}]" if load.detail.vector > 1 else _name(load)
    return f"v{x.number}"


def _literal(value: Any) -> str:
    """With the fewest digits that give the same number back, whatever NumPy's print options."""
    if math.isnan(value):
        return "elementary::with_high_bits(0x7fffffff, Real())"
    if math.isinf(value):
        bits = "0x7f800000" if value.itemsize == 4 else "0x7ff00000"
        return f"({'-' * bool(value < 0)}elementary::with_high_bits({bits}, Real()))"
    text = np.format_float_scientific(value, trim="0") + "f" * (value.itemsize == 4)
    return f"({text})" if text.startswith("-") else text


def _offset(at: Address) -> str:
    def term(constant: int, step: int) -> str:
        return f"{_name(at.index)} * {step} + {constant}" if step else str(constant)

    if not (strides := at.memory.strides):
        return term(at.offset, at.step)
    lines = term(at.row, at.down), term(at.column, at.across)
    return (
        " + ".join(f"({x}) * {y}" for x, y in zip(lines, strides, strict=True) if x != "0") or "0"
    )


def _load(at: Address) -> str:
    if at.vector == 1:
        return f"{at.memory.name}[{_offset(at)}]"
    pack = f"Pack<{TYPES[at.memory.dtype]}, {at.vector}>"
    return f"load_pack<{pack}>({at.memory.name} + ({_offset(at)}))"


def _store(at: Address, values: list[str]) -> str:
    element = TYPES[at.memory.dtype]
    if at.memory.dtype in ("bool", "int32"):
        values = [f"{x} > 0" if element == "bool" else f"int({x})" for x in values]
    if len(values) == 1:
        return f"{at.memory.name}[{_offset(at)}] = {values[0]};"
    pack = f"Pack<{element}, {len(values)}>{{{{{', '.join(values)}}}}}"
    return f"store_pack({at.memory.name} + ({_offset(at)}), {pack});"
