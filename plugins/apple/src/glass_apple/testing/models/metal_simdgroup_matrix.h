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
inline int lane_holding(int row, int column) {
  return (row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column & 2) >> 1;
}

template <typename T>
void simdgroup_multiply_accumulate(simdgroup_matrix<T, 8, 8>& d, simdgroup_matrix<T, 8, 8> a,
                                   simdgroup_matrix<T, 8, 8> b, simdgroup_matrix<T, 8, 8> c) {
  struct Both {
    simdgroup_matrix<T, 8, 8> a, b;
  };
  const auto lanes = emulator::exchange(Both{a, b});
  const int lane = emulator::lane();
  const int row = (lane >> 2 & 4) | (lane >> 1 & 3), first = (lane >> 1 & 4) | (lane << 1 & 2);
  for (int e = 0; e < 2; ++e) {
    T sum = c.elements[e];
    for (int k = 0; k < 8; ++k) {
      sum += lanes[lane_holding(row, k)].a.elements[k % 2] *
             lanes[lane_holding(k, first)].b.elements[e];
    }
    d.elements[e] = sum;
  }
}

}  // namespace metal
