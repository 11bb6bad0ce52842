// MX on the 16-bit matrix instructions. atoms.h includes this.
#pragma once

#include "float8_atoms.h"
#include "formats.h"

namespace glass {

// Pair i of some codes, in bfloat16.
template <typename Format>
FUNC unsigned bfloat_pair(const unsigned* words, int i) {
  return widen_pair<Format, true>(words[i / 2], i % 2);
}

// A code's three low bits go to the end of the exponent and the start of the fraction. That is its
// value times 2^-126, subnormals included.
FUNC unsigned tiny_pair(const unsigned* words, int i) {
  // Each half gets a byte with its code in the upper four bits, and above that eight copies of the
  // sign.
  const unsigned codes = ptx::prmt(words[i / 4] << 4, words[i / 4], 0xc480 + 0x1111 * (i % 4));
  return codes << 2 & 0x81c081c0;
}

template <>
FUNC unsigned bfloat_pair<E2M1>(const unsigned* words, int i) {
  return ptx::mul_bf16x2(tiny_pair(words, i), 0x7e807e80);
}

template <int kFractionBits, int kBias, Specials kSpecials>
struct CodePair<Minifloat<kFractionBits, kBias, kSpecials>> {
  static FUNC Pack<float, 2> decode(const unsigned* words, int first) {
    using Format = Minifloat<kFractionBits, kBias, kSpecials>;
    const unsigned pair = widen_pair<Format, false>(words[first / 4], first / 2 % 2);
    return {{ptx::f32_from_f16(pair), ptx::f32_from_f16(pair >> 16)}};
  }
};

template <>
struct CodePair<E2M1> {
  static FUNC Pack<float, 2> decode(const unsigned* words, int first) {
    const unsigned pair = bfloat_pair<E2M1>(words, first / 2);
    return {{bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000)}};
  }
};

// It scales in bfloat16, which has float32's range. That is exact for all but subnormals.
template <typename Format, typename To, bool kBfloat>
struct MxPairDecoder {
  using Vector = Pack<To, 8>;

  unsigned factor;

  FUNC explicit MxPairDecoder(unsigned e)
      : factor((e == 0 ? 0x40 : e << 7 | (e == 255)) * 0x10001) {}

  FUNC unsigned pair(const unsigned* words, int i) const {
    const unsigned scaled = ptx::mul_bf16x2(bfloat_pair<Format>(words, i), factor);
    if (kBfloat) return scaled;
    return ptx::pair_from_f32<false>(bit_cast<float>(scaled << 16),
                                     bit_cast<float>(scaled & 0xffff0000));
  }

  FUNC Vector run(const unsigned* words, int first) const {
    Pack<unsigned, 4> pairs;
    UNROLL
    for (int i = 0; i < 4; ++i) pairs.at[i] = pair(words, first / 2 + i);
    return bit_cast<Vector>(pairs);
  }
};

template <typename Format>
struct MxDecoder<Format, half> : MxPairDecoder<Format, half, false> {
  using MxPairDecoder<Format, half, false>::MxPairDecoder;
};
template <typename Format>
struct MxDecoder<Format, bfloat> : MxPairDecoder<Format, bfloat, true> {
  using MxPairDecoder<Format, bfloat, true>::MxPairDecoder;
};

// 8 x 16 x 128 for a few rows, where b is a RawLoader's tile. The operands are swapped, so that b
// gets the instruction's long side. Each of four lanes takes a whole block along k.
template <typename Format, bool kBfloat>
struct MmaMx {
  using Sum = float;
  CONST int kM = 8, kN = 16, kK = 128, kSums = 4, kRun = 1;
  CONST int kHalfBytes = 2 * Format::kBits;

  struct A {
    Pack<unsigned, 4> pairs[4];
  };
  struct B {
    unsigned pairs[2][16];
  };
  struct Block {
    unsigned words[kHalfBytes / 2];
  };

  // Two lanes of the four take their block's halves in the other order, which puts their reads of
  // a in other banks.
  static FUNC int swap(int lane) { return lane / 2 % 2; }

  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
    static_assert(!Source::kColumnMajor, "a is read in vectors along k");
    A a;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int own = lane % 4 * kMxBlock + (i ^ 2 * swap(lane)) * 8;
      a.pairs[i] = load_pack<Pack<unsigned, 4>>(tile.at(lane / 4, own, row, k));
    }
    return a;
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    B b;
    UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const int line = column + 8 * lower;
      const Block block = load_block(tile.codes(), line, k, lane);
      decode(block, tile.scale(lane / 4, lane % 4, line, k / kMxBlock), b.pairs[lower]);
    }
    return b;
  }

  // This lane's, of the eight lines from `line` on.
  template <typename Source>
  static FUNC Block load_block(Source codes, int line, int k, int lane) {
    using Half = Pack<unsigned, kHalfBytes / 4>;
    Block block;
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const int own = (lane % 4 * 2 + (h ^ swap(lane))) * kHalfBytes;
      const Half part = load_pack<Half>(codes.at(lane / 4, own, line, k * Format::kBits / 8));
      UNROLL
      for (int i = 0; i < Half::kSize; ++i) block.words[h * Half::kSize + i] = part.at[i];
    }
    return block;
  }

  static FUNC void decode(const Block& block, unsigned scale, unsigned (&pairs)[16]) {
    const MxDecoder<Format, Either<kBfloat, bfloat, half>> decoder(scale);
    UNROLL
    for (int i = 0; i < 16; ++i) pairs[i] = decoder.pair(block.words, i);
  }

  static FUNC void mma(float* accum, const A& a, const B& b) {
    UNROLL
    for (int i = 0; i < 16; i += 2) {
      const unsigned left[] = {b.pairs[0][i], b.pairs[1][i], b.pairs[0][i + 1], b.pairs[1][i + 1]};
      ptx::mma_m16n8k16<kBfloat>(accum, left, &a.pairs[i / 4].at[i % 4]);
    }
  }

  static FUNC int row(int lane, int e) { return lane % 4 * 2 + e % 2; }
  static FUNC int column(int lane, int e) { return lane / 4 + e / 2 * 8; }
};

}  // namespace glass
