"""A graph as an LLVM function, `compute(slots)`. It does what a GPU's thread does, in each lane.

A slot is a vector that holds one element of all the lanes' problems. The arguments' elements come
first, row by row, and then the results'.
"""

import math
from itertools import accumulate
from typing import Any

import numpy as np
from llvmlite import ir

from glasshost.cpu.vectors import INDEX, WORD, Vectors
from glasshost.ops.linalg.graph import Graph, matrix_shape
from glasshost.ops.linalg.kernels.code import BOOL, INT, REAL, Code, Instruction, Memory, type_of
from glasshost.ops.linalg.kernels.lowering import Destination, lower
from glasshost.ops.linalg.kernels.schedule import scheduled
from glasshost.ops.linalg.kernels.teams import Thread, cells

_ON_REALS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_ON_INTEGERS = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "|": "or_", ">>": "ashr"}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt", "fma": "fma"}


class _Lane(Thread):
    shares_loops = True


def compute_module(graph: Graph, dtype: str, lanes: int) -> ir.Module:
    code, count = Code(dtype), len(graph.arguments)
    own = (*(x.shape for x in graph.arguments), *(x.refs.shape for x in graph.results))
    shapes = [*map(matrix_shape, own)]
    memories = [Memory("", *shape, 1, dtype) for shape in shapes]
    arguments = [cells(x, x.rows, x.pitch) for x in memories[:count]]
    results = [Destination(x, False) if x.rows * x.pitch else None for x in memories[count:]]
    with np.errstate(all="ignore"):
        lower(_Lane(code), graph, arguments, results)
    firsts = dict(zip(memories, accumulate(map(math.prod, shapes), initial=0), strict=False))
    writer = _Writer(dtype, lanes, firsts)
    for x in scheduled(code, memories[count:]):
        writer.write(x)
    writer.ret_void()
    return writer.module


class _Writer(Vectors):
    def __init__(self, dtype: str, lanes: int, firsts: dict[Memory, int]) -> None:
        super().__init__(ir.Module(), "compute", ["slots"], dtype, lanes)
        self._firsts, self._values = firsts, dict[Instruction, Any]()
        self._types = {REAL: self.reals, INT: self.vector(WORD), BOOL: self.vector(ir.IntType(1))}
        # For each loop that is open: its first block, the one after it, its counter and its count.
        self._loops: list[tuple[ir.Block, ir.Block, Any, int]] = []
        # For each `if` that is open: the block after it, or None if its body is always run.
        self._branches: list[ir.Block | None] = []

    def write(self, x: Instruction) -> None:
        match x.op:
            case "variable":
                self._values[x] = self.local(self._types[x.type or ""])
                self.store(self._value(x.operands[0]), self._values[x])
            case "assign":
                self.store(self._value(x.operands[0]), self._values[x.detail])
            case "store":
                self.store(self._value(x.operands[2]), self._slot(x.detail))
            case "loop":
                self.store(INDEX(0), turn := self.local(INDEX))
                first, after = self.append_basic_block(), self.append_basic_block()
                self._loops.append((first, after, turn, x.detail))
                self.branch(first)
                self.position_at_end(first)
            case "break_unless":
                rest = self.append_basic_block()
                self.cbranch(self.any(self._value(x.operands[0])), rest, self._loops[-1][1])
                self.position_at_end(rest)
            case "end":
                first, after, turn, count = self._loops.pop()
                self.store(following := self.add(self.load(turn), INDEX(1)), turn)
                self.cbranch(self.icmp_signed("<", following, INDEX(count)), first, after)
                self.position_at_end(after)
            case "if":
                # Unless it is rare, some lane nearly always needs the body.
                self._branches.append(after := self.append_basic_block() if x.detail else None)
                if after is not None:
                    body = self.append_basic_block()
                    self.cbranch(self.any(self._value(x.operands[0])), body, after)
                    self.position_at_end(body)
            case "end_if":
                if (after := self._branches.pop()) is not None:
                    self.branch(after)
                    self.position_at_end(after)
            case "load" | "element" | "comment" | "barrier":
                pass
            case _:
                self._values[x] = self._computed(x, *map(self._value, x.operands))

    def _value(self, x: Any) -> Any:
        if not isinstance(x, Instruction):
            return self._types[type_of(x)](int(x))
        if x.op == "constant":
            return self.reals(float(x.detail))
        # An argument is loaded at each use, which costs less than a register or a spill.
        return self.load(self._slot(x.operands[0].detail)) if x.op == "element" else self._values[x]

    def _slot(self, address: Any) -> Any:
        return self.at(
            self.given["slots"], self.reals, self._firsts[address.memory] + address.offset
        )

    def _computed(self, x: Instruction, *operands: Any) -> Any:
        first = operands[0]
        match x.op:
            case "read":
                return self.load(first)
            case "negative":
                return self.fneg(first) if x.type == REAL else self.neg(first)
            case "select":
                return self.select(*operands)
            case "to_real":
                return self.sitofp(first, self.reals)
            case "with_high_bits":
                if self.itemsize == 8:
                    first = self.shl(self.zext(first, wide := self.vector(INDEX)), wide(32))
                return self.bitcast(first, self.reals)
            case "call":
                return self._call(x.detail, *operands)
        is_real = first.type == self.reals
        if method := (_ON_REALS if is_real else _ON_INTEGERS).get(x.detail):
            return getattr(self, method)(*operands)
        if is_real:
            return (self.fcmp_unordered if x.detail == "!=" else self.fcmp_ordered)(
                x.detail, *operands
            )
        return self.icmp_signed(x.detail, *operands)

    def _call(self, name: str, *operands: Any) -> Any:
        x = operands[0]
        if name in ("reciprocal", "rsqrt"):
            return self.fdiv(self.reals(1.0), self._call("sqrt", x) if name == "rsqrt" else x)
        if name == "high_bits":
            if self.itemsize == 4:
                return self.bitcast(x, self.vector(WORD))
            wide = self.vector(INDEX)
            return self.trunc(self.lshr(self.bitcast(x, wide), wide(32)), self.vector(WORD))
        # LLVM calls the C library's function for each lane, where the processor has none.
        return self.intrinsic(_INTRINSICS.get(name, name), *operands)
