// The instructions of include/ptx.h, modelled on the PTX ISA's description of each.
#pragma once

namespace ptx {

using uint16 = unsigned short;
using uint32 = unsigned int;
using emulator::Format;
using emulator::Slot;

inline float f32_from_f16(uint16 bits) { return emulator::bit_cast<_Float16>(bits); }
inline uint16 f16_from_f32(float value) { return emulator::bit_cast<uint16>(_Float16(value)); }

inline uint16 bf16_from_f32(float value) {
  if (value != value) return 0x7fff;
  const uint32 kept = __float_as_uint(value) >> 16, dropped = __float_as_uint(value) & 0xffff;
  return kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

template <bool kBfloat>
uint32 pair_from_f32(float low, float high) {
  const auto narrow = kBfloat ? bf16_from_f32 : f16_from_f32;
  return narrow(low) | uint32(narrow(high)) << 16;
}

inline uint32 f16x2_from_e4m3x2(uint16 codes) {
  auto widen = [](int code) -> uint32 {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float value = (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.0f;
    return (code & 0x7f) == 0x7f ? 0x7fff : f16_from_f32(code & 0x80 ? -value : value);
  };
  return widen(codes & 0xff) | widen(codes >> 8) << 16;
}

template <bool kE5M2>
uint16 fp8x2_from_f16x2(uint32 pair) {
  auto narrow = [](uint16 bits) -> uint32 {
    auto value_of = [](int code) {
      return f32_from_f16(kE5M2 ? code << 8 : f16x2_from_e4m3x2(code));
    };
    const float magnitude = f32_from_f16(bits & 0x7fff);
    if (magnitude != magnitude) return 0x7f;
    // The last code whose midpoint with the one before is passed, or is met if the code is even.
    int code = 0;
    for (int step = 64; step; step /= 2) {
      const int next = code + step;
      if (next > (kE5M2 ? 0x7b : 0x7e)) continue;
      const float middle = (value_of(next - 1) + value_of(next)) / 2;
      if (magnitude > middle || (magnitude == middle && next % 2 == 0)) code = next;
    }
    return code | (bits >> 8 & 0x80);
  };
  return narrow(pair) | narrow(pair >> 16) << 8;
}

inline uint32 mul_f16x2(uint32 x, uint32 y) {
  return pair_from_f32<false>(f32_from_f16(x) * f32_from_f16(y),
                              f32_from_f16(x >> 16) * f32_from_f16(y >> 16));
}

// A product of two has at most 16 bits, so a float holds it, or it is below half of the least.
inline uint32 mul_bf16x2(uint32 x, uint32 y) {
  return pair_from_f32<true>(__uint_as_float(x << 16) * __uint_as_float(y << 16),
                             __uint_as_float(x & 0xffff0000) * __uint_as_float(y & 0xffff0000));
}

inline uint32 prmt(uint32 low, uint32 high, uint32 selector) {
  uint32 result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    const uint32 byte = 0xffu << 8 * i;
    if (selector >> 4 * i & 8) result = result >> 8 * i & 0x80 ? result | byte : result & ~byte;
  }
  return result;
}

// A subnormal result is flushed.
inline float ex2_approx(float x) { return x < -126 ? 0 : exp2f(x); }
inline float rcp_approx(float x) { return x > 0x1p126f ? 0 : 1 / x; }

inline void require_shared(const void* pointer, int bytes) {
  if (reinterpret_cast<emulator::size_t>(pointer) % bytes)
    emulator::fail("misaligned shared address");
  if (!emulator::is_shared(pointer, bytes)) emulator::fail("out-of-bounds shared address");
}

template <int kBytes, bool kBypassL1>
void cp_async(void* to, const void* from, int source_bytes) {
  require_shared(to, kBytes);
  if (reinterpret_cast<emulator::size_t>(from) % kBytes)
    emulator::fail("misaligned global address");
  emulator::copy_begin(to, from, kBytes, source_bytes);
}

inline void prefetch_l1(const void*) {}
inline uint16 half_of(uint32 word, int which) { return word >> 16 * which; }

// Launches run one after the other.
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}

inline void cp_async_commit() { emulator::copy_commit(); }

template <int kPending>
void cp_async_wait() {
  emulator::copy_wait(kPending);
}

// Lanes 8q to 8q + 7 give the rows of matrix q. Lane l gets elements 2 (l % 4) and the next of
// row l / 4, or when transposed, of that column.
template <bool kTranspose>
__attribute__((noinline)) void ldmatrix_x4(uint32 (&to)[4], const void* line) {
  struct Row {
    uint16 at[8];
  };
  require_shared(line, sizeof(Row));
  const auto rows = emulator::exchange(*static_cast<const Row*>(line));
  const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
  for (int q = 0; q < 4; ++q) {
    const uint16 low = kTranspose ? rows[8 * q + pair].at[group] : rows[8 * q + group].at[pair];
    const uint16 high =
        kTranspose ? rows[8 * q + pair + 1].at[group] : rows[8 * q + group].at[pair + 1];
    to[q] = low | uint32(high) << 16;
  }
}

// With g = lane / 4 and t = lane % 4, sum i is at row g + 8 (i / 2), column 2t + i % 2.
inline Slot sum_slot(int row, int column) {
  return {row % 8 * 4 + column / 2, row / 8 * 2 + column % 2};
}

// Register i of A holds row g + 8 (i % 2) at k = 2t + 8 (i / 2) and the next; register i of B holds
// column g at k = 2t + 8i and the next.
inline Slot narrow_a_slot(int row, int k) {
  return {row % 8 * 4 + k % 8 / 2, (row / 8 + k / 8 * 2) * 2 + k % 2};
}
inline Slot narrow_b_slot(int k, int column) { return {column * 4 + k % 8 / 2, k / 8 * 2 + k % 2}; }

template <bool kBfloat>
void mma_m16n8k16(float* d, const uint32* a, const uint32* b) {
  constexpr Format kFormat = kBfloat ? Format::bfloat16 : Format::float16;
  static constexpr emulator::MatrixInstruction kInstruction{
      16, 8, 16, {kFormat, narrow_a_slot}, {kFormat, narrow_b_slot}, sum_slot};
  emulator::multiply(kInstruction, d, a, b);
}

// Element i of A is at (g + 8 (i % 2), t + 4 (i / 2)), and of B at (t + 4i, g).
inline Slot wide_a_slot(int row, int k) { return {row % 8 * 4 + k % 4, row / 8 + k / 4 * 2}; }
inline Slot wide_b_slot(int k, int column) { return {column * 4 + k % 4, k / 4}; }

inline void mma_m8n8k4(double* d, double a, double b) {
  static constexpr emulator::MatrixInstruction kInstruction{
      8, 8, 4, {Format::float64, wide_a_slot}, {Format::float64, wide_b_slot}, sum_slot};
  emulator::multiply(kInstruction, d, &a, &b);
}

inline void mma_m16n8k8(double* d, const double* a, const double* b) {
  static constexpr emulator::MatrixInstruction kInstruction{
      16, 8, 8, {Format::float64, wide_a_slot}, {Format::float64, wide_b_slot}, sum_slot};
  emulator::multiply(kInstruction, d, a, b);
}

}  // namespace ptx
