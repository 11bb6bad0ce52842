"""libcublasLt in NumPy, as careless as the real one is allowed to be, or was seen to be."""

import ctypes
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from glass_nvidia.architectures import capability
from glass_nvidia.testing import fake_block_scales, fake_row_scales
from glasshost.testing.fake_blas import FP8_KINDS, TYPES, FakeBlas, Matrix, Product, Record
from glasshost.testing.fake_gpu import FakeGpu
from glasshost.testing.fake_library import Int, Refusal, Word, put, put_word

_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_ANY_REDUCTION, _REDUCE_IN_OUTPUT_TYPE = 0b111, 0b101
_HOPPER_FAMILY, _OLDER_FAMILY = 66, 24

# (compute type, scale type, type of A and B, type of C and D), from cublasLtMatmul's table.
_COMBINATIONS = {
    *((_COMPUTE_32F, 0, inputs, output) for inputs in (0, 2, 14) for output in (inputs, 0)),
    *((_COMPUTE_32F, 0, fp8, output) for fp8 in FP8_KINDS for output in (0, 2, 14)),
    (_COMPUTE_TF32, 0, 0, 0),
    (_COMPUTE_64F, 1, 1, 1),
}

# Our algorithm: workspace, family, whether it rounds a split sum's parts, tile, four alignments.
_ALGORITHM = struct.Struct("8Q")
# The type of each attribute of an algorithm's configuration, by its number.
_CONFIGURATION = [ctypes.c_int32] * 7 + [ctypes.c_uint16] * 2


class FakeCublasLt(FakeBlas):
    prefix = "cublasLt"
    invalid_value, internal_error, not_supported = 7, 14, 15
    descriptor_attributes = {
        3: ("trans_a", ctypes.c_int32),
        4: ("trans_b", ctypes.c_int32),
        7: ("epilogue", ctypes.c_uint32),
        8: ("bias", ctypes.c_uint64),
        17: ("a_scales", ctypes.c_uint64),
        18: ("b_scales", ctypes.c_uint64),
        25: ("fast_accumulation", ctypes.c_int8),
        31: ("a_scale_mode", ctypes.c_int32),
        32: ("b_scale_mode", ctypes.c_int32),
    }
    layout_attributes = {5: ("count", ctypes.c_int32), 6: ("stride", ctypes.c_int64)}
    preference_attributes = {
        1: ("workspace", ctypes.c_uint64),
        3: ("reductions", ctypes.c_uint32),
        **{5 + i: (letter, ctypes.c_uint32) for i, letter in enumerate("ABCD")},
    }

    cublasLtCreate = FakeBlas.create_handle
    cublasLtMatmulDescCreate = FakeBlas.create_descriptor
    cublasLtMatrixLayoutCreate = FakeBlas.create_layout
    cublasLtMatmulPreferenceCreate = FakeBlas.create_preference
    cublasLtMatmulDescSetAttribute = FakeBlas.set_on_descriptor
    cublasLtMatrixLayoutSetAttribute = FakeBlas.set_on_layout
    cublasLtMatmulPreferenceSetAttribute = FakeBlas.set_on_preference
    cublasLtMatmulDescDestroy = FakeBlas.destroy
    cublasLtMatrixLayoutDestroy = FakeBlas.destroy
    cublasLtMatmulPreferenceDestroy = FakeBlas.destroy
    cublasLtMatmul = FakeBlas.matmul

    def __init__(self, driver: FakeGpu, major: int) -> None:
        self.avoids_hopper_family = False
        self.version = major * 10000 if major > 12 else 120900
        super().__init__(f"libcublasLt.so.{major}", driver)

    def cublasLtGetVersion(self) -> int:
        return self.version

    def cublasLtMatmulAlgoGetHeuristic(
        self,
        handle: Word,
        descriptor: Word,
        a: Word,
        b: Word,
        c: Word,
        d: Word,
        preference: Word,
        wanted: Int,
        results: Word,
        found: Word,
    ) -> None:
        workspace = self.workspace_wanted(handle, descriptor, (a, b, c, d), preference)
        if self.records[descriptor]["epilogue"] in self.missing_epilogues:
            raise Refusal(self.not_supported, "no algorithm")
        wishes = self.records[preference]
        alignments = [wishes.get(letter, 256) for letter in "ABCD"]
        suits_hopper = self.gpu.active_card().target.arch == "sm_90" and min(alignments) >= 16
        family = _HOPPER_FAMILY if suits_hopper and not self.avoids_hopper_family else _OLDER_FAMILY
        rounds_parts = bool(
            workspace and wishes.get("reductions", _ANY_REDUCTION) & _REDUCE_IN_OUTPUT_TYPE
        )
        result = _ALGORITHM.pack(workspace, family, rounds_parts, self.tile_for(d), *alignments)
        result += struct.pack("Qif16x", workspace, 0, 1.0)
        ctypes.memmove(results, result, len(result))
        put(found, ctypes.c_int(1))

    def cublasLtMatmulAlgoConfigGetAttribute(
        self, algorithm: Word, name: Int, value: Word, size: Word, written: Word
    ) -> None:
        if size != ctypes.sizeof(kind := _CONFIGURATION[name]):
            raise Refusal(self.invalid_value, f"attribute {name} does not take {size} bytes")
        workspace, family, _, tile, *_ = _read_algorithm(algorithm)
        put(value, kind({0: family, 1: tile, 2: 2 if workspace else 1}.get(name, 0)))
        put_word(written, size)

    def is_transposed(self, call: Record, operand: str) -> bool:
        return bool(call.get(f"trans_{operand}"))

    def unsupported(self, call: Record, a: Record, d: Record) -> Mapping[str, object]:
        is_turing = capability(self.gpu.active_card().target.arch) < 80
        return {
            "these types": (call["compute"], call["scale"], a["kind"], d["kind"])
            not in _COMBINATIONS,
            "bfloat16 before sm_80": TYPES[a["kind"]] == "bfloat16" and is_turing,
        }

    def compute(self, handle: Record, product: Product, stream: int) -> Matrix:
        _, family, rounds_parts, _, *alignments = _read_algorithm(product.algorithm)
        addresses = [x.ctypes.data for x in (product.a, product.b, product.c, product.d)]
        if any(address % bytes_ for address, bytes_ in zip(addresses, alignments, strict=True)):
            raise Refusal(self.not_supported, "the algorithm was chosen for another alignment")

        def rounded(x: Matrix) -> Matrix:
            return x.astype(product.d.dtype).astype(x.dtype)

        compute = product.call["compute"]
        a: Matrix = product.a.astype(np.float64 if compute == _COMPUTE_64F else np.float32)
        b: Matrix = product.b.astype(a.dtype)
        if compute == _COMPUTE_TF32:
            a, b = (((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for x in (a, b))
        half = a.shape[2] // 2 if rounds_parts else 0
        if is_fp8 := product.a.itemsize == 1:
            sums = self._scaled_sums(product.call, a, b)
        else:
            sums = rounded(a[:, :, :half] @ b[:, :half]) + a[:, :, half:] @ b[:, half:]
        sums = product.alpha * sums if product.alpha else np.zeros_like(sums)  # BLAS reads neither.
        if family != _HOPPER_FAMILY or (product.beta and addresses[2] == addresses[3]):
            sums = rounded(sums)
        kinds = {name: kind for kind, name in TYPES.items()}
        bias = "bfloat16" if is_fp8 and product.d.itemsize == 4 else str(product.d.dtype)
        return self.finish(sums, product, kinds[bias])

    def _scaled_sums(self, call: Record, a: Matrix, b: Matrix) -> Matrix:
        if (call["a_scale_mode"], call["b_scale_mode"]) not in fake_block_scales.MODES:
            sums = fake_row_scales.sums(a, b, call.get("fast_accumulation", 0))
            sums *= self._scales(call["a_scales"], a.shape[1])
            return sums * self._scales(call["b_scales"], b.shape[2]).swapaxes(1, 2)
        left, right = (
            fake_block_scales.scales(self.view, call[f"{x}_scales"], call[f"{x}_scale_mode"], lines)
            for x, lines in (("a", a), ("b", b.swapaxes(1, 2)))
        )
        sums, side = np.zeros((1, a.shape[1], b.shape[2]), np.float32), fake_block_scales.SIDE
        for block, k in enumerate(range(0, a.shape[2], side)):
            part = fake_row_scales.sums(a[:, :, k : k + side], b[:, k : k + side], False)
            sums += part * (left[:, :, None, block] * right[:, None, :, block])
        return sums

    def _scales(self, address: int, count: int) -> Matrix:
        column = {"kind": 0, "rows": count, "columns": 1, "ld": count, "count": 1, "stride": 0}
        return self.view(address, column)

    def _validate(self, handle: int, call: Record, layouts: Sequence[Record]) -> int:
        arch = self.gpu.active_card().target.arch
        invalid, unsupported = fake_row_scales.broken_rules(call, layouts, arch, self.version)
        for status, faults in ((self.invalid_value, invalid), (self.not_supported, unsupported)):
            for reason in filter(faults.get, faults):
                raise Refusal(status, reason)
        return super()._validate(handle, call, layouts)


def _read_algorithm(address: int) -> tuple[int, ...]:
    return _ALGORITHM.unpack(ctypes.string_at(address, _ALGORITHM.size))
