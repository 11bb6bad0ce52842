"""What the CPU's generated functions are written with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

INDEX, WORD = ir.IntType(64), ir.IntType(32)


class Vectors(ir.IRBuilder):  # type: ignore[misc]
    """Builds one function. It returns nothing, and takes integers, addresses among them."""

    def __init__(
        self, module: ir.Module, name: str, parameters: Sequence[str], dtype: str, lanes: int
    ) -> None:
        function = ir.Function(
            module, ir.FunctionType(ir.VoidType(), [INDEX] * len(parameters)), name
        )
        super().__init__(function.append_basic_block())
        self.given = dict(zip(parameters, function.args, strict=True))
        self.lanes, self.itemsize = lanes, np.dtype(dtype).itemsize
        self.real = ir.FloatType() if dtype == "float32" else ir.DoubleType()
        self.reals = self.vector(self.real)

    def vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    def local(self, kind: Any) -> Any:
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.block)
            return self.alloca(kind)

    def at(self, address: Any, kind: Any, index: Any = 0) -> Any:
        """A pointer into the array of that type which starts there."""
        pointer = self.inttoptr(address, kind.as_pointer())
        return self.gep(pointer, [INDEX(index) if isinstance(index, int) else index])

    def splat(self, x: Any) -> Any:
        one = self.insert_element(self.vector(x.type)(ir.Undefined), x, WORD(0))
        return self.shuffled(one, one, [0] * self.lanes)

    def shuffled(self, x: Any, y: Any, places: Sequence[int]) -> Any:
        return self.shuffle_vector(x, y, ir.VectorType(WORD, len(places))([*places]))

    def smaller(self, x: Any, y: Any) -> Any:
        return self.select(self.icmp_signed("<", x, y), x, y)

    def intrinsic(self, name: str, *operands: Any) -> Any:
        """One of LLVM's functions of reals, such as "fma"."""
        own = f"llvm.{name}.v{self.lanes}f{8 * self.itemsize}"
        signature = ir.FunctionType(self.reals, [self.reals] * len(operands))
        declared = self.module.globals.get(own) or ir.Function(self.module, signature, own)
        return self.call(declared, operands)

    def any(self, conditions: Any) -> Any:
        mask = ir.IntType(self.lanes)
        return self.icmp_unsigned("!=", self.bitcast(conditions, mask), mask(0))

    @contextmanager
    def counting(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        before, (test, body, after) = self.block, (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        (number := self.phi(INDEX)).add_incoming(
            INDEX(start) if isinstance(start, int) else start, before
        )
        self.cbranch(self.icmp_signed("<", number, stop), body, after)
        self.position_at_end(body)
        yield number
        number.add_incoming(self.add(number, INDEX(step)), self.block)
        self.branch(test)
        self.position_at_end(after)
