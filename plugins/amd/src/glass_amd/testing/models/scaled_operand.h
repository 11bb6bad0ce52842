// What an operand of the scaled MFMA means, by the OCP's definitions.
#pragma once

#include "emulator.h"
#include "lane_layouts.h"

namespace amdgcn {

inline double power_of_two(int exponent) {
  return emulator::bit_cast<double>((1023ull + exponent) << 52);
}

inline double scale_value(unsigned byte) {
  return byte == 255 ? __builtin_nan("") : power_of_two(int(byte) - 127);
}

template <int kExponentBits, int kFractionBits>
double number(unsigned code) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kOne = 1 << kFractionBits;
  const int exponent = code / kOne % (1 << kExponentBits), fraction = code % kOne;
  const double magnitude =
      (exponent ? kOne + fraction : 2 * fraction) * power_of_two(exponent - kBias - kFractionBits);
  return code >> (kExponentBits + kFractionBits) ? -magnitude : magnitude;
}

// By the instruction's number for the format: the layout, and element e of a lane's bytes.
template <int kFormat>
struct ScaledOperand;

template <>
struct ScaledOperand<0> {
  using Layout = Mfma16x16x128Fp8;

  static double element(const unsigned char* bytes, int e) {
    return bytes[e] % 128 == 127 ? __builtin_nan("") : number<4, 3>(bytes[e]);
  }
};

template <>
struct ScaledOperand<1> {
  using Layout = Mfma16x16x128Fp8;

  static double element(const unsigned char* bytes, int e) {
    if (bytes[e] % 128 > 124) return __builtin_nan("");
    return number<5, 2>(bytes[e]) * (bytes[e] % 128 == 124 ? __builtin_inf() : 1);
  }
};

template <>
struct ScaledOperand<4> {
  using Layout = Mfma16x16x128Fp4;

  static double element(const unsigned char* bytes, int e) {
    return number<2, 1>(bytes[e / 2] >> e % 2 * 4 & 15);
  }
};

// A lane's elements, each times the scale of its block, which another lane may hold.
template <int kFormat>
void scaled_elements(double* values, const void* bytes, int scale) {
  using Operand = ScaledOperand<kFormat>;
  using Layout = typename Operand::Layout;
  const auto scales = emulator::exchange(scale);
  const int lane = emulator::lane();
  for (int e = 0; e < Layout::kElements; ++e) {
    const int holder = Layout::scale_lane(Layout::index(lane), Layout::k(lane, e) / 32);
    values[e] = Operand::element(static_cast<const unsigned char*>(bytes), e) *
                scale_value(scales[holder] & 255);
  }
}

}  // namespace amdgcn
