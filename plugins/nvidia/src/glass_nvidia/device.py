"""One NVIDIA card, through the primary context that torch, CuPy and JAX use too."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

from glass_nvidia import compiler, mathdx
from glass_nvidia.architectures import OLDEST, capability
from glass_nvidia.driver import API, bound_launch, call, cuda, explain
from glass_nvidia.gemm import cublaslt_call
from glass_nvidia.hopper.dialect import UNITS
from glass_nvidia.hopper.encoding import EncodedMaps
from glass_nvidia.hopper.tensor_maps import ClusterLaunch, MappedLaunch
from glasshost.plugin import (
    Absent,
    ArgumentBlock,
    ArgumentBuffer,
    DeviceError,
    GpuDevice,
    Kernel,
    Launch,
    Launcher,
    Place,
    Target,
    Values,
)

# CUDA_ERROR_INVALID_CONTEXT, where none is current, and CUDA_ERROR_INVALID_HANDLE.
_WRONG_CONTEXT = (201, 400)
# Scratch up to this much stays in our pool between calls.
_POOL_KEEPS_BYTES = 1 << 30
# More shared memory than this has to be asked for, kernel by kernel.
_DEFAULT_SHARED_MEMORY = 48 * 1024
# The first driver whose graphs can hold a launch that starts early.
_OVERLAPS_IN_GRAPHS = 12030


def open_device(ordinal: int) -> "CudaDevice | Absent":
    try:
        device = CudaDevice(ordinal)
    except DeviceError as error:
        return Absent(f"cuda:{ordinal}", str(error))
    if capability(device.arch) < OLDEST:
        return Absent(
            device.name, f"{device.model} is {device.arch}; the oldest served is sm_{OLDEST}"
        )
    return device


class CudaDevice(GpuDevice):
    def __init__(self, ordinal: int) -> None:
        version = call(cuda.cuDriverGetVersion)
        probes = {
            "NVRTC": lambda: compiler.unusable(self.arch, version),
            "cuBLASLt": cublaslt_call.unusable,
            mathdx.LIBRARY: mathdx.unusable,
            UNITS: lambda: None,
        }
        super().__init__(API, call, probes)
        self.place = Place("cuda", ordinal)
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self._handle = call(cuda.cuDeviceGet, ordinal)
        self.model = call(cuda.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.target = Target(
            "cuda",
            f"sm_{major}{minor}",
            cores=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_memory=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._overlaps_launches = major >= 9 and version >= _OVERLAPS_IN_GRAPHS
        # The kernels that may use all the shared memory.
        self._unlimited: set[Kernel] = set()

    @cached_property
    def context(self) -> Any:
        # Not made until it is needed: a context takes a few hundred MB of each card.
        return call(cuda.cuDevicePrimaryCtxRetain, self._handle)

    def is_current(self) -> bool:
        return bool(cuda.cuCtxGetCurrent()[1] == self.context)

    @contextmanager
    def current(self) -> Iterator[None]:
        call(cuda.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def exchange_capture_mode(self, mode: int) -> int:
        return int(call(cuda.cuThreadExchangeStreamCaptureMode, cuda.CUstreamCaptureMode(mode)))

    def version(self, library: str) -> str:
        if library == mathdx.LIBRARY:
            return mathdx.version()
        return cublaslt_call.version() if library == "cuBLASLt" else compiler.COMPILER.identity

    def compile(self, kernel: Kernel) -> bytes:
        return compiler.compile_kernel(kernel, self.arch)

    def create_pool(self) -> object:
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.place.ordinal
        pool = call(cuda.cuMemPoolCreate, properties)
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(cuda.cuMemPoolSetAttribute, pool, threshold, cuda.cuuint64_t(_POOL_KEEPS_BYTES))
        return pool

    def copy_rows(self, address: int, pitch: int, host_address: int, width: int, rows: int) -> None:
        copy, kinds = cuda.CUDA_MEMCPY2D(), cuda.CUmemorytype
        copy.srcMemoryType, copy.srcHost, copy.srcPitch = (
            kinds.CU_MEMORYTYPE_HOST,
            host_address,
            width,
        )
        copy.dstMemoryType, copy.dstDevice, copy.dstPitch = (
            kinds.CU_MEMORYTYPE_DEVICE,
            address,
            pitch,
        )
        copy.WidthInBytes, copy.Height = width, rows
        self.call(cuda.cuMemcpy2DAsync, copy, 0)

    def launcher(self, launch: Launch, arguments: ArgumentBlock) -> Launcher:
        function = self.function(launch.kernel)
        if launch.shared_memory > _DEFAULT_SHARED_MEMORY and launch.kernel not in self._unlimited:
            self._allow_all_shared_memory(function)
            self._unlimited.add(launch.kernel)
        thread = threading.local()
        starts_early = launch.starts_early and self._overlaps_launches

        def new_request() -> _Request:
            if isinstance(launch, MappedLaunch):
                return _MappedRequest(self, launch, function, arguments, starts_early)
            return _Request(self, launch, function, arguments, starts_early)

        # The hot path: every line here is a few per cent of a small call.
        def launcher(values: Values, stream: int) -> None:
            try:
                request = thread.request
            except AttributeError:
                request = thread.request = new_request()
            if values is not request.values and values != request.values:
                request.fill(values)
            if stream != request.stream:
                request.config.hStream = request.stream = stream
            if status := request.send():
                request.recover(status)

        if not arguments.differs_by_thread:
            vars(launcher)["request_for"] = partial(_fixed_request, new_request)
        return launcher

    def local_bytes(self, kernel: Kernel) -> int:
        attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        return int(self.call(cuda.cuFuncGetAttribute, attribute, self.function(kernel)))

    def _allow_all_shared_memory(self, function: object) -> None:
        # All of it, so that launches of one kernel with different needs cannot lower the limit.
        names = cuda.CUfunction_attribute
        static = self.call(
            cuda.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(cuda.cuFuncSetAttribute, function, limit, self.target.shared_memory - static)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, attribute, self._handle))


class _Request(ArgumentBuffer):
    """All that one thread needs for a launch, ready for the next."""

    def __init__(
        self,
        device: CudaDevice,
        launch: Launch,
        function: object,
        arguments: ArgumentBlock,
        starts_early: bool,
    ) -> None:
        super().__init__(arguments, end_tag=0)
        self._device, self._launch, self.stream = device, launch, 0
        self.config = config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, launch.block_rows, 1
        kernel = launch.kernel
        width = kernel.team if isinstance(kernel, mathdx.MathdxKernel) else launch.threads
        config.blockDimX, config.blockDimY, config.blockDimZ = width, launch.threads // width, 1
        config.sharedMemBytes = launch.shared_memory
        cluster = launch.cluster if isinstance(launch, ClusterLaunch) else None
        if attributes := _launch_attributes(starts_early, cluster):
            config.attrs, config.numAttrs = attributes, len(attributes)
        self.send = bound_launch(config, function, *self._parameters())

    def recover(self, status: int) -> None:
        """After `send` has failed: sends it again in the right context, or raises."""
        # The driver refuses a function of another context, so asking first would be wasted.
        if status in _WRONG_CONTEXT:
            with self._device.current():
                status = self.send()
        if status:
            reason = explain(cuda.CUresult(status))
            raise DeviceError(f"launching {self._launch.kernel.entry} failed: {reason}")

    def _parameters(self) -> tuple[int, int]:
        """The driver's `kernelParams` and `extra`, of which one is null."""
        return 0, self.extra


@cache
def _launch_attributes(starts_early: bool, cluster: int | None) -> list[Any]:
    """A configuration copies them, so all can share these."""
    attributes, names = [], cuda.CUlaunchAttributeID
    if starts_early:
        attributes.append(early := cuda.CUlaunchAttribute())
        early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster is not None:
        attributes.append(shape := cuda.CUlaunchAttribute())
        shape.id, sides = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, shape.value.clusterDim
        sides.x, sides.y, sides.z = cluster, 1, 1
    return attributes


def _fixed_request(new_request: Callable[[], _Request], values: Values, stream: int) -> _Request:
    request = new_request()
    request.fill(values)
    request.config.hStream = request.stream = stream
    return request


class _MappedRequest(_Request):
    """Its arguments go by pointers, since only the driver knows how it will align a map."""

    _launch: MappedLaunch

    def _parameters(self) -> tuple[int, int]:
        frame, rest = self._arguments.frame, ctypes.addressof(self._block)
        self._maps = EncodedMaps(self._launch.flat_maps, frame, rest, self._device.call)
        return self._maps.parameters, 0

    def fill(self, values: Values) -> None:
        self.values = ()  # Should one map fail, the others may be of these values already.
        self._maps.fill(values)
        super().fill(values)
