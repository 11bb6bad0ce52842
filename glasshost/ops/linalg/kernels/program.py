"""One kernel for a graph: the team's code, with the staging round it and its shared memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div
from glasshost.kit.source import TYPES, Config, Definition, settled
from glasshost.kit.stage import Stage
from glasshost.ops.linalg.graph import Graph, matrix_shape
from glasshost.ops.linalg.kernels.code import REAL, Code, Instruction, Memory
from glasshost.ops.linalg.kernels.forms import Form
from glasshost.ops.linalg.kernels.lanes import Lanes
from glasshost.ops.linalg.kernels.lowering import Destination, lower
from glasshost.ops.linalg.kernels.rendering import rendered
from glasshost.ops.linalg.kernels.schedule import allocate, lifetimes, registers_needed, scheduled
from glasshost.ops.linalg.kernels.teams import Thread, cells

# What a compiler needs beside the values, for addresses and for the steps of a division.
_OTHER_REGISTERS = 16


class Arrangement(NamedTuple):
    lanes: int
    threads: int
    warp_size: int
    keeps_registers: bool = True
    # If not, each team reads and writes the caller's memory itself.
    is_staged: bool = True

    @property
    def problems(self) -> int:
        return self.threads // self.lanes


class TeamCode:
    """A graph's code for one team. A number is `number0`, and so on, by its place."""

    def __init__(
        self,
        graph: Graph,
        dtype: str,
        places: Sequence[Destination | None],
        arrangement: Arrangement,
    ) -> None:
        """`places` has each argument's, then each result's. A number or an empty one has none."""
        code, count = Code(dtype), len(graph.arguments)
        lanes, _, warp_size, keeps_registers, _ = arrangement
        team = Lanes(code, lanes, warp_size) if lanes > 1 else Thread(code)
        arguments = []
        for i, (argument, place) in enumerate(zip(graph.arguments, places, strict=False)):
            rows, columns = matrix_shape(argument.shape)
            if place and place.is_transposed:
                arguments.append(cells(place.memory, columns, rows).T)
            elif place:
                arguments.append(cells(place.memory, rows, columns))
            else:
                arguments.append(np.array([code.pure("name", REAL, detail=f"number{i}")]))
        with np.errstate(all="ignore"):
            lower(team, graph, arguments, places[count:], keeps_registers)
        self.instructions: list[Instruction] = scheduled(
            code, [x.memory for x in places[count:] if x]
        )
        self.registers = (
            registers_needed(self.instructions, ITEMSIZE[dtype] // 4) + _OTHER_REGISTERS
        )
        self.lifetimes: dict[Memory, tuple[float, float]] = {**lifetimes(self.instructions)}
        given = {x.memory for x in places if x}
        # Each with the elements from one problem's to the next. An odd count of vectors spreads
        # the problems over the banks.
        self.temporaries = {
            x: (ceil_div(x.rows * x.pitch, x.vector) | 1) * x.vector
            for x in self.lifetimes
            if x not in given
        }


@dataclass(frozen=True)
class _Operand:
    """`name` is its field in the kernel's `Arrays` and `Params`."""

    name: str
    form: Form
    stage: Stage | None

    @property
    def is_result(self) -> bool:
        return self.name.startswith("out")

    @cached_property
    def place(self) -> Destination:
        x, name, dtype = self.stage, self.name, self.form.dtype
        if x is None:
            strides = f"params.{name}.row", f"params.{name}.column"
            return Destination(Memory(name, self.form.rows, 0, 1, dtype, strides), False)
        vector = math.gcd(VECTOR_BYTES // ITEMSIZE[dtype], 0 if self.form.is_shared else x.slot)
        memory = Memory(name, x.operand.lines, x.pitch, vector, dtype)
        return Destination(memory, self.form.column_major)


class Program:
    def __init__(
        self, graph: Graph, dtype: str, forms: Sequence[Form | None], arrangement: Arrangement
    ) -> None:
        """`forms` has each argument's, then each result's. It is None where there is no array.

        A number that has the form of an index says whether that index is valid.
        """
        self.arrangement, self._dtype, count = arrangement, dtype, len(graph.arguments)
        numbers = {i: forms[i] for i, x in enumerate(graph.arguments) if x.is_number}
        self._numbers = [i for i, x in numbers.items() if not x]
        # For each of the other numbers, by its place: which index it checks.
        self.checks = {i: x.gather for i, x in numbers.items() if x and x.gather is not None}
        operands = [
            _Operand(f"in{i}" if i < count else f"out{i - count}", x, self._stage(x))
            if x and i not in numbers
            else None
            for i, x in enumerate(forms)
        ]
        self._code = TeamCode(graph, dtype, [x.place if x else None for x in operands], arrangement)
        self.registers, self.instructions = self._code.registers, self._code.instructions
        self._operands = [x for x in operands if x and x.place.memory in self._code.lifetimes]
        # The field of each array that it uses, with that array's place in `forms`.
        self.fields = {x.name: operands.index(x) for x in self._operands}
        gathers = (x.form.gather for x in self._operands if x.form.gather is not None)
        # The indices that it reads.
        self.gathers = sorted({*gathers, *self.checks.values()})
        self._staged = {x: x.stage for x in self._operands if x.stage}

        sizes = {
            x: arrangement.problems * slot * ITEMSIZE[x.dtype]
            for x, slot in self._code.temporaries.items()
        }
        lives = dict(self._code.lifetimes)
        for x, stage in self._staged.items():
            first, last = lives[x.place.memory]
            lives[x.place.memory] = (first, math.inf) if x.is_result else (0, last)
            sizes[x.place.memory] = stage.nbytes
        self._offsets, self._tables = allocate(sizes, lives)
        self.shared_bytes = self._tables + sum(x.starts_nbytes for x in self._staged.values())

    @cached_property
    def config(self) -> Config:
        lines = "".join(f"    {x}\n" for x in self._body())
        text = (
            "struct Generated {\n  template <typename Config>\n  static FUNC void run("
            f"Worker worker, Arrays arrays, THREAD const Params& params) {{\n{lines}  }}\n}};"
        )
        config: dict[str, Any] = {
            "Program": Definition("Generated", text, "small_problems.h"),
            "kResident": -1,  # The compiler chooses how many registers to use.
            "kLanes": self.arrangement.lanes,
            "kProblems": self.arrangement.problems,
        }
        table = self._tables
        for x, stage in self._staged.items():
            config[x.name.capitalize()] = stage.config(self._offsets[x.place.memory], table)
            table += stage.starts_nbytes
        return settled(config)

    def _stage(self, form: Form) -> Stage | None:
        x = self.arrangement
        if x.is_staged and form.gains_by_staging(x.lanes):
            return form.stage(x.problems, x.lanes, x.warp_size)
        return None

    def _body(self) -> Iterator[str]:
        is_one_warp = self.arrangement.threads == self.arrangement.warp_size
        barrier = "elementary::warp_barrier();" if is_one_warp else "barrier();"
        yield f"using Real = {TYPES[self._dtype]};"
        yield "const Seat<Config> seat(worker, params.batch.count);"
        yield "const int lane = seat.lane;"
        yield from (f"const Real number{i} = params.number{i};" for i in self._numbers)
        yield from self._indices()
        yield from self._pointers()
        inputs = [x.name for x in self._staged if not x.is_result]
        if not all(x.form.is_packed for x in self._staged):
            yield barrier
        if inputs:
            yield from (f"{x}_stage.fetch({x}_array);" for x in inputs)
            yield "copy_commit();"
            yield from (f"{x}_stage.fetch_leftover({x}_array);" for x in inputs)
            yield from ("copy_wait<0>();", barrier)
        yield from rendered(self.instructions, barrier, "UNROLL_BY(1)", "seat.has_problem")
        if results := [x.name for x in self._staged if x.is_result]:
            yield barrier
            yield from (f"{x}_stage.flush({x}_array);" for x in results)

    def _indices(self) -> Iterator[str]:
        """All are loaded before any is checked, so that the loads are in flight together."""
        staged = {x.form.gather for x in self._staged}
        for i in self.gathers:
            load = f"params.gather{i}.index(arrays.index{i}, params.batch"
            yield f"const int64 index{i} = {load}, seat.number);"
            if i in staged:
                other = f"{load}, staged_problem<Config>(worker, params.batch.count))"
                own = other if self.arrangement.lanes > 1 else f"index{i}"
                yield f"const int64 staged_index{i} = {own};"
        for place, i in self.checks.items():
            check = f"params.gather{i}.check(index{i}, params.error, kBadIndex{i})"
            yield f"const Real number{place} = Real({check});"

    def _pointers(self) -> Iterator[str]:
        for x in self._operands:
            name, element = x.name, "const " * (not x.is_result) + TYPES[x.form.dtype]
            # Metal has scratch as bytes, so no array comes with its type.
            yield f"const auto {name}_array = static_cast<GLOBAL {element}*>(arrays.{name});"
            i = x.form.gather
            if x.stage:
                kind = f"StageFor<Config, typename Config::{name.capitalize()}>"
                shift = "" if i is None else f", params.gather{i}.offset(staged_index{i})"
                yield f"const {kind} {name}_stage(worker, params.batch, params.{name}{shift});"
                yield f"SHARED {element}* {name} = {name}_stage.matrix(seat.problem).data;"
            else:
                own = f"params.batch.offset(seat.number, params.{name})"
                offset = own if i is None else f"params.gather{i}.offset(index{i})"
                yield f"GLOBAL {element}* {name} = {name}_array + {offset};"
        for memory, slot in self._code.temporaries.items():
            start = f"worker.shared_at<{TYPES[memory.dtype]}>({self._offsets[memory]})"
            yield f"SHARED {TYPES[memory.dtype]}* {memory.name} = {start} + seat.problem * {slot};"
