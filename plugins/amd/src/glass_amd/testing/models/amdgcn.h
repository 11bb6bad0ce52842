// include/amdgcn.h, modelled. The tests compare its 16-bit lane layouts with Triton's.
#pragma once

#include "lane_layouts.h"
#include "scaled_operand.h"

#define FUNC inline
#define GLASS_KERNEL(threads) extern "C" void
#define GLASS_DEVICE_LIBRARY(Real, name, suffix, parameters, arguments) \
  FUNC Real name parameters { return Real(__builtin_##name arguments); }

extern "C" {
double erfc(double);
double exp(double);
}

namespace amdgcn {

template <typename T, int kSize>
struct alignas(sizeof(T) * kSize) Vector {
  T at[kSize];
};

inline int thread_x() { return emulator::thread_index.x; }
inline unsigned block_x() { return emulator::block_index.x; }
inline unsigned block_y() { return emulator::block_index.y; }
using emulator::barrier;
using emulator::shared_memory;

inline int ds_bpermute(int address, int value) { return emulator::exchange(value)[address / 4]; }

inline float exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float rsq(float x) { return (1 + 0x1p-23f) / __builtin_sqrtf(x); }
inline double erfc(double x) { return ::erfc(x); }
inline double exp(double x) { return ::exp(x); }

// A layout the other way round: from an element's place to the lane that holds it.
template <typename Layout>
struct Slots {
  static_assert(Layout::index(16) == 0 && Layout::column(16) == 0, "the searches step by 16 lanes");

  static emulator::Slot a(int index, int k) {
    for (int lane = index; lane < Layout::kLanes; lane += 16) {
      for (int e = 0; e < Layout::kElements; ++e)
        if (Layout::index(lane) == index && Layout::k(lane, e) == k) return {lane, e};
    }
    emulator::fail("no lane holds an element of an operand");
  }

  static emulator::Slot b(int k, int index) { return a(index, k); }

  static emulator::Slot sum(int row, int column) {
    for (int lane = column; lane < Layout::kLanes; lane += 16) {
      for (int r = 0; r < Layout::kSums; ++r)
        if (Layout::row(lane, r) == row && Layout::column(lane) == column) return {lane, r};
    }
    emulator::fail("no lane holds one of the sums");
  }
};

// D += A B.
template <typename Layout, bool kBfloat>
void multiply(float* d, const void* a, const void* b) {
  using Where = Slots<Layout>;
  constexpr auto kFormat = kBfloat ? emulator::Format::bfloat16 : emulator::Format::float16;
  static constexpr emulator::MatrixInstruction kInstruction{
      16, 16, Layout::kDepth, {kFormat, Where::a}, {kFormat, Where::b}, Where::sum};
  emulator::multiply(kInstruction, d, a, b);
}

// Four numbers, of which those with no bit set in `exponent` become zeros.
template <typename Bits>
Vector<Bits, 4> flushed(const void* numbers, Bits exponent) {
  Vector<Bits, 4> all;
  __builtin_memcpy(&all, numbers, sizeof(all));
  for (Bits& bits : all.at) bits = bits & exponent ? bits : 0;
  return all;
}

template <bool kBfloat>
void mfma_16x16x16(float* d, const void* a, const void* b) {
#if defined(__gfx90a__)  // It flushes subnormal operands and results.
  constexpr unsigned short kExponent = kBfloat ? 0x7f80 : 0x7c00;
  const auto left = flushed(a, kExponent), right = flushed(b, kExponent);
  multiply<Mfma16x16x16, kBfloat>(d, &left, &right);
  const auto sums = flushed(d, 0x7f800000u);
  __builtin_memcpy(d, &sums, sizeof(sums));
#else
  multiply<Mfma16x16x16, kBfloat>(d, a, b);
#endif
}

template <bool kBfloat>
void mfma_16x16x32(float* d, const void* a, const void* b) {
  multiply<Mfma16x16x32, kBfloat>(d, a, b);
}

// In doubles, since a scaled element can lie outside a float's range while its products do not.
template <int kFormatA, int kFormatB>
void mfma_scale_16x16x128(float* d, const void* a, const void* b, int a_scale, int b_scale) {
  using InA = Slots<typename ScaledOperand<kFormatA>::Layout>;
  using InB = Slots<typename ScaledOperand<kFormatB>::Layout>;
  constexpr auto kFormat = emulator::Format::float64;
  static constexpr emulator::MatrixInstruction kInstruction{
      16, 16, 128, {kFormat, InA::a}, {kFormat, InB::b}, InA::sum};
  double left[32], right[32], sums[] = {d[0], d[1], d[2], d[3]};
  scaled_elements<kFormatA>(left, a, a_scale);
  scaled_elements<kFormatB>(right, b, b_scale);
  emulator::multiply(kInstruction, sums, left, right);
  for (int r = 0; r < 4; ++r) d[r] = float(sums[r]);
}

template <bool kBfloat>
void wmma_16x16x32(float* d, const void* a, const void* b) {
  multiply<Wmma16x16x32, kBfloat>(d, a, b);
}

template <typename Layout>
void multiply_fp8(float* d, const void* a, const void* b,
                  double (*element)(const unsigned char*, int)) {
  using Where = Slots<Layout>;
  constexpr auto kFormat = emulator::Format::float64;
  static constexpr emulator::MatrixInstruction kInstruction{
      16, 16, Layout::kDepth, {kFormat, Where::a}, {kFormat, Where::b}, Where::sum};
  double left[Layout::kElements], right[Layout::kElements], sums[Layout::kSums];
  for (int e = 0; e < Layout::kElements; ++e) {
    left[e] = element(static_cast<const unsigned char*>(a), e);
    right[e] = element(static_cast<const unsigned char*>(b), e);
  }
  for (int r = 0; r < Layout::kSums; ++r) sums[r] = d[r];
  emulator::multiply(kInstruction, sums, left, right);
  for (int r = 0; r < Layout::kSums; ++r) d[r] = float(sums[r]);
}

// FNUZ's bias is one more than OCP's, and its only NaN is in place of minus zero.
inline double fnuz_element(const unsigned char* bytes, int e) {
  return bytes[e] == 0x80 ? __builtin_nan("") : number<4, 3>(bytes[e]) / 2;
}

inline void mfma_16x16x32_fp8(float* d, const void* a, const void* b) {
  multiply_fp8<Mfma16x16x32>(d, a, b, fnuz_element);
}

inline void wmma_16x16x64_fp8(float* d, const void* a, const void* b) {
  multiply_fp8<Wmma16x16x64Fp8>(d, a, b, ScaledOperand<0>::element);
}

template <typename T>
FUNC void settle(T&) {}

}  // namespace amdgcn
