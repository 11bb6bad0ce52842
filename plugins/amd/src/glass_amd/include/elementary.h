// The functions that generated kernels call. Most are in AMD's device library, which hiprtc links
// in.
#pragma once

#include "prelude.h"

namespace glass {
namespace elementary {

#define GLASS_UNARY(name)                                \
  GLASS_DEVICE_LIBRARY(float, name, f32, (float x), (x)) \
  GLASS_DEVICE_LIBRARY(double, name, f64, (double x), (x))
#define GLASS_BINARY(name)                                           \
  GLASS_DEVICE_LIBRARY(float, name, f32, (float x, float y), (x, y)) \
  GLASS_DEVICE_LIBRARY(double, name, f64, (double x, double y), (x, y))

GLASS_UNARY(exp)
GLASS_UNARY(log)
GLASS_UNARY(sin)
GLASS_UNARY(cos)
GLASS_UNARY(tan)
GLASS_UNARY(asin)
GLASS_UNARY(acos)
GLASS_UNARY(tanh)
GLASS_BINARY(atan2)
GLASS_BINARY(pow)

#undef GLASS_UNARY
#undef GLASS_BINARY

using math::fma;
FUNC float abs(float x) { return __builtin_fabsf(x); }
FUNC double abs(double x) { return __builtin_fabs(x); }
FUNC float floor(float x) { return __builtin_floorf(x); }
FUNC double floor(double x) { return __builtin_floor(x); }
FUNC float sqrt(float x) { return __builtin_sqrtf(x); }
FUNC double sqrt(double x) { return __builtin_sqrt(x); }

// Of a normal number.
FUNC float reciprocal(float x) { return 1 / x; }
FUNC double reciprocal(double x) { return 1 / x; }
FUNC float rsqrt(float x) { return amdgcn::rsq(x); }
FUNC double rsqrt(double x) { return 1 / sqrt(x); }

using amdgcn::settle;

// The 32 bits that hold the sign and the exponent. The second argument only gives the type.
FUNC int high_bits(float x) { return bit_cast<int>(x); }
FUNC int high_bits(double x) { return int(bit_cast<int64>(x) >> 32); }
FUNC float with_high_bits(int bits, float) { return bit_cast<float>(bits); }
FUNC double with_high_bits(int bits, double) { return bit_cast<double>(int64(bits) << 32); }

FUNC int shuffle_xor(int value, int mask) {
  return amdgcn::ds_bpermute(4 * (amdgcn::thread_x() % kWarp ^ mask), value);
}

// For a block of one warp, where the block's barrier has nobody to wait for.
FUNC void warp_barrier() { barrier(); }

}  // namespace elementary
}  // namespace glass
