"""Launches through MLX's `metal_kernel`, which writes the kernel's signature itself.

A `Kernel` for Metal defines an ordinary function, which launch.metal.in calls.
"""

import hashlib
import re
import struct
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import mlx.core as mx
import numpy as np

from glass_apple.runtime import mlx_errors
from glasshost.kit import ceil_div
from glasshost.plugin import (
    ArgumentBlock,
    CompileError,
    Declined,
    DeviceError,
    Frame,
    Kernel,
    Launch,
    Value,
    Values,
)

# MLX puts an input with fewer elements in `constant` space, which no `device` pointer accepts.
_FEWEST_ELEMENTS = 8
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class MetalKernel:
    """A prepared launch. Calling it adds the kernel to MLX's graph, and evaluates nothing."""

    def __init__(self, launch: Launch, frame: Frame) -> None:
        problem = frame.problem
        arrays = [x for x in launch.arguments if isinstance(x, Value) and x.type == "address"]
        *inputs, output = (x.name for x in arrays)
        if output != "out" or not set(inputs) <= problem.dtypes.keys():
            raise Declined("a Metal kernel takes operands only, and the last must be out")
        self._launch, self._result = launch, problem.result
        self._inputs = [(frame.index(x), _placeholder(problem.dtypes[x])) for x in inputs]
        self._output = frame.index(output)
        self._numbers = ArgumentBlock([x for x in launch.arguments if x not in arrays], frame)
        self._latest: tuple[bytes, mx.array | None] = b"", None
        self._compile()

    def __call__(self, values: Values, stream: int) -> None:
        slots = [values[index] for index, _ in self._inputs]
        block = self._numbers
        packed = struct.pack(block.format, *block.pick(values + block.constants))
        with mlx_errors:
            known, numbers = self._latest
            if numbers is None or packed != known:
                self._latest = packed, (numbers := _as_array(packed))
            arrays = [
                _in_device_space(slot.array, placeholder)
                for slot, (_, placeholder) in zip(slots, self._inputs, strict=True)
            ]
            is_lazy = any(slot.is_lazy for slot in slots)
            grid = self._launch.blocks, self._launch.block_rows
            values[self._output].array = self._add(
                [*arrays, numbers], self._result.shape, grid, is_lazy
            )

    def _compile(self) -> None:
        """MLX compiles as it evaluates, too late to choose again. So run it now, with no work."""
        zeros = _as_array(bytes(struct.calcsize(self._numbers.format)))
        try:
            with mlx_errors:
                mx.eval(self._add([*(x for _, x in self._inputs), zeros], (1,), (1, 1), False))
        except DeviceError as error:
            entry = self._launch.kernel.entry
            raise CompileError(f"Metal could not compile {entry}:\n{error}") from None

    def _add(
        self, inputs: list[mx.array], shape: Sequence[int], grid: tuple[int, int], is_lazy: bool
    ) -> mx.array:
        launch = self._launch
        function = mlx_function(
            launch.kernel, len(self._inputs), launch.threads, launch.shared_memory, is_lazy
        )
        results: list[mx.array] = function(
            inputs=inputs,
            output_shapes=[shape],
            output_dtypes=[getattr(mx, self._result.dtype)],
            grid=(grid[0] * launch.threads, grid[1], 1),
            threadgroup=(launch.threads, 1, 1),
        )
        return results[0]


@cache
def mlx_function(
    kernel: Kernel, inputs: int, threads: int, shared_bytes: int, is_lazy: bool
) -> Any:
    names = [f"input{i}" for i in range(inputs)]
    body = Template(files(__package__).joinpath("launch.metal.in").read_text("utf-8")).substitute(
        entry=kernel.entry,
        arrays=", ".join([*names, "output"]),
        shared_vectors=max(ceil_div(shared_bytes, 16), 1),
    )
    # MLX writes `[[kernel]]` straight after the header, so an attribute there is the kernel's.
    header = f"{_with_includes(kernel)}\n[[max_total_threads_per_threadgroup({threads})]] "
    return mx.fast.metal_kernel(
        name=f"{kernel.entry}_{hashlib.sha256((header + body).encode()).hexdigest()[:16]}",
        input_names=[*names, "numbers"],
        output_names=["output"],
        source=body,
        header=header,
        ensure_row_contiguous=is_lazy,
        compile_options={"math_mode": "safe"},
    )


def _with_includes(kernel: Kernel) -> str:
    """One text, with each header where it is first included."""
    unread = dict(kernel.headers)

    def expand(text: str) -> str:
        return _INCLUDE.sub(lambda x: expand(unread.pop(x[1], "")), text)

    return expand(kernel.source).replace("#pragma once\n", "")


@cache
def _placeholder(dtype: str) -> mx.array:
    return mx.array([0] * _FEWEST_ELEMENTS, getattr(mx, dtype))


def _in_device_space(array: mx.array | None, placeholder: mx.array) -> mx.array:
    if array is None or array.size == 0:
        return placeholder
    if array.size < _FEWEST_ELEMENTS:  # More elements, from the same address.
        return mx.broadcast_to(array, (_FEWEST_ELEMENTS, *array.shape))
    return array


def _as_array(packed: bytes) -> mx.array:
    words = max(ceil_div(len(packed), 8), _FEWEST_ELEMENTS)
    return mx.array(np.frombuffer(packed.ljust(8 * words, b"\0"), np.int64))
