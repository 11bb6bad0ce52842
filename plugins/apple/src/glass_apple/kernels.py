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

from glass_apple.inputs import (
    as_words,
    in_device_space,
    mlx_type,
    placeholder,
    shape_for_bytes,
    with_type,
)
from glass_apple.runtime import mlx_errors, on_gpu
from glass_apple.strides import LazyStrides
from glass_apple.views import StridedSlot
from glasshost.kit.sizes import ceil_div
from glasshost.plugin import (
    ArgumentBlock,
    CompileError,
    Declined,
    DeviceError,
    Frame,
    Kernel,
    Launch,
    Stride,
    Values,
)

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class MetalKernel:
    """A prepared launch. Calling it adds the kernel to MLX's graph, and evaluates nothing."""

    def __init__(self, launch: Launch, frame: Frame) -> None:
        self._dtypes = frame.problem.dtypes | dict.fromkeys([*frame.scratch, ""], "uint8")
        self._dtypes |= {name: "uint8" for name, x in self._dtypes.items() if x == "int8"}
        shapes = {name: x.shape for name, x in frame.problem.outputs.items()}
        shapes |= {name: shape_for_bytes(nbytes) for name, nbytes in frame.scratch.items()}
        arrays, written = launch.addresses, launch.output_indices
        self._inputs = [name for i, name in enumerate(arrays) if i not in written]
        self._outputs = [arrays[i] for i in written]
        if not self._dtypes.keys() >= set(arrays):
            raise Declined("a Metal kernel's arrays must be operands or scratch")
        if not written or not shapes.keys() >= set(self._outputs):
            raise Declined("a Metal kernel's outputs must be results or scratch")
        self._launch, self._shapes = launch, [shapes[name] for name in self._outputs]
        self._is_output = tuple(i in written for i in range(len(arrays)))
        self._input_indices = {name: frame.index(name) for name in self._inputs if name}
        self._scratch = frame.scratch.keys() & self._inputs
        self._output_indices = [frame.index(name) for name in self._outputs]
        params = [x for x in launch.arguments if x.type != "address"]
        self._block = ArgumentBlock(params, frame)
        located = zip(self._block.offsets, params, strict=True)
        self._stride_words = {offset // 8: x for offset, x in located if isinstance(x, Stride)}
        self._latest: tuple[bytes, mx.array | None] = b"", None
        self._strides: LazyStrides | None = None
        self._compile()

    def __call__(self, values: Values, stream: int) -> None:
        slots = {name: values[index] for name, index in self._input_indices.items()}
        arrays = {"": None} | {name: slot.array for name, slot in slots.items()}
        lazy = {name: slot.array for name, slot in slots.items() if slot.is_lazy}
        with mlx_errors, on_gpu():
            params = self._packed(values)
            # A launch is prepared for one set of shapes, so this is needed only once.
            if lazy and self._strides is None:
                self._strides = LazyStrides(self._launch, self._stride_words, params.size, lazy)
            read_in_place = self._strides.read_in_place if self._strides else set()
            # `metal_kernel` copies less often than `mx.contiguous`, but cannot exempt an input.
            has_views = any(isinstance(x, StridedSlot) for x in slots.values())
            keeps_strides = has_views or bool(read_in_place)
            if keeps_strides:
                arrays |= {name: mx.contiguous(lazy[name]) for name in lazy.keys() - read_in_place}
            for name in self._scratch:  # A subproblem leaves its result there in its own type.
                if arrays[name] is not None:
                    arrays[name] = with_type(arrays[name], "uint8")
            arrays = {name: in_device_space(x, self._dtypes[name]) for name, x in arrays.items()}
            if self._strides:
                params = self._strides.patched(params, arrays)
            results = self._add(
                [*(arrays[name] for name in self._inputs), params],
                self._shapes,
                (self._launch.blocks, self._launch.block_rows),
                make_contiguous=bool(lazy) and not keeps_strides,
            )
        for index, result in zip(self._output_indices, results, strict=True):
            values[index].array = result

    def _packed(self, values: Values) -> mx.array:
        block = self._block
        packed = struct.pack(block.format, *block.pick(values + block.constants))
        known, params = self._latest
        if params is None or packed != known:
            self._latest = packed, (params := as_words(packed))
        return params

    def _compile(self) -> None:
        """Launches the kernel with zeroed parameters, which makes it return at once.

        MLX compiles a kernel when it evaluates it, which is too late to choose another candidate.
        """
        zeros = as_words(bytes(struct.calcsize(self._block.format)))
        try:
            with mlx_errors:
                inputs = [placeholder(self._dtypes[name]) for name in self._inputs]
                shapes = [(1,)] * len(self._outputs)
                mx.eval(self._add([*inputs, zeros], shapes, (1, 1), make_contiguous=False))
        except DeviceError as error:
            entry = self._launch.kernel.entry
            raise CompileError(f"Metal could not compile {entry}:\n{error}") from None

    def _add(
        self,
        inputs: list[mx.array],
        shapes: Sequence[Sequence[int]],
        grid: tuple[int, int],
        *,
        make_contiguous: bool,
    ) -> list[mx.array]:
        launch = self._launch
        function = mlx_function(
            launch.kernel, self._is_output, launch.threads, launch.shared_memory, make_contiguous
        )
        results: list[mx.array] = function(
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=[mlx_type(self._dtypes[name]) for name in self._outputs],
            grid=(grid[0] * launch.threads, grid[1], 1),
            threadgroup=(launch.threads, 1, 1),
        )
        return results


@cache
def mlx_function(
    kernel: Kernel,
    is_output: tuple[bool, ...],
    threads: int,
    shared_bytes: int,
    make_contiguous: bool,
) -> Any:
    """MLX binds the inputs and then the outputs. The body passes them on in the launch's order."""
    names = [f"{'output' if x else 'input'}{i}" for i, x in enumerate(is_output)]
    inputs = [name for name in names if name.startswith("input")]
    body = Template(files(__package__).joinpath("launch.metal.in").read_text("utf-8")).substitute(
        entry=kernel.entry,
        arrays=", ".join(names),
        shared_vectors=max(ceil_div(shared_bytes, 16), 1),
    )
    # MLX writes `[[kernel]]` straight after the header, so an attribute there is the kernel's.
    header = f"{_with_includes(kernel)}\n[[max_total_threads_per_threadgroup({threads})]] "
    return mx.fast.metal_kernel(
        name=f"{kernel.entry}_{hashlib.sha256((header + body).encode()).hexdigest()[:16]}",
        input_names=[*inputs, "params"],
        output_names=[name for name in names if name not in inputs],
        source=body,
        header=header,
        ensure_row_contiguous=make_contiguous,
        compile_options={"math_mode": "safe"},
    )


def _with_includes(kernel: Kernel) -> str:
    """The kernel's source, with each header pasted where it is first included."""
    unread = dict(kernel.headers)

    def expand(text: str) -> str:
        return _INCLUDE.sub(lambda x: expand(unread.pop(x[1], "")), text)

    return expand(kernel.source).replace("#pragma once\n", "")
