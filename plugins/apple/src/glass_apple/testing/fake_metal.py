"""Stands where MLX's Metal back end would be. The rest of MLX is real."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx

from glass_apple.architectures import chip
from glass_apple.testing.deferred import Extent, deferred
from glass_apple.testing.emitted import MAX_GUARDED_BYTES, Emitted

_TF32_BITS = 0xFFFFE000
# What MLX compiles for, by macOS.
_METAL_VERSIONS = {"14": 310, "15": 320, "26": 400}

_metal_kernel, _matmul, _block_masked_mm = mx.fast.metal_kernel, mx.matmul, mx.block_masked_mm
_tracing = threading.Lock()


class FakeMetal:
    def __init__(self, arch: str, macos: str) -> None:
        self._arch = arch
        self._version = _METAL_VERSIONS.get(macos.partition(".")[0], 410)
        # Each launch that MLX has evaluated.
        self.history: list[Emitted] = []

    @contextmanager
    def beneath_mlx(self) -> Iterator[None]:
        info = {"architecture": self._arch, "device_name": f"Mocked {self._arch}"}
        with (
            mock.patch.object(mx.metal, "is_available", return_value=True),
            mock.patch.object(mx.fast, "metal_kernel", self._define),
            mock.patch.multiple(
                mx,
                gpu=mx.cpu,
                device_info=lambda device=None: info,
                empty=_empty,
                matmul=self._matmul,
                block_masked_mm=_masked_product,
            ),
        ):
            yield

    def _define(self, *arguments: Any, **definition: Any) -> Callable[..., list[mx.array]]:
        return partial(self._launch, _metal_kernel(*arguments, **definition))

    def _launch(self, kernel: Any, *, inputs: Sequence[mx.array], **request: Any) -> list[mx.array]:
        # Without Metal, MLX writes a launch only while it exports a function.
        events: list[dict[str, Any]] = []
        stand_ins = [mx.zeros(x.shape, x.dtype) for x in inputs]
        with _tracing:
            mx.export_function(events.append, lambda *x: kernel(inputs=x, **request), *stand_ins)
        (written,) = (x["arguments"] for x in events if x.get("name") == "CustomKernel")
        _, source, _, *sizes, _, ensure_row_contiguous = written[:11]

        launch = Emitted(source, tuple(sizes[:3]), tuple(sizes[3:]), self._version, self._record)
        if ensure_row_contiguous:
            inputs = [mx.contiguous(x) for x in inputs]
        (shape,), (dtype,) = request["output_shapes"], request["output_dtypes"]
        return [deferred(launch, inputs, shape, dtype)]

    def _record(self, launch: Emitted) -> None:
        self.history.append(launch)

    def _matmul(self, a: mx.array, b: mx.array, **options: Any) -> mx.array:
        """With NAX, MLX multiplies float32 matrices as TF32 unless it is told not to."""
        uses_nax = chip(self._arch).has_nax and self._version >= 400
        if uses_nax and os.environ.get("MLX_ENABLE_TF32") != "0" and a.dtype == mx.float32:
            rows = a.size // max(a.shape[-1], 1)  # A batch may be folded into them.
            if b.ndim > 1 and min(rows, b.shape[-1]) > 1:
                a, b = ((x.view(mx.uint32) & _TF32_BITS).view(mx.float32) for x in (a, b))
        return _matmul(a, b, **options)


def _masked_product(a: mx.array, b: mx.array, *arguments: Any, **options: Any) -> mx.array:
    if a.ndim > 1 and b.ndim > 1 and a.shape[-2] == 1 and 1 < b.shape[-1] < 4:
        raise RuntimeError("Unable to load kernel gemv_t_outmask: MLX ships none for this shape")
    return _block_masked_mm(a, b, *arguments, **options)


def _empty(shape: Sequence[int], dtype: mx.Dtype = mx.float32) -> mx.array:
    """It promises no values, so here they are NaNs."""
    return deferred(_poison, [], shape, dtype) if all(shape) else mx.zeros(shape, dtype)


def _poison(extents: Sequence[Extent]) -> None:
    (output,) = extents
    if output.high <= MAX_GUARDED_BYTES:
        ctypes.memset(output.first, 0xFF, output.high)
