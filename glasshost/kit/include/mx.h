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

// kCount neighbouring codes of one block, and their scale. Spec has the Format; T, which is a
// byte or a word; and kVectors, if the codes can be read in one aligned load.
template <typename Spec, int kCount>
struct MxPiece {
  using T = typename Spec::T;
  using Words = Pack<unsigned, kCount * Spec::Format::kBits / 32>;
  CONST int kPerWord = 4 / sizeof(T);

  Words words;
  unsigned scale;

  static FUNC void ask_for(Lines<T> codes, Lines<Byte> scales, int64 line, int64 piece) {
    prefetch(codes.at(line, 0) + piece * Words::kSize * kPerWord);
    prefetch(scales.at(line, piece / (kMxBlock / kCount)));
  }

  // The piece that is number `piece` along line `line`.
  FUNC void load(Lines<T> codes, Lines<Byte> scales, int64 line, int64 piece) THREAD {
    scale = *scales.at(line, piece / (kMxBlock / kCount));
    const int64 first = piece * Words::kSize * kPerWord;
    if (Spec::kVectors) {
      words = load_pack<Words>(reinterpret_cast<GLOBAL const unsigned*>(codes.at(line, 0) + first));
      return;
    }
    words = Words{};
    UNROLL
    for (int i = 0; i < Words::kSize * kPerWord; ++i)
      words.at[i / kPerWord] |= unsigned(*codes.at(line, first + i)) << i % kPerWord * 8;
  }
};

}  // namespace glass
