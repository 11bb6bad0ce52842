// simdgroup_matrix, with the lane layout that MLX's steel/gemm/mma.h relies on.
#pragma once

namespace metal {

template <typename T, int kColumns, int kRows>
struct simdgroup_matrix {
  static_assert(kColumns == 8 && kRows == 8, "Metal has only 8 x 8 matrices");

  using Elements = T[2];
  Elements elements;

  Elements& thread_elements() { return elements; }
};

// From a place to its lane, which is the other way round from the kernels.
inline emulator::Slot simdgroup_slot(int row, int column) {
  return {(row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column & 2) >> 1, column % 2};
}

inline void simdgroup_multiply_accumulate(simdgroup_matrix<float, 8, 8>& d,
                                          simdgroup_matrix<float, 8, 8> a,
                                          simdgroup_matrix<float, 8, 8> b,
                                          simdgroup_matrix<float, 8, 8> c) {
  constexpr emulator::MatrixInstruction::Operand kFloats{emulator::Format::float32, simdgroup_slot};
  static constexpr emulator::MatrixInstruction kInstruction{8,       8,       8,
                                                            kFloats, kFloats, simdgroup_slot};
  d = c;
  emulator::multiply(kInstruction, d.elements, a.elements, b.elements);
}

}  // namespace metal
