"""Lazy arrays' real strides, put among a launch's numbers when MLX evaluates it."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

import mlx.core as mx
import numpy as np

from glass_apple.inputs import added_axes, as_words
from glass_apple.runtime import mlx_errors
from glasshost.plugin import Declined, DeviceError, Launch, Stride


class LazyStrides:
    """A kernel that copies the numbers, with each `Stride` replaced. It reads no array."""

    def __init__(
        self,
        launch: Launch,
        strides: Mapping[int, Stride],
        words: int,
        lazy: Mapping[str, mx.array],
    ) -> None:
        """`strides` are by their places among the `words` of the numbers."""
        found = {name: launch.stride_axes(name, x.shape) for name, x in lazy.items()}
        axes = {name: each for name, each in found.items() if each is not None}
        # The operands that the launch reads wherever they lie.
        self.followed = set(axes)
        self._operands = [name for name in axes if lazy[name].size > 1]
        if not self._operands:
            return
        # Each word's operand, or -1, and its axis.
        sources = np.full((words, 2), -1, np.int64)
        for word, (name, value) in strides.items():
            if name in self._operands and value in axes[name]:
                axis = axes[name][value] + added_axes(lazy[name])
                sources[word] = self._operands.index(name), axis
        self._sources = as_words(sources.tobytes())
        self._function = _define(len(self._operands))
        self._compile([lazy[name].dtype for name in self._operands])

    def patched(self, numbers: mx.array, arrays: Mapping[str, mx.array]) -> mx.array:
        """`arrays` are the very ones that the launch gets."""
        if not self._operands:
            return numbers
        return self._add([arrays[name] for name in self._operands], self._sources, numbers)

    def _compile(self, dtypes: Sequence[mx.Dtype]) -> None:
        """As for any kernel, while another candidate can still be chosen."""
        zeros = as_words(bytes(128))
        try:
            with mlx_errors:
                mx.eval(self._add([zeros.astype(x) for x in dtypes], zeros, zeros[:8]))
        except DeviceError as error:
            raise Declined(
                f"Metal could not compile the kernel that finds strides: {error}"
            ) from None

    def _add(self, arrays: Sequence[mx.array], sources: mx.array, numbers: mx.array) -> mx.array:
        results: list[mx.array] = self._function(
            inputs=[*arrays, sources, numbers],
            output_shapes=[numbers.shape],
            output_dtypes=[numbers.dtype],
            grid=(numbers.size, 1, 1),
            threadgroup=(1, 1, 1),
        )
        return results[0]


def _define(arrays: int) -> Any:
    names = [f"input{i}" for i in range(arrays)]
    # MLX binds an input's strides if the source mentions them.
    choices = " ".join(f"array == {i} ? {name}_strides[axis] :" for i, name in enumerate(names))
    body = Template(files(__package__).joinpath("strides.metal.in").read_text("utf-8"))
    return mx.fast.metal_kernel(
        name=f"strides_of_{arrays}",
        input_names=[*names, "sources", "numbers"],
        output_names=["output"],
        source=body.substitute(choices=choices),
        ensure_row_contiguous=False,
    )
