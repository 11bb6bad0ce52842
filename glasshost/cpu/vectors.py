"""What the CPU's generated functions are written with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

INDEX, WORD = ir.IntType(64), ir.IntType(32)
_STORED = {
    "bool": ir.IntType(8),
    "int32": WORD,
    "int64": INDEX,
    "bfloat16": ir.IntType(16),
    "float16": ir.HalfType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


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

    def like(self, x: Any, element: Any) -> Any:
        """That type, or a vector of it if `x` is one."""
        return self.vector(element) if isinstance(x.type, ir.VectorType) else element

    def load_widened(self, address: Any, dtype: str, *, is_vector: bool = False) -> Any:
        """A real, an index or a truth value, from an element of that type."""
        kind = _STORED[dtype]
        x = self.load(self.at(address, self.vector(kind) if is_vector else kind), align=1)
        match dtype:
            case "bool":
                return self.icmp_unsigned("!=", x, x.type(0))
            case "int32":
                return self.sext(x, INDEX)
            case "float16":
                return self.fpext(x, self.like(x, self.real))
            case "bfloat16":
                bits = self.zext(x, self.like(x, WORD))
                return self.bitcast(self.shl(bits, bits.type(16)), self.like(x, self.real))
        return x

    def store_rounded(self, address: Any, dtype: str, x: Any) -> None:
        kind = self.like(x, _STORED[dtype])
        if dtype == "float16":
            x = self.fptrunc(x, kind)
        elif dtype == "bfloat16":  # The processor's own instruction would flush subnormals.
            bits = self.bitcast(x, words := self.like(x, WORD))
            half = self.add(self.and_(self.lshr(bits, words(16)), words(1)), words(0x7FFF))
            rounded = self.trunc(self.lshr(self.add(bits, half), words(16)), kind)
            x = self.select(self.fcmp_ordered("ord", x, x), rounded, kind(0x7FC0))
        self.store(x, self.at(address, kind), align=1)

    def transpose(self, vectors: list[Any], size: int) -> list[Any]:
        """Each square that the vectors' pieces of that size form, by rounds of interleaving."""
        half = size // 2
        low = [
            first + i // 2 + i % 2 * self.lanes
            for first in range(0, self.lanes, size)
            for i in range(size)
        ]
        for _ in range(size.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.shuffled(*x, [i + by for i in low]) for x in pairs for by in (0, half)]
        return vectors

    def splat(self, x: Any) -> Any:
        one = self.insert_element(self.vector(x.type)(ir.Undefined), x, WORD(0))
        return self.shuffled(one, one, [0] * self.lanes)

    def shuffled(self, x: Any, y: Any, places: Sequence[int]) -> Any:
        return self.shuffle_vector(x, y, ir.VectorType(WORD, len(places))([*places]))

    def smaller(self, x: Any, y: Any) -> Any:
        return self.select(self.icmp_signed("<", x, y), x, y)

    def intrinsic(self, name: str, *operands: Any, flags: Sequence[str] = ()) -> Any:
        """One of LLVM's functions of reals, such as "fma"."""
        lanes = f"v{self.lanes}" * (operands[-1].type == self.reals)
        result = self.real if name.startswith("vector.reduce") else operands[0].type
        function = self.declared(f"{name}.{lanes}f{8 * self.itemsize}", result, operands)
        return self.call(function, operands, fastmath=flags)

    def total(self, x: Any) -> Any:
        """The sum of a vector's lanes."""
        return self.intrinsic("vector.reduce.fadd", self.real(-0.0), x, flags=["reassoc"])

    def prefetch(self, address: Any) -> None:
        """For reading, into the second cache."""
        operands = self.at(address, ir.IntType(8)), WORD(0), WORD(2), WORD(1)
        self.call(self.declared("prefetch.p0", ir.VoidType(), operands), operands)

    def declared(self, name: str, result: Any, operands: Sequence[Any]) -> Any:
        own, signature = f"llvm.{name}", ir.FunctionType(result, [x.type for x in operands])
        return self.module.globals.get(own) or ir.Function(self.module, signature, own)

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
