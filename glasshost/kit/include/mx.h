// OCP's MX formats: blocks of 32 codes that share a power of two.
#pragma once

#include "float8.h"

namespace glass {

using E2M1 = Minifloat<1, 1, Specials::none, 4>;

CONST int kMxBlock = 32;

// Byte e is 2^(e - 127), as two factors that no device flushes. 255 is NaN.
struct Scale {
  float first, second;

  FUNC explicit Scale(unsigned e) THREAD
      : first(e == 0 ? 0.5f : 1.0f),
        second(bit_cast<float>(e == 255 ? 0x7fc00000u : larger(e, 1u) << 23)) {}
};

// The scale byte of that scale times a power of two, where the product is not too large.
FUNC unsigned scale_times(unsigned e, float power) {
  return larger(int(e + (bit_cast<unsigned>(power) >> 23)) - 127, 0);
}

// Makes vectors of `To` from codes that are packed in words, the first in the lowest bits. A
// vendor's atoms.h may specialise it.
template <typename Format, typename To>
struct MxDecoder {
  using Vector = Pack<To, kVectorBytes / sizeof(To)>;

  Scale scale;

  FUNC explicit MxDecoder(unsigned e) THREAD : scale(e) {}

  FUNC Vector run(THREAD const unsigned* words, int first) const THREAD {
    Vector values;
    UNROLL
    for (int e = 0; e < Vector::kSize; ++e) {
      const int bit = (first + e) * Format::kBits;
      const Either<sizeof(To) == 8, To, float> code =
          Format::decode(words[bit / 32] >> bit % 32 & (2 * Format::kSign - 1));
      values.at[e] = static_cast<To>(code * scale.first * scale.second);
    }
    return values;
  }
};

}  // namespace glass
