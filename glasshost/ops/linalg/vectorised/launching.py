"""Compiling a task, and calling the driver with each call's addresses and numbers."""

import ctypes
import struct
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from glasshost.core.frame import Frame, Launcher, Values
from glasshost.core.matrices import Matrices
from glasshost.cpu import llvm
from glasshost.cpu.threads import share
from glasshost.ops.linalg.graph import Graph
from glasshost.ops.linalg.vectorised.compute import compute_module
from glasshost.ops.linalg.vectorised.driver import PARAMETERS, driver_module
from glasshost.ops.linalg.vectorised.operands import gathered_row_of, row_of
from glasshost.ops.linalg.vectorised.task import Task

_DRIVE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * (len(PARAMETERS) - 1))
# About 200 microseconds, which repays waking a thread. An element costs as much as several steps.
_WORK_FOR_A_THREAD, _ELEMENT_WORK = 4_000_000, 5


def launcher(task: Task, source_hash: str, frame: Frame) -> Launcher:
    launch, p = _Call(task, source_hash, frame).launch, frame.problem
    indices = [(name, x, frame.index(name)) for name, x in p.index_layouts.items()]

    def checked(values: Values, stream: int) -> None:
        p.check_indices({name: x.view(values[i]) for name, x, i in indices})
        launch(values, stream)

    return checked if indices else launch


class _Call:
    """It owns the code and the tables, of which the driver has only the addresses."""

    def __init__(self, task: Task, source_hash: str, frame: Frame) -> None:
        lanes, batch = llvm.vector_bytes() // np.dtype(task.dtype).itemsize, task.batch or (1,)
        self._compute = _compute(task.graph, task.dtype, lanes, source_hash)
        # Two threads may each load one, of which the cache keeps only one.
        self._driver = _driver(task.dtype, lanes, source_hash)
        self._drive = _DRIVE(self._driver.address)

        # A number is an operand that all problems share.
        number = Matrices("", task.dtype, 1, 1, 0, 0, (0,) * len(task.batch))
        operands = [task.arrays.get(name, number) for name in task.names]
        *slots, slot_count = accumulate((x.rows * x.columns for x in operands), initial=0)
        rows = [row_of(x, i, slots[i]) for i, x in enumerate(operands)]
        inputs, names = len(task.graph.arguments), [*task.names]
        is_shared = [x.is_shared for x in operands[:inputs]]
        for name, pool in task.pools.items():
            i, index = names.index(name), task.arrays[pool.index_name]
            rows[i] = gathered_row_of(pool, i, slots[i], index, len(names))
            is_shared[i] = index.is_shared
            names.append(pool.index_name)
        rows[:inputs] = [rows[i] for i in sorted(range(inputs), key=lambda i: not is_shared[i])]
        self._table, self._sizes = np.array(rows, np.int64), np.array(batch, np.int64)
        addresses = self._compute.address, self._table.ctypes.data, self._sizes.ctypes.data
        self._fixed = *addresses, len(batch), slot_count, sum(is_shared), inputs, len(operands)

        self._places = [*map(frame.index, names)]
        self._numbers = [i for i, x in enumerate(operands) if x is number]
        self._pack = struct.Struct(f"{len(names)}Q").pack
        self._real: Any = np.ctypeslib.as_ctypes_type(task.dtype)
        work = task.graph.work + _ELEMENT_WORK * slot_count
        self._count, self._fewest = task.count, (_WORK_FOR_A_THREAD // (work * lanes) + 1) * lanes

    def launch(self, values: Values, stream: int) -> None:
        addresses = [values[i] for i in self._places]
        numbers = {i: self._real(addresses[i]) for i in self._numbers}
        for i, x in numbers.items():
            addresses[i] = ctypes.addressof(x)
        drive = partial(self._drive, self._pack(*addresses))
        share(lambda first, last: drive(first, last, *self._fixed), self._count, self._fewest)


@lru_cache(maxsize=256)
def _compute(graph: Graph, dtype: str, lanes: int, source_hash: str) -> llvm.Function:
    key = source_hash, graph.digest, dtype, str(lanes)
    return llvm.Function("compute", key, partial(compute_module, graph, dtype, lanes))


@cache
def _driver(dtype: str, lanes: int, source_hash: str) -> llvm.Function:
    key = source_hash, dtype, str(lanes)
    return llvm.Function("drive", key, partial(driver_module, dtype, lanes))
