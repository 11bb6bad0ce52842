// The 8-bit floats, in plain integer arithmetic, so that every vendor gives the same bytes.
#pragma once

#include "basics.h"

namespace glass {

// What the highest codes mean: OCP E4M3's NaN, IEEE's infinities and NaNs, or FNUZ's numbers.
enum class Specials { nan_only, ieee, unsigned_zero };

template <int kFractionBits, int kBias, Specials kSpecials>
struct Float8 {
  CONST int kDropped = 23 - kFractionBits;
  CONST unsigned kRebias = (127 - kBias) << 23;
  CONST unsigned kLargest = kSpecials == Specials::ieee       ? 0x7b
                            : kSpecials == Specials::nan_only ? 0x7e
                                                              : 0x7f;
  CONST unsigned kNan = kSpecials == Specials::unsigned_zero ? 0x80 : 0x7f;
  // The step between subnormals is 1 / kSteps.
  CONST float kSteps = 1 << (kBias + kFractionBits - 1);

  unsigned char bits;

  static FUNC float decode(unsigned code) {
    const unsigned magnitude = code & 0x7f;
    float value = magnitude >> kFractionBits ? bit_cast<float>((magnitude << kDropped) + kRebias)
                                             : float(magnitude) * (1 / kSteps);
    if (kSpecials == Specials::unsigned_zero ? code == kNan : magnitude > kLargest) {
      const bool is_infinite = kSpecials == Specials::ieee && magnitude == kLargest + 1;
      value = bit_cast<float>(is_infinite ? 0x7f800000u : 0x7fc00000u);
    }
    return bit_cast<float>(bit_cast<unsigned>(value) | (code & 0x80) << 24);
  }

  // To the nearest, with ties to even. It saturates.
  static FUNC unsigned encode(float value) {
    const unsigned sign = bit_cast<unsigned>(value) >> 24 & 0x80;
    const unsigned wide = bit_cast<unsigned>(value) & 0x7fffffff;
    if (wide > 0x7f800000) return kNan;
    // From 2^23 on floats are whole numbers, so the addition rounds.
    const unsigned subnormal =
        bit_cast<unsigned>(math::fma(bit_cast<float>(wide), kSteps, 8388608.0f)) & 0xff;
    const unsigned half_up = (1 << (kDropped - 1)) - 1 + (wide >> kDropped & 1);
    const unsigned normal = smaller((wide - kRebias + half_up) >> kDropped, unsigned(kLargest));
    const unsigned magnitude = wide < kRebias + (1 << 23) ? subnormal : normal;
    return kSpecials == Specials::unsigned_zero && magnitude == 0 ? 0 : sign | magnitude;
  }
};

using E4M3 = Float8<3, 7, Specials::nan_only>;
using E5M2 = Float8<2, 15, Specials::ieee>;
using E4M3Fnuz = Float8<3, 8, Specials::unsigned_zero>;
using E5M2Fnuz = Float8<2, 16, Specials::unsigned_zero>;

// An element of any floating-point type in device memory.
template <typename T>
FUNC float read_real(GLOBAL const T* from) {
  return static_cast<float>(*from);
}

template <int kFractionBits, int kBias, Specials kSpecials>
FUNC float read_real(GLOBAL const Float8<kFractionBits, kBias, kSpecials>* from) {
  return Float8<kFractionBits, kBias, kSpecials>::decode(from->bits);
}

template <typename T>
FUNC void write_real(GLOBAL T* to, float value) {
  *to = static_cast<T>(value);
}

template <int kFractionBits, int kBias, Specials kSpecials>
FUNC void write_real(GLOBAL Float8<kFractionBits, kBias, kSpecials>* to, float value) {
  to->bits = Float8<kFractionBits, kBias, kSpecials>::encode(value);
}

// Makes one vector of `To` from bytes that are packed in words. A vendor's atoms.h may specialise
// it for a conversion instruction.
template <typename From, typename To>
struct Decoder {
  using Vector = Pack<To, kVectorBytes / sizeof(To)>;

  static FUNC Vector run(THREAD const unsigned* words) {
    Vector values;
    UNROLL
    for (int e = 0; e < Vector::kSize; ++e)
      values.at[e] = static_cast<To>(From::decode(words[e / 4] >> e % 4 * 8 & 0xff));
    return values;
  }
};

}  // namespace glass
