"""A device over a runtime in CUDA's mould, which HIP shares: a plugin names the functions."""

import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

from glasshost.arrays import DEFAULT_STREAM, Buffer
from glasshost.core.device import Absent, Device
from glasshost.core.error_flags import ErrorFlags
from glasshost.core.frame import Frame
from glasshost.core.kernel import ArgumentBlock, Constant, Kernel, Launch
from glasshost.errors import DeviceError

Function = Callable[..., tuple[Any, ...]]

_EVENT_WITHOUT_TIMING, _RELAXED_CAPTURE, _NOT_SUPPORTED = 2, 2, 801
_PORTABLE_AND_MAPPED = 3
_KEPT_BYTES, _KEPT_STREAMS = 32 << 20, 8

_VECTOR_BYTES, _VECTORS_PER_THREAD, _READ_THREADS = 16, 4, 256
# The store next to never happens, but the compiler has to keep the loads that decide it.
_READ_MEMORY = Kernel(
    "read_memory",
    f"""
#if defined(__HIP__)  // Clang's built-ins need none of HIP's headers.
#define GLOBAL __attribute__((global))
#define BLOCK __builtin_amdgcn_workgroup_id_x()
#define THREAD __builtin_amdgcn_workitem_id_x()
#elif defined(__CUDACC__)
#define GLOBAL __global__
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#else
#define GLOBAL
#define BLOCK emulator::block_index.x
#define THREAD emulator::thread_index.x
#endif

struct alignas({_VECTOR_BYTES}) Vector {{ unsigned x, y, z, w; }};

extern "C" GLOBAL void read_memory(Vector* vectors) {{
  Vector* own = vectors + BLOCK * {_VECTORS_PER_THREAD * _READ_THREADS} + THREAD;
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < {_VECTORS_PER_THREAD}; ++i) {{
    const Vector vector = own[i * {_READ_THREADS}];
    bits ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }}
  if (bits == 0x9e3779b9u) own->x = 0;
}}
""",
)


class _KeptScratch(threading.local):
    """A thread's small scratch for each stream. Even a pool's allocation slows a short call."""

    def __init__(self) -> None:
        self.by_stream: dict[int, Buffer] = {}


class _NotSupported(DeviceError):
    pass


class GpuApi(NamedTuple):
    """Each takes the arguments of the CUDA driver's function, and returns (status, *results)."""

    allocate: Function
    free: Function
    allocate_host: Function
    allocate_from_pool: Function
    free_in_order: Function
    copy_to_device: Function
    copy_to_host: Function
    synchronize_stream: Function
    is_capturing: Function
    wait_for_event: Function
    create_event: Function
    record_event: Function
    synchronize_event: Function
    time_events: Function
    destroy_event: Function
    load_module: Function
    find_function: Function


class GpuFleet:
    """A runtime's devices, each opened once, and the check on every call into it."""

    def __init__(self, runtime: str) -> None:
        self.opened: dict[int, Device | Absent] = {}
        self.is_forked = False
        self.fork_message = (
            f"{runtime} was started before this process was forked, and cannot be used in it; "
            "use multiprocessing's 'spawn' or 'forkserver' start method"
        )
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def open_all(
        self, count: int, open_one: Callable[[int], Device | Absent]
    ) -> list[Device | Absent]:
        with self._lock:
            for ordinal in set(range(count)) - self.opened.keys():
                self.opened[ordinal] = open_one(ordinal)
            return [self.opened[ordinal] for ordinal in range(count)]

    def checked(self, explain: Callable[[Any], str]) -> Callable[..., Any]:
        """A way to call functions that raises on a bad status, and returns the first result."""

        def call(function: Function, *arguments: object) -> Any:
            if self.is_forked:
                raise DeviceError(self.fork_message)
            status, *results = function(*arguments)
            if status:
                kind = _NotSupported if status == _NOT_SUPPORTED else DeviceError
                raise kind(f"{function.__name__} failed: {explain(status)}")
            return results[0] if results else None

        return call

    def _after_fork(self) -> None:
        self.is_forked, self._lock = self.is_forked or bool(self.opened), threading.Lock()


class GpuDevice(Device):
    has_error_flags = True

    def __init__(
        self,
        api: GpuApi,
        checked: Callable[..., Any],
        probes: Mapping[str, Callable[[], str | None]],
    ) -> None:
        """`probes` say, for each library, why it is unusable here."""
        self._api, self._checked, self._probes = api, checked, probes
        self._kept = _KeptScratch()
        self._errors = ErrorFlags(self._allocate_host)
        self._lacks: dict[str, str | None] = {}
        # Never unloaded: a captured graph may launch them at any time.
        self._functions: dict[Kernel, object] = {}
        self._kernel_locks: dict[Kernel, threading.Lock] = {}

    @abstractmethod
    def is_current(self) -> bool: ...

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Makes this the thread's device for a while."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> bytes: ...

    @abstractmethod
    def create_pool(self) -> object:
        """A stream-ordered memory pool that keeps its memory between calls."""

    @abstractmethod
    def copy_rows(self, address: int, pitch: int, host_address: int, width: int, rows: int) -> None:
        """`upload_rows`, without the wait."""

    @abstractmethod
    def exchange_capture_mode(self, mode: int) -> int:
        """Sets the thread's capture mode, and returns what it was."""

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Current, and free to allocate or load without breaking anybody's graph capture."""
        with self.current():
            previous = self.exchange_capture_mode(_RELAXED_CAPTURE)
            try:
                yield
            finally:
                self.exchange_capture_mode(previous)

    def call(self, function: Function, *arguments: object) -> Any:
        if self.is_current():
            return self._checked(function, *arguments)
        with self.current():
            return self._checked(function, *arguments)

    def function(self, kernel: Kernel) -> object:
        if (function := self._functions.get(kernel)) is not None:
            return function
        with self._kernel_locks.setdefault(kernel, threading.Lock()):
            if kernel not in self._functions:
                binary = self.compile(kernel)
                with self.outside_capture():
                    module = self.call(self._api.load_module, binary)
                    self._functions[kernel] = self.call(
                        self._api.find_function, module, kernel.entry.encode()
                    )
        return self._functions[kernel]

    def lacks(self, library: str) -> str | None:
        if library not in self._probes:
            return f"the plugin of {self.name} does not provide {library}"
        if library not in self._lacks:
            self._lacks[library] = self._probes[library]()
        return self._lacks[library]

    def allocate(self, nbytes: int) -> int:
        with self.outside_capture():
            return int(self.call(self._api.allocate, nbytes))

    def _allocate_host(self, nbytes: int) -> int:
        with self.outside_capture():
            return int(self.call(self._api.allocate_host, nbytes, _PORTABLE_AND_MAPPED))

    def error_flag(self) -> int:
        return self._errors.address()

    def free(self, address: int) -> None:
        # A finalizer has nobody to tell, and a fault that lasts is raised by the next call.
        with suppress(DeviceError), self.outside_capture():
            self.call(self._api.free, address)

    def borrow(self, nbytes: int, stream: int) -> int:
        kept = self._kept.by_stream
        has_room = stream in kept or len(kept) < _KEPT_STREAMS
        if nbytes <= _KEPT_BYTES and has_room and not self.is_capturing(stream):
            if stream not in kept or kept[stream].nbytes < nbytes:
                kept[stream] = Buffer(self, 1 << (nbytes - 1).bit_length())
            return kept[stream].address
        if self.pool is None:
            return self.allocate(nbytes)
        with self.outside_capture():  # Another thread may be capturing.
            return int(self._checked(self._api.allocate_from_pool, nbytes, self.pool, stream))

    def release(self, address: int, stream: int) -> None:
        if (buffer := self._kept.by_stream.get(stream)) and buffer.address == address:
            return
        if self.pool is None:
            self.call(self._api.synchronize_stream, stream)
            self.free(address)
        else:
            with self.outside_capture():
                self._checked(self._api.free_in_order, address, stream)

    @cached_property
    def pool(self) -> object:
        """None on a device that has no pools, such as some virtual GPUs."""
        with suppress(_NotSupported), self.outside_capture():
            return self.create_pool()
        return None

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and self.call(self._api.is_capturing, stream))

    def upload(self, address: int, host_address: int, nbytes: int, stream: int) -> None:
        self.call(self._api.copy_to_device, address, host_address, nbytes, stream)
        self.synchronize(stream)

    def upload_rows(
        self, address: int, pitch: int, host_address: int, width: int, rows: int
    ) -> None:
        self.copy_rows(address, pitch, host_address, width, rows)
        self.synchronize(DEFAULT_STREAM)

    def download(self, host_address: int, address: int, nbytes: int, stream: int) -> None:
        self.call(self._api.copy_to_host, host_address, address, nbytes, stream)
        self.synchronize(stream)

    def synchronize(self, stream: int) -> None:
        self.call(self._api.synchronize_stream, stream)
        self._errors.raise_after_wait()

    def wait(self, stream: int, other: int) -> None:
        event = self.call(self._api.create_event, _EVENT_WITHOUT_TIMING)
        try:
            self.call(self._api.record_event, event, other)
            self.call(self._api.wait_for_event, stream, event, 0)
        finally:
            self._api.destroy_event(event)

    def cache_evictor(self) -> Callable[[int], object]:
        block_bytes = _VECTOR_BYTES * _VECTORS_PER_THREAD * _READ_THREADS
        blocks = -(-self.cache_bytes // block_bytes)
        buffer = Buffer(self, blocks * block_bytes)
        arguments = (Constant(buffer.address, "address"),)
        launch = Launch(_READ_MEMORY, blocks, _READ_THREADS, arguments)
        # No argument comes from a problem, so there is no frame to look one up in.
        launcher = self.launcher(launch, ArgumentBlock(arguments, cast(Frame, None)))
        # The kernel ignores the call's values. Naming the buffer there keeps it alive.
        return lambda stream: launcher((buffer.address,), stream)

    def time(self, work: Callable[[], object], stream: int) -> Callable[[], float]:
        start, end = (self.call(self._api.create_event, 0) for _ in range(2))

        def seconds() -> float:
            self.call(self._api.synchronize_event, end)
            return float(self.call(self._api.time_events, start, end)) / 1000

        for event in (start, end):
            weakref.finalize(seconds, self._api.destroy_event, event).atexit = False
        self.call(self._api.record_event, start, stream)
        work()
        self.call(self._api.record_event, end, stream)
        return seconds
