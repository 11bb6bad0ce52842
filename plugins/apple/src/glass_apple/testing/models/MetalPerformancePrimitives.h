// matmul2d in the one form whose lane layout is known: that of MLX's steel/gemm/nax.h.
#pragma once

#if __METAL_VERSION__ < 400
#error "MetalPerformancePrimitives needs Metal 4"
#endif

namespace metal {

struct execution_simdgroup {};

#if __METAL_VERSION__ >= 410
template <typename T>
using remove_addrspace_t = T;
#endif

}  // namespace metal

namespace mpp {
namespace tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right,
                                bool relaxed_precision, mode kind)
      : is_modelled(m == 16 && n == 32 && k == 16 && !transpose_left && !transpose_right &&
                    relaxed_precision && kind == mode::multiply_accumulate) {}

  // Metal takes the descriptor itself as a template argument, which C++14 cannot.
  constexpr operator bool() const { return is_modelled; }

  bool is_modelled;
};

// Fragments of 16 x 16, side by side.
template <typename T, int kFragments>
struct CooperativeTensor {
  T elements[8 * kFragments];

  T& operator[](int e) { return elements[e]; }

  static int lane_holding(int row, int column) {
    return (row & 4) << 2 | (column & 8) | (row & 3) << 1 | (column & 4) >> 2;
  }

  // With relaxed precision, a float keeps only TF32's bits.
  float operand(int row, int column) const {
    const float value = elements[column / 16 * 8 + row / 8 * 4 + column % 4];
    return emulator::bit_cast<float>(emulator::bit_cast<uint>(value) & 0xffffe000);
  }
};

template <bool kIsModelled, typename Scope>
struct matmul2d {
  static_assert(kIsModelled, "the lane layout of this descriptor is unknown");

  template <typename A, typename B, typename C>
  CooperativeTensor<A, 1> get_left_input_cooperative_tensor() {
    return {};
  }

  template <typename A, typename B, typename C>
  CooperativeTensor<B, 2> get_right_input_cooperative_tensor() {
    return {};
  }

  template <typename Left, typename Right, typename C>
  CooperativeTensor<C, 2> get_destination_cooperative_tensor() {
    return {};
  }

  template <typename Left, typename Right>
  void run(Left& left, Right& right, CooperativeTensor<float, 2>& result) {
    struct Both {
      Left a;
      Right b;
    };
    const auto lanes = emulator::exchange(Both{left, right});
    const int lane = emulator::lane();
    for (int e = 0; e < 16; ++e) {
      const int row = (e & 4) << 1 | (lane >> 2 & 4) | (lane >> 1 & 3);
      const int column = (e & 8) << 1 | (lane & 8) | (lane & 1) << 2 | (e & 3);
      for (int k = 0; k < 16; ++k) {
        result[e] += lanes[Left::lane_holding(row, k)].a.operand(row, k) *
                     lanes[Right::lane_holding(k, column)].b.operand(k, column);
      }
    }
  }
};

}  // namespace tensor_ops
}  // namespace mpp
