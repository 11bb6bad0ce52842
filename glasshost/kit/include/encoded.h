// An encoded matrix in device memory, and the pieces of it that threads load and decode.
//
// Beside what scaling.h lists, a Spec has the codes' Format, and T, the byte or word that they are
// packed in. Its flags are:
//   kIsMx          blocks of 32 along k, with E8M0 scales and nothing else
//   kPackedAlongK  an item holds neighbours along k, and not neighbouring lines
//   kVectors       a piece can be read in one aligned load
//   kWholePieces   no piece reaches past the end of k
//   kOneBlock      no piece straddles blocks
#pragma once

#include "scaling.h"

namespace glass {

// Indexed (line, k).
template <typename Spec>
struct Encoded {
  using T = typename Spec::T;
  using Real = typename Spec::Real;
  CONST int kBits = Spec::Format::kBits, kPerItem = 8 * sizeof(T) / kBits;

  Lines<T> codes;
  Scaling<Spec> scaling;
  int64 depth;
  // Where line 0 lies among the lines that `scaling` counts.
  int first_line;

  // `line` must start an item.
  FUNC Encoded from(int64 line) const THREAD {
    Encoded rest = {codes.from(Spec::kPackedAlongK ? line : line / kPerItem), scaling, depth,
                    Spec::kIsMx ? 0 : first_line + int(line)};
    if (Spec::kIsMx) rest.scaling.scales = scaling.scales.from(line);
    return rest;
  }

  FUNC int64 line_block(int64 line) const THREAD { return scaling.line_block(first_line + line); }

  FUNC unsigned code(int64 line, int64 k) const THREAD {
    const unsigned item =
        Spec::kPackedAlongK ? *codes.at(line, k / kPerItem) : *codes.at(line / kPerItem, k);
    return item >> (unsigned(Spec::kPackedAlongK ? k : line) % kPerItem * kBits) &
           ((1 << kBits) - 1);
  }

  FUNC Real value(int64 line, int64 k) const THREAD {
    return scaling.value(Spec::Format::decode(code(line, k)),
                         scaling.at(line_block(line), scaling.k_block(k)), scaling.factor());
  }
};

// kCount neighbouring codes along k, with their block's numbers. Piece `index` starts at
// k = index * kCount.
template <typename Spec, int kCount>
struct Piece {
  using Source = Encoded<Spec>;
  using Real = typename Spec::Real;
  using Words = Pack<unsigned, kCount * Source::kBits / 32>;
  template <typename To>
  using Vector = Pack<To, kVectorBytes / sizeof(To)>;
  CONST int kItems = kCount / Source::kPerItem;

  Words words;
  typename Scaling<Spec>::Stored block;

  static FUNC int64 k_block(THREAD const Source& x, int64 index) {
    return Spec::kIsMx ? index / (kMxBlock / kCount) : x.scaling.k_block(index * kCount);
  }

  static FUNC void ask_for(THREAD const Source& x, int64 line, int64 index) {
    prefetch(x.codes.at(line, 0) + index * kItems);
    prefetch(x.scaling.scales.at(x.line_block(line), k_block(x, index)));
  }

  // Codes past the end of k read as 0.
  FUNC void load(THREAD const Source& x, int64 line, int64 index) THREAD {
    if (Spec::kOneBlock) block = x.scaling.load(x.line_block(line), k_block(x, index));
    if (Spec::kVectors) {
      words = load_pack<Words>(
          reinterpret_cast<GLOBAL const unsigned*>(x.codes.at(line, 0) + index * kItems));
      return;
    }
    constexpr int kStep = Spec::kPackedAlongK ? Source::kPerItem : 1;
    words = Words{};
    UNROLL
    for (int e = 0; e < kCount; e += kStep) {
      if (!Spec::kWholePieces && index * kCount + e >= x.depth) continue;
      const unsigned bits = Spec::kPackedAlongK ? *x.codes.at(line, index * kItems + e / kStep)
                                                : x.code(line, index * kCount + e);
      words.at[e * Source::kBits / 32] |= bits << e * Source::kBits % 32;
    }
  }

  // One vector of its values, from value `first` on. Those past the end of k are 0. With
  // kHasGain they are multiplied by `gain`, a power of two, before they are rounded.
  template <typename To, bool kHasGain = false>
  FUNC Vector<To> decode(THREAD const Source& x, int64 line, int64 index, int first, Real factor,
                         float gain = 1) const THREAD {
    return values<To, kHasGain>(Flag<Spec::kIsMx>{}, x, line, index * kCount, first, factor, gain);
  }

  template <typename To, bool kHasGain>
  FUNC Vector<To> values(Flag<true>, THREAD const Source&, int64, int64, int first, Real,
                         float gain) const THREAD {
    const unsigned scale = kHasGain ? scale_times(block.scale, gain) : block.scale;
    return MxDecoder<typename Spec::Format, To>(scale).run(words.at, first);
  }

  template <typename To, bool kHasGain>
  FUNC Vector<To> values(Flag<false>, THREAD const Source& x, int64 line, int64 start, int first,
                         Real factor, float gain) const THREAD {
    Vector<To> vector;
    UNROLL
    for (int e = 0; e < Vector<To>::kSize; ++e) {
      const int64 k = start + first + e;
      const BlockScale<Real> own =
          Spec::kOneBlock
              ? x.scaling.widen(block)
              : x.scaling.at(x.line_block(line), x.scaling.k_block(smaller(k, x.depth - 1)));
      const float code =
          CodePair<typename Spec::Format>::decode(words.at, first + e - e % 2).at[e % 2];
      const Real value = x.scaling.value(code, own, factor);
      const bool exists = Spec::kWholePieces || k < x.depth;
      vector.at[e] = static_cast<To>(!exists ? 0 : kHasGain ? value * gain : value);
    }
    return vector;
  }
};

}  // namespace glass
