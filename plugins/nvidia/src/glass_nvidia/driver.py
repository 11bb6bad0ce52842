"""The CUDA driver, with one status check."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cuda

from glass_nvidia.fleet import DRIVER_LIBRARY, fleet
from glasshost.plugin import GpuApi

__all__ = ["API", "bound_launch", "call", "cuda", "device_count", "explain"]

# Under this variable the bindings take stream 0 for the thread's own, so a launch must too.
_IS_PER_THREAD = os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0") != "0"
_LAUNCH = "cuLaunchKernelEx" + "_ptsz" * _IS_PER_THREAD


def _time_events(start: Any, end: Any) -> tuple[Any, float]:
    """The bindings call cuEventElapsedTime_v2, which drivers before 12.8 do not have."""
    milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(x)) for x in (start, end))
    status = _library().cuEventElapsedTime(ctypes.byref(milliseconds), *events)
    return cuda.CUresult(status), milliseconds.value


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(DRIVER_LIBRARY)


def bound_launch(config: Any, function: Any, pointers: int, extra: int) -> Callable[[], int]:
    """`cuLaunchKernelEx` on those, which must outlive it. It returns the status.

    The bindings would convert every argument at every launch, which doubles the cost of the call.
    """
    addresses = config.getPtr(), int(function), pointers, extra
    return partial(getattr(_library(), _LAUNCH), *map(ctypes.c_void_p.from_param, addresses))


API = GpuApi(
    allocate=cuda.cuMemAlloc,
    free=cuda.cuMemFree,
    allocate_host=cuda.cuMemHostAlloc,
    allocate_from_pool=cuda.cuMemAllocFromPoolAsync,
    free_in_order=cuda.cuMemFreeAsync,
    copy_to_device=cuda.cuMemcpyHtoDAsync,
    copy_to_host=cuda.cuMemcpyDtoHAsync,
    synchronize_stream=cuda.cuStreamSynchronize,
    is_capturing=cuda.cuStreamIsCapturing,
    wait_for_event=cuda.cuStreamWaitEvent,
    create_event=cuda.cuEventCreate,
    record_event=cuda.cuEventRecord,
    synchronize_event=cuda.cuEventSynchronize,
    time_events=_time_events,
    destroy_event=cuda.cuEventDestroy,
    load_module=cuda.cuModuleLoadData,
    find_function=cuda.cuModuleGetFunction,
)


def explain(status: Any) -> str:
    # Only a fork undoes cuInit, which may have been another library's.
    if fleet.is_forked or status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        return fleet.fork_message
    _, text = cuda.cuGetErrorString(status)
    return f"{(text or b'unknown error').decode()} ({status.name})"


call = fleet.checked(explain)


def device_count() -> int:
    call(cuda.cuInit, 0)
    return int(call(cuda.cuDeviceGetCount))
