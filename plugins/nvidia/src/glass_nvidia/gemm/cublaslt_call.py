"""The calls into cuBLASLt, through nvmath-python's bindings."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from glasshost.ops.gemm.kernels.library_call import LibraryCall, library_operands
from glasshost.plugin import Declined, DeviceError, GemmProblem, GpuDevice, Matrices

# cudaDataType and cublasComputeType_t. nvmath's own enums would import much more of it.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_DATA_TYPES |= {"float8_e4m3fn": 28, "float8_e5m2": 29}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
# cublasLtEpilogue_t. The bit for a bias is added to an activation's.
_EPILOGUES, _BIAS = {None: 0, "relu": 2, "gelu_tanh": 32}, 4
_NOT_SUPPORTED = 15
_FIRST_WITH_ROW_SCALES = 120900

# What NVIDIA recommends for Hopper. A call takes only as much as its algorithm asks for.
_MAX_WORKSPACE_BYTES = 32 << 20
# The family of Hopper's main kernels: the only one seen to add a bias before it rounds, always.
_ROUNDS_ONCE_ALGORITHM = 66
# A cublasLtMatmulAlgo_t is plain data, which the library lets a program copy.
_ALGORITHM_BYTES = 64
# An algorithm's whole configuration, and the type of each setting.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("ID", "SPLITK_NUM"), ctypes.c_int32),
    **dict.fromkeys(("TILE_ID", "STAGES_ID", "REDUCTION_SCHEME"), ctypes.c_uint32),
    **dict.fromkeys(("CTA_SWIZZLING", "CUSTOM_OPTION"), ctypes.c_uint32),
    **dict.fromkeys(("INNER_SHAPE_ID", "CLUSTER_SHAPE_ID"), ctypes.c_uint16),
}


class _HeuristicResult(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t. The bindings' class is a NumPy record, which is slow."""

    _fields_ = (
        ("algo", ctypes.c_uint64 * (_ALGORITHM_BYTES // 8)),
        ("workspace_size", ctypes.c_size_t),
        ("state", ctypes.c_int32),
        ("waves_count", ctypes.c_float),
        ("reserved", ctypes.c_int32 * 4),
    )


def may_round_twice(p: GemmProblem) -> bool:
    """Many of the library's kernels round a sum to 16 bits before they finish the epilogue."""
    return p.out.itemsize == 2 and bool(p.c or p.bias or p.activation == "gelu_tanh")


@cache
def _bindings() -> Any:
    from nvmath.bindings import cublasLt

    return cublasLt


def version() -> str:
    return str(_bindings().get_version())


def unusable() -> str | None:
    from glass_nvidia.compiler import INSTALL_HINT

    try:
        version()
    except ImportError as error:
        return f"nvmath-python's cuBLASLt bindings cannot be imported ({error})"
    except Exception:  # The bindings have several errors for a library that does not load.
        return f"cuBLASLt was not found; {INSTALL_HINT}"
    return None


@cache
def _handle(device: GpuDevice) -> int:
    return int(_bindings().create())


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _new_descriptor(compute: int, scale: int, turns_a: bool, turns_b: bool, epilogue: int) -> int:
    lt = _bindings()
    names, descriptor = lt.MatmulDescAttribute, int(lt.matmul_desc_create(compute, scale))
    for name, value in (
        (names.TRANSA, turns_a),
        (names.TRANSB, turns_b),
        (names.EPILOGUE, epilogue or lt.Epilogue.DEFAULT),
    ):
        _set(lt.matmul_desc_set_attribute, descriptor, name, ctypes.c_int32(value))
    return descriptor


# For the calls that put no address into it. There are only a few dozen.
_shared_descriptor = cache(_new_descriptor)


class _Layout:
    """A matrix's descriptor. The library only reads it, so calls share it while any needs it."""

    def __init__(
        self, dtype: str, length: int, lines: int, pitch: int, count: int, stride: int
    ) -> None:
        lt = _bindings()
        self.handle = int(lt.matrix_layout_create(_DATA_TYPES[dtype], length, lines, pitch))
        weakref.finalize(self, lt.matrix_layout_destroy, self.handle).atexit = False
        if count > 1:
            names, setter = lt.MatrixLayoutAttribute, lt.matrix_layout_set_attribute
            _set(setter, self.handle, names.BATCH_COUNT, ctypes.c_int32(count))
            _set(setter, self.handle, names.STRIDED_BATCH_OFFSET, ctypes.c_int64(stride))


_layouts: weakref.WeakValueDictionary[tuple[object, ...], _Layout] = weakref.WeakValueDictionary()


@cache
def _preference(*alignments: int) -> int:
    """For those of A, B, C and D. The library only reads it, so all calls can share it."""
    lt = _bindings()
    names, preference = lt.MatmulPreferenceAttribute, int(lt.matmul_preference_create())
    wishes: dict[int, Any] = {
        names.MAX_WORKSPACE_BYTES: ctypes.c_uint64(_MAX_WORKSPACE_BYTES),
        # The other schemes keep a split sum's parts in the output's type.
        names.REDUCTION_SCHEME_MASK: ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE),
    }
    for letter, alignment in zip("ABCD", alignments, strict=True):
        wishes[names[f"MIN_ALIGNMENT_{letter}_BYTES"]] = ctypes.c_uint32(alignment)
    for name, value in wishes.items():
        _set(lt.matmul_preference_set_attribute, preference, name, value)
    return preference


@lru_cache(maxsize=4096)
def _setting(algorithm: bytes, name: str) -> int:
    lt, value, written = _bindings(), _SETTINGS[name](), ctypes.c_size_t()
    copy = (ctypes.c_uint64 * (_ALGORITHM_BYTES // 8)).from_buffer_copy(algorithm)
    place = ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)
    attribute = lt.MatmulAlgoConfigAttribute[name]
    lt.matmul_algo_config_get_attribute(ctypes.addressof(copy), attribute, *place)
    return int(value.value)


@lru_cache(maxsize=1024)
def _algorithm_name(algorithm: bytes) -> str:
    settings = {name: _setting(algorithm, name) for name in _SETTINGS}
    # How many parts k is split into is only an argument of the kernels.
    return str(settings | {"SPLITK_NUM": settings["SPLITK_NUM"] not in (0, 1)})


class CublasLtCall(LibraryCall):
    def __init__(self, device: GpuDevice, problem: GemmProblem, count: int) -> None:
        self._lt = _bindings()
        self._held: list[_Layout] = []
        try:
            self._handle = _handle(device)
            super().__init__(device, problem, count)
        except self._lt.cuBLASLtError as error:
            if error.status == _NOT_SUPPORTED:
                raise Declined("cuBLASLt has no algorithm for it") from None
            raise DeviceError(f"cuBLASLt failed: {error}") from None

    def matmul(self, arguments: Sequence[Any], stream: int) -> None:
        try:
            self._lt.matmul(self._handle, *arguments, stream)
        except self._lt.cuBLASLtError as error:
            if error.status == _NOT_SUPPORTED:
                raise Declined("cuBLASLt refused the algorithm that it had chosen") from None
            raise DeviceError(f"cublasLtMatmul failed: {error}") from None

    def describe(self) -> int:
        lt, p = self._lt, self.problem
        compute = _COMPUTE_64F if p.dtype == "float64" else _COMPUTE_32F
        if p.dtype == "float32" and p.numerics.precision == "fast":
            compute = _COMPUTE_32F_FAST_TF32
        epilogue = _EPILOGUES[p.activation] | (_BIAS if p.bias else 0)
        kind = compute, _DATA_TYPES[p.sum_dtype], p.b.column_major, p.a.column_major, epilogue
        if p.bias or self.scales:
            return self.own(_new_descriptor(*kind), lt.matmul_desc_destroy)
        return _shared_descriptor(*kind)

    def set_epilogue(self, bias: int, low: float, high: float) -> None:
        if self.problem.bias:
            name = self._lt.MatmulDescAttribute.BIAS_POINTER
            _set(self._lt.matmul_desc_set_attribute, self.descriptor, name, ctypes.c_void_p(bias))

    def lay_out(self, x: Matrices) -> int:
        stride = x.batch_strides[-1] if self.count > 1 else 0
        key = x.dtype, x.length, x.lines, x.leading_dimension, self.count, stride
        if (layout := _layouts.get(key)) is None:
            layout = _layouts[key] = _Layout(*key)
        self._held.append(layout)
        return layout.handle

    def choose_algorithm(self) -> tuple[int, int]:
        lt = self._lt
        self._result, found = _HeuristicResult(), ctypes.c_int32()
        algorithm = ctypes.addressof(self._result)  # It is the first member.
        alignments = [x.line_alignment for x in library_operands(self.problem)]
        query = (self._handle, self.descriptor, *self.layouts, _preference(*alignments))
        lt.matmul_algo_get_heuristic(*query, 1, algorithm, ctypes.addressof(found))
        if not found.value or self._result.state:
            raise Declined("cuBLASLt has no algorithm for it")
        self._algorithm_bytes = bytes(self._result.algo)
        if (
            may_round_twice(self.problem)
            and _setting(self._algorithm_bytes, "ID") != _ROUNDS_ONCE_ALGORITHM
        ):
            raise Declined("cuBLASLt's algorithm for it may round twice")
        return algorithm, self._result.workspace_size

    def algorithm_name(self) -> str:
        try:
            return _algorithm_name(self._algorithm_bytes)
        except self._lt.cuBLASLtError:
            return ""


class ScaledCall(CublasLtCall):
    """An FP8 product, with a float32 scale for each row and each column of the result."""

    scales = ("column_scales", "row_scales")
    # The names of their cublasLtMatmulMatrixScale_t.
    modes = ("OUTER_VEC_32F", "OUTER_VEC_32F")

    def __init__(self, device: GpuDevice, problem: GemmProblem, count: int) -> None:
        if _bindings().get_version() < _FIRST_WITH_ROW_SCALES:
            raise Declined(
                "cuBLASLt takes scales for rows or for blocks of 128 only from version 12.9"
            )
        try:
            super().__init__(device, problem, count)
        except DeviceError as error:
            # For FP8, the library also calls it an invalid value when it has no kernel.
            raise Declined(str(error)) from None

    def describe(self) -> int:
        lt, names = self._lt, self._lt.MatmulDescAttribute
        descriptor = super().describe()
        a_mode, b_mode = (ctypes.c_int32(lt.MatmulMatrixScale[x]) for x in self.modes)
        for name, value in (
            (names.A_SCALE_MODE, a_mode),
            (names.B_SCALE_MODE, b_mode),
            # The heuristic refuses those modes unless it sees aligned pointers.
            (names.A_SCALE_POINTER, ctypes.c_void_p(256)),
            (names.B_SCALE_POINTER, ctypes.c_void_p(256)),
            # The FP8 units keep about 14 bits, so their sums must move to float32 as they go.
            (names.FAST_ACCUM, ctypes.c_int8(0)),
        ):
            _set(lt.matmul_desc_set_attribute, descriptor, name, value)
        return descriptor

    def set_scales(self, addresses: Sequence[int]) -> None:
        lt, names = self._lt, self._lt.MatmulDescAttribute
        pointers = names.A_SCALE_POINTER, names.B_SCALE_POINTER
        for name, address in zip(pointers, addresses, strict=True):
            _set(lt.matmul_desc_set_attribute, self.descriptor, name, ctypes.c_void_p(address))


@cache
def block_scaled_call(names: tuple[str, str], kinds: tuple[str, str]) -> type[ScaledCall]:
    """A call with scales for blocks instead: b's and then a's, in those buffers and modes."""

    class BlockScaledCall(ScaledCall):
        scales, modes = names, kinds

    return BlockScaledCall
