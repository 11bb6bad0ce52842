// Integer codes of up to 8 bits. formats.h says what a format has.
#pragma once

#include "basics.h"

namespace glass {

template <int kWidth, bool kSigned>
struct Integer {
  CONST int kBits = kWidth;
  CONST unsigned kSign = kSigned ? 1 << (kBits - 1) : 0;

  using Item = Byte;

  static FUNC float largest() { return kSigned ? kSign : (1 << kBits) - 1; }
  static FUNC float least() { return 1; }

  // The code becomes the last bits of 2^23, which is quicker than a conversion instruction.
  static FUNC float decode(unsigned code) {
    return bit_cast<float>(code ^ (0x4b000000 | kSign)) - (8388608.0f + kSign);
  }
};

using Uint4 = Integer<4, false>;
using Uint8 = Integer<8, false>;
using Int8 = Integer<8, true>;

}  // namespace glass
