// The formats of an encoded tensor's codes, and of its scales, zero points and biases.
//
// A format has `decode`, which gives the value of a stored `Item`. One for codes also has kBits,
// which is 4 or 8, and its `largest()` and `least()` magnitudes. To add one, include its header
// here, and name its type in ops/quantize/kernels/codes.py.
#pragma once

#include "integers.h"
#include "mx.h"

namespace glass {

// Byte e is 2^(e - 127), and 255 is NaN. Byte 0 gives a subnormal number.
struct E8M0 {
  using Item = Byte;
  CONST unsigned kLeastBits = 0x00400000;

  static FUNC float decode(unsigned e) {
    return bit_cast<float>(e == 255 ? 0x7fc00000u : larger(e << 23, unsigned(kLeastBits)));
  }
};

// A type that the language has.
template <typename T>
struct Native {
  using Item = T;

  static FUNC float decode(T x) { return static_cast<float>(x); }
};

// Codes `first` and `first + 1` of some words, which have the first code in the lowest bits. A
// vendor's atoms.h may specialise it for a conversion instruction.
template <typename Format>
struct CodePair {
  static FUNC Pack<float, 2> decode(THREAD const unsigned* words, int first) {
    const int bit = first * Format::kBits;
    const unsigned both = words[bit / 32] >> bit % 32, mask = (1 << Format::kBits) - 1;
    return {{Format::decode(both & mask), Format::decode(both >> Format::kBits & mask)}};
  }
};

}  // namespace glass
