// MX on the 16-bit matrix instructions. atoms.h includes this.
#pragma once

#include "float8_atoms.h"
#include "mx.h"

namespace glass {

// Two at a time in bfloat16, which has float32's range. That is exact for all but subnormals.
template <typename Format>
struct BfloatPairs {
  unsigned factor;

  FUNC explicit BfloatPairs(unsigned e) : factor((e == 0 ? 0x40 : e << 7 | (e == 255)) * 0x10001) {}

  FUNC void run(unsigned (&pairs)[4], const unsigned* words, int first) const {
    UNROLL
    for (int i = 0; i < 4; ++i)
      pairs[i] = ptx::mul_bf16x2(widen_pair<Format, true>(words[first / 4 + i / 2], i % 2), factor);
  }
};

// A code's three low bits go to the end of the exponent and the start of the fraction. That is its
// value times 2^-126, subnormals included.
template <>
struct BfloatPairs<E2M1> {
  // The scale times 2^126, in two factors. The second is nearly always 1.
  unsigned factor, excess;

  FUNC explicit BfloatPairs(unsigned e)
      : factor((e == 255 ? 0x7fc0 : smaller(e + 126, 254u) << 7) * 0x10001),
        excess(e > 128 ? ((e - 1) << 7) * 0x10001 : 0) {}

  FUNC void run(unsigned (&pairs)[4], const unsigned* words, int first) const {
    const unsigned even = words[first / 8] & 0x0f0f0f0f, odd = words[first / 8] >> 4 & 0x0f0f0f0f;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      // Selector 8 repeats a byte's top bit, which is 0. The product is two shifts at once.
      const unsigned codes = ptx::prmt(even, odd, 0x8480 + 0x0101 * i);
      pairs[i] = ptx::mul_bf16x2(codes * (1 << 12 | 1 << 6) & 0x81c081c0, factor);
    }
  }

  template <int kVectors>
  FUNC void finish(unsigned (&pairs)[kVectors][4]) const {
    if (excess == 0) return;
    UNROLL
    for (int i = 0; i < 4 * kVectors; ++i)
      pairs[i / 4][i % 4] = ptx::mul_bf16x2(pairs[i / 4][i % 4], excess);
  }
};

// kCount pairs of one block, in either 16-bit type.
template <typename Format, bool kBfloat, int kCount>
FUNC void decode_pairs(unsigned (&pairs)[kCount / 4][4], const unsigned* words, int first,
                       unsigned e) {
  const BfloatPairs<Format> decoder(e);
  UNROLL
  for (int i = 0; i < kCount / 4; ++i) decoder.run(pairs[i], words, first + 8 * i);
  if constexpr (Format::kBits == 4) decoder.finish(pairs);
  UNROLL
  for (int i = 0; i < (kBfloat ? 0 : kCount); ++i) {
    unsigned& pair = pairs[i / 4][i % 4];
    pair =
        ptx::pair_from_f32<false>(bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000));
  }
}

template <typename Format, typename To, bool kBfloat>
struct MxPairDecoder {
  using Vector = Pack<To, 8>;

  unsigned e;

  FUNC explicit MxPairDecoder(unsigned scale) : e(scale) {}

  FUNC Vector run(const unsigned* words, int first) const {
    unsigned pairs[1][4];
    decode_pairs<Format, kBfloat, 4>(pairs, words, first, e);
    return bit_cast<Vector>(
        Pack<unsigned, 4>{{pairs[0][0], pairs[0][1], pairs[0][2], pairs[0][3]}});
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
    unsigned pairs[2][4][4];
  };

  // Two lanes of the four take their block's halves in the other order, which puts their reads of
  // a in other banks.
  static FUNC int swap(int lane) { return lane / 2 % 2; }

  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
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
    using Half = Pack<unsigned, kHalfBytes / 4>;
    B b;
    UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const int line = column + 8 * lower;
      unsigned words[2 * Half::kSize];
      UNROLL
      for (int h = 0; h < 2; ++h) {
        const int own = (lane % 4 * 2 + (h ^ swap(lane))) * kHalfBytes;
        const Half codes =
            load_pack<Half>(tile.codes().at(lane / 4, own, line, k * Format::kBits / 8));
        UNROLL
        for (int i = 0; i < Half::kSize; ++i) words[h * Half::kSize + i] = codes.at[i];
      }
      const unsigned e = *tile.scales().at(lane / 4, lane % 4, line, k / kMxBlock);
      decode_pairs<Format, kBfloat, 16>(b.pairs[lower], words, 0, e);
    }
    return b;
  }

  static FUNC void mma(float* sums, const A& a, const B& b) {
    UNROLL
    for (int step = 0; step < 8; ++step) {
      const int i = step / 2, j = step % 2 * 2;
      const unsigned left[] = {b.pairs[0][i][j], b.pairs[1][i][j], b.pairs[0][i][j + 1],
                               b.pairs[1][i][j + 1]};
      ptx::mma_m16n8k16<kBfloat>(sums, left, &a.pairs[i].at[j]);
    }
  }

  static FUNC int row(int lane, int e) { return lane % 4 * 2 + e % 2; }
  static FUNC int column(int lane, int e) { return lane / 4 + e / 2 * 8; }
};

}  // namespace glass
