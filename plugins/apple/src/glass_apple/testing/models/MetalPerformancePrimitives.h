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
};

inline emulator::Slot cooperative_slot(int row, int column) {
  return {(row & 4) << 2 | (column & 8) | (row & 3) << 1 | (column & 4) >> 2,
          column / 16 * 8 + row / 8 * 4 + column % 4};
}

// With relaxed precision, a float keeps only TF32's bits.
constexpr emulator::Format format_of(float*) { return emulator::Format::tf32; }
constexpr emulator::Format format_of(half*) { return emulator::Format::float16; }
constexpr emulator::Format format_of(bfloat*) { return emulator::Format::bfloat16; }

template <typename T>
constexpr emulator::MatrixInstruction::Operand kOperand{format_of(static_cast<T*>(nullptr)),
                                                        cooperative_slot};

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

  template <typename A, typename B>
  void run(CooperativeTensor<A, 1>& left, CooperativeTensor<B, 2>& right,
           CooperativeTensor<float, 2>& result) {
    static constexpr emulator::MatrixInstruction kInstruction{
        16, 32, 16, kOperand<A>, kOperand<B>, cooperative_slot};
    emulator::multiply(kInstruction, result.elements, left.elements, right.elements);
  }
};

}  // namespace tensor_ops
}  // namespace mpp
