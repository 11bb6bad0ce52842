// The functions that generated kernels call.
#pragma once

#include "prelude.h"

namespace glass {
namespace elementary {

using math::abs;
using math::exp;
using math::fma;
FUNC float floor(float x) { return metal::floor(x); }
FUNC float sqrt(float x) { return metal::precise::sqrt(x); }
FUNC float log(float x) { return metal::precise::log(x); }
FUNC float sin(float x) { return metal::precise::sin(x); }
FUNC float cos(float x) { return metal::precise::cos(x); }
FUNC float tan(float x) { return metal::precise::tan(x); }
FUNC float asin(float x) { return metal::precise::asin(x); }
FUNC float acos(float x) { return metal::precise::acos(x); }
FUNC float tanh(float x) { return metal::precise::tanh(x); }
FUNC float rsqrt(float x) { return metal::precise::rsqrt(x); }
FUNC float reciprocal(float x) { return 1 / x; }
FUNC float pow(float x, float y) { return metal::precise::pow(x, y); }

// Metal's may give NaN for two zeros, where C's goes by their signs.
FUNC float atan2(float y, float x) {
  const float side = as_type<int>(x) < 0 ? -1.0f : 1.0f;
  return metal::precise::atan2(y, x == 0 && y == 0 ? side : x);
}

// Metal has no way to make the compiler compute a value by this point.
FUNC void settle(float) {}

// The 32 bits that hold the sign and the exponent. The second argument only gives the type.
FUNC int high_bits(float x) { return as_type<int>(x); }
FUNC float with_high_bits(int bits, float) { return as_type<float>(bits); }

FUNC int shuffle_xor(int value, int mask) { return metal::simd_shuffle_xor(value, ushort(mask)); }

// For a block of one warp, where the block's barrier has nobody to wait for.
FUNC void warp_barrier() { barrier(); }

}  // namespace elementary
}  // namespace glass
