// The 8-bit and 4-bit floats, with no vendor's instruction, so that all give the same bytes.
#pragma once

#include "basics.h"

namespace glass {

// What the highest codes mean: OCP E4M3's NaN, IEEE's infinities and NaNs, or just numbers. FNUZ
// has its NaN in place of minus zero.
enum class Specials { nan_only, ieee, unsigned_zero, none };

template <int kFractionBits, int kBias, Specials kSpecials, int kWidth = 8>
struct Minifloat {
  CONST int kBits = kWidth, kDropped = 23 - kFractionBits;
  CONST unsigned kSign = 1 << (kBits - 1), kRebias = (127 - kBias) << 23;
  CONST unsigned kLargest = kSign - (kSpecials == Specials::ieee       ? 5
                                     : kSpecials == Specials::nan_only ? 2
                                                                       : 1);
  CONST unsigned kNan = kSpecials == Specials::unsigned_zero ? kSign : kSign - 1;
  // As floats.
  CONST unsigned kLargestBits = (kLargest << kDropped) + kRebias,
                 kLeastNormalBits = kRebias + (1 << 23);

  using Item = Byte;

  unsigned char bits;

  // The largest and the least magnitude that a finite code has, other than zero.
  static FUNC float largest() { return decode(kLargest); }
  static FUNC float least() { return decode(1); }

  static FUNC float decode(unsigned code) {
    const unsigned magnitude = code & (kSign - 1);
    float value = magnitude >> kFractionBits
                      ? bit_cast<float>((magnitude << kDropped) + kRebias)
                      : float(magnitude) * (1.0f / (1 << (kBias + kFractionBits - 1)));
    if (kSpecials == Specials::unsigned_zero ? code == kNan : magnitude > kLargest) {
      const bool is_infinite = kSpecials == Specials::ieee && magnitude == kLargest + 1;
      value = bit_cast<float>(is_infinite ? 0x7f800000u : 0x7fc00000u);
    }
    return bit_cast<float>(bit_cast<unsigned>(value) | (code & kSign) << (32 - kBits));
  }

  // Moves a word's codes down, and puts that of a number on top: the nearest, with ties to even.
  // It saturates. FNUZ is left with a minus zero.
  static FUNC unsigned push(unsigned word, float value) {
    const float size = math::min(math::abs(value), bit_cast<float>(unsigned(kLargestBits)));
    const unsigned binade =
        bit_cast<unsigned>(math::max(size, bit_cast<float>(unsigned(kLeastNormalBits)))) &
        0x7f800000;
    // The sum's last bit is one step of the binade, so the addition rounds. The factor's own last
    // bits take the bias out of the exponent that is added next.
    constexpr unsigned kFactor = (127 + kDropped) << 23 | (-(kLeastNormalBits >> kDropped) & 0xff);
    const float sum = math::fma(bit_cast<float>(binade), bit_cast<float>(kFactor), size);
    const unsigned code =
        (bit_cast<unsigned>(sum) << (32 - kBits)) + (binade << (32 - kBits - kDropped));
    return (code + (word >> kBits)) | (bit_cast<unsigned>(value) & 0x80000000);
  }

  static FUNC unsigned encode(float value) {
    if (value != value) return kNan;
    const unsigned code = push(0, value) >> (32 - kBits);
    return kSpecials == Specials::unsigned_zero && code == kSign ? 0 : code;
  }
};

using E4M3 = Minifloat<3, 7, Specials::nan_only>;
using E5M2 = Minifloat<2, 15, Specials::ieee>;
using E4M3Fnuz = Minifloat<3, 8, Specials::unsigned_zero>;
using E5M2Fnuz = Minifloat<2, 16, Specials::unsigned_zero>;

// An element of any floating-point type in device memory.
template <typename T>
FUNC float read_real(GLOBAL const T* from) {
  return static_cast<float>(*from);
}

template <int kFractionBits, int kBias, Specials kSpecials>
FUNC float read_real(GLOBAL const Minifloat<kFractionBits, kBias, kSpecials>* from) {
  return Minifloat<kFractionBits, kBias, kSpecials>::decode(from->bits);
}

// The same in the other direction, in registers.
template <typename T>
FUNC void set_real(THREAD T& to, float value) {
  to = static_cast<T>(value);
}

template <int kFractionBits, int kBias, Specials kSpecials>
FUNC void set_real(THREAD Minifloat<kFractionBits, kBias, kSpecials>& to, float value) {
  to.bits = Minifloat<kFractionBits, kBias, kSpecials>::encode(value);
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
