"""The LLVM function `drive`, which runs any `compute` over a range of a batch.

For each vector of problems it transposes the arguments into slots, computes, and transposes the
results back. Every size and stride is an argument, so it is compiled once for each type.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from glasshost.cpu.vectors import INDEX, WORD, Vectors
from glasshost.ops.linalg.vectorised.operands import Row

# The rows of `table` are in this order: arguments that all problems share, the others, the results.
PARAMETERS = (
    *("addresses", "first", "last", "compute", "table", "sizes", "rank", "slot_count"),
    *("shared_count", "argument_count", "operand_count"),
)
# Shuffles within so many bytes are the cheapest on every processor.
_PIECE_BYTES = 16
_LINE_BYTES, _MOST_PREFETCHED_BYTES = 64, 1 << 14


def driver_module(dtype: str, lanes: int) -> ir.Module:
    return _Driver(dtype, lanes).module


class _Driver(Vectors):
    def __init__(self, dtype: str, lanes: int) -> None:
        super().__init__(ir.Module(), "drive", PARAMETERS, dtype, lanes)
        given, indices = self.given, self.vector(INDEX)
        self._piece = _PIECE_BYTES // self.itemsize
        self._iota = indices([*range(lanes)])
        # Each lane's address of the operand in hand, and for each axis its index in the batch.
        self._starts, self._indices = self.alloca(indices), self.alloca(indices, given["rank"])
        self._slots = self.alloca(self.reals, given["slot_count"])
        signature = ir.FunctionType(ir.VoidType(), [INDEX])

        with self.counting(given["first"], given["last"], lanes) as start:
            self._find_indices(start)
            is_first = self.icmp_signed("==", start, given["first"])
            loaded = self.select(is_first, INDEX(0), given["shared_count"])
            with self.counting(loaded, given["argument_count"]) as number:
                self._move(number, is_result=False)
            compute = self.inttoptr(given["compute"], signature.as_pointer())
            self.call(compute, [self.ptrtoint(self._slots, INDEX)])
            with self.counting(given["argument_count"], given["operand_count"]) as number:
                self._move(number, is_result=True)
        self.ret_void()

    def _find_indices(self, start: Any) -> None:
        """Lanes past the end repeat the last problem, and store the same results again."""
        given = self.given
        numbers, most = self.add(self.splat(start), self._iota), self.sub(given["last"], INDEX(1))
        self.store(self.smaller(numbers, self.splat(most)), self._indices)
        with self.counting(1, given["rank"]) as back:
            axis, rest = self.sub(given["rank"], back), self.load(self._indices)
            size = self.splat(self.load(self.at(given["sizes"], INDEX, axis)))
            self.store(quotient := self.udiv(rest, size), self._indices)
            self.store(self.sub(rest, self.mul(quotient, size)), self.gep(self._indices, [axis]))

    def _move(self, number: Any, is_result: bool) -> None:
        given, fields = self.given, INDEX(len(Row._fields))
        first = self.mul(number, self.add(fields, given["rank"]))

        def entry(place: Any) -> Any:
            return self.load(self.at(given["table"], INDEX, self.add(first, place)))

        row = Row(*(entry(INDEX(i)) for i in range(len(Row._fields))))
        address = self.load(self.at(given["addresses"], INDEX, row.place))
        self.store(self.splat(address), self._starts)
        with self.counting(0, given["rank"]) as axis:
            index, step = self.load(self.gep(self._indices, [axis])), entry(self.add(fields, axis))
            self.store(
                self.add(self.load(self._starts), self.mul(index, self.splat(step))), self._starts
            )
        self._prefetch_next(entry(self.sub(self.add(fields, given["rank"]), INDEX(1))))
        if not is_result:
            self._gather(row)

        starts, itemsize = self.load(self._starts), INDEX(self.itemsize)
        in_a_row = self.add(self.splat(self._start(0)), self.mul(self._iota, self.splat(itemsize)))
        are_apart = self.any(self.icmp_unsigned("!=", starts, in_a_row))
        has_pieces = self.and_(
            self.icmp_signed("==", row.element_stride, itemsize),
            self.icmp_signed(">=", row.length, INDEX(self._piece)),
        )
        done = self.append_basic_block()
        for kind, element in enumerate([ir.IntType(8), WORD] * is_result, 1):
            with self._case(self.icmp_signed("==", row.type, INDEX(kind)), done):
                self._move_elements(row, is_result, element)
        with self._case(self.not_(are_apart), done):
            self._move_vectors(row, is_result)
        with self._case(has_pieces, done):
            self._move_pieces(row, is_result)
        self._move_elements(row, is_result, self.real)
        self.branch(done)
        self.position_at_end(done)

    def _prefetch_next(self, stride: Any) -> None:
        """The processor does not foresee the next vector's problems, since lanes read in turns."""
        span = self.mul(stride, INDEX(self.lanes))
        with self.if_then(self.icmp_unsigned("<=", span, INDEX(_MOST_PREFETCHED_BYTES))):
            first = self.add(self._start(0), span)
            with self.counting(first, self.add(first, span), _LINE_BYTES) as address:
                self.prefetch(address)

    def _gather(self, row: Any) -> None:
        """Each lane's start moves from its index, which is valid, to the matrix that it picks."""
        for kind in (WORD, INDEX):
            has_kind = self.icmp_signed("==", row.index_bytes, INDEX(kind.width // 8))
            with self.if_then(has_kind), self.counting(0, INDEX(self.lanes)) as lane:
                start = self.gep(self.bitcast(self._starts, INDEX.as_pointer()), [lane])
                index = self.sext(self.load(self.at(self.load(start), kind)), INDEX)
                pool = self.load(self.at(self.given["addresses"], INDEX, row.pool_place))
                self.store(self.add(pool, self.mul(index, row.pool_stride)), start)

    def _move_vectors(self, row: Any, is_result: bool) -> None:
        """The batch is the fastest axis, so a slot is one stretch of memory."""
        with self._elements(row, 1) as (offset, slot):
            ours = self.gep(self._slots, [slot])
            theirs = self.at(self.add(self._start(0), offset), self.reals)
            source, target = (ours, theirs) if is_result else (theirs, ours)
            self.store(self.load(source, align=self.itemsize), target, align=self.itemsize)

    def _move_elements(self, row: Any, is_result: bool, element: Any) -> None:
        with self._elements(row, 1) as (offset, slot):
            ours = self.gep(self._slots, [slot])
            values = self.load(ours) if is_result else self.reals(ir.Undefined)
            if element == WORD:
                values = self.fptosi(values, self.vector(WORD))
            elif element != self.real:  # A failed problem's NaN is false.
                values = self.zext(
                    self.fcmp_ordered(">", values, self.reals(0.0)), self.vector(element)
                )
            for lane in range(self.lanes):
                theirs = self.at(self.add(self._start(lane), offset), element)
                if is_result:
                    self.store(self.extract_element(values, WORD(lane)), theirs)
                else:
                    values = self.insert_element(values, self.load(theirs), WORD(lane))
            if not is_result:
                self.store(values, ours)

    def _move_pieces(self, row: Any, is_result: bool) -> None:
        """Vector `i` has the pieces of lanes `i`, `i + size` and so on, or else of slot `i`."""
        size, kind = self._piece, ir.VectorType(self.real, self._piece)
        with self._elements(row, size) as (offset, slot):
            steps = (self.mul(row.element_slots, INDEX(i)) for i in range(size))
            ours = [self.gep(self._slots, [self.add(slot, x)]) for x in steps]

            def theirs(lane: int) -> Any:
                return self.at(self.add(self._start(lane), offset), kind)

            if is_result:
                for i, x in enumerate(self.transpose([*map(self.load, ours)], size)):
                    for first in range(0, self.lanes, size):
                        piece = self.shuffled(x, x, range(first, first + size))
                        self.store(piece, theirs(first + i), align=self.itemsize)
                return
            pieces = [self.load(theirs(lane), align=self.itemsize) for lane in range(self.lanes)]
            vectors = [self._joined(pieces[i::size]) for i in range(size)]
            for x, pointer in zip(self.transpose(vectors, size), ours, strict=True):
                self.store(x, pointer)

    def _joined(self, pieces: list[Any]) -> Any:
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self.shuffled(x, y, range(2 * x.type.count)) for x, y in pairs]
        return pieces[0]

    @contextmanager
    def _elements(self, row: Any, size: int) -> Iterator[tuple[Any, Any]]:
        """The offset and the slot of every `size`th. A line's last two pieces may overlap."""
        with self.counting(0, row.lines) as line, self.counting(0, row.length, size) as along:
            along = self.smaller(along, self.sub(row.length, INDEX(size)))

            def combined(line_step: Any, element_step: Any) -> Any:
                return self.add(self.mul(line, line_step), self.mul(along, element_step))

            slot = self.add(row.slot, combined(row.line_slots, row.element_slots))
            yield combined(row.line_stride, row.element_stride), slot

    @contextmanager
    def _case(self, condition: Any, done: ir.Block) -> Iterator[None]:
        with self.if_then(condition):
            yield
            self.branch(done)

    def _start(self, lane: int) -> Any:
        return self.load(self.gep(self.bitcast(self._starts, INDEX.as_pointer()), [INDEX(lane)]))
