// FP8 on the 16-bit matrix instructions, in which every FP8 value is exact.
#pragma once

#include "float8.h"

namespace glass {

// Two codes, as two float16.
template <typename Format>
FUNC unsigned widen_to_halves(ptx::uint16 codes) {
  return ptx::pair_from_f32<false>(Format::decode(codes & 0xff), Format::decode(codes >> 8));
}

// E5M2 is the upper half of a float16.
template <>
FUNC unsigned widen_to_halves<E5M2>(ptx::uint16 codes) {
  return __byte_perm(codes, 0, 0x1404);
}

template <>
FUNC unsigned widen_to_halves<E4M3>(ptx::uint16 codes) {
#if __CUDA_ARCH__ >= 890
  return ptx::f16x2_from_e4m3x2(codes);
#else
  // Moved into a float16's fields, a code is 2^-8 times its value. Only the NaN code carries into
  // the exponent's top bit when one is added, and setting that bit makes it a float16 NaN.
  const unsigned high = __byte_perm(codes, 0, 0x1404), magnitudes = (high & 0x7f007f00) >> 1;
  const unsigned nan_bits = (magnitudes + 0x00800080) & 0x40004000;
  return ptx::mul_f16x2((high & 0x80008000) | magnitudes | nan_bits, 0x5c005c00);
#endif
}

// Pair 0 or 1 of a word's four codes.
template <typename Format, bool kBfloat>
FUNC unsigned widen_pair(unsigned word, int pair) {
  const unsigned halves = widen_to_halves<Format>(ptx::half_of(word, pair));
  if (!kBfloat) return halves;
  return __byte_perm(bit_cast<unsigned>(ptx::f32_from_f16(halves)),
                     bit_cast<unsigned>(ptx::f32_from_f16(halves >> 16)), 0x7632);
}

template <typename Format, typename To, bool kBfloat>
struct PairDecoder {
  static FUNC Pack<To, 8> run(const unsigned* words) {
    Pack<unsigned, 4> pairs;
    UNROLL
    for (int i = 0; i < 4; ++i) pairs.at[i] = widen_pair<Format, kBfloat>(words[i / 2], i % 2);
    return bit_cast<Pack<To, 8>>(pairs);
  }
};

template <typename Format>
struct Decoder<Format, half> : PairDecoder<Format, half, false> {};
template <typename Format>
struct Decoder<Format, bfloat> : PairDecoder<Format, bfloat, true> {};

// 16 x 16 x 32, where b is FP8 that runs along k. Taking its bytes for 16-bit pairs, ldmatrix gives
// a lane four neighbours along k instead of two and two; so a is read in that order too.
template <typename Format, bool kBfloat>
struct MmaBytesAlong : Mma16<kBfloat> {
  using Base = Mma16<kBfloat>;
  CONST int kK = 32;

  struct A {
    typename Base::Fragment steps[2];
  };
  using B = A;

  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
    A a;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int step = i / 2, lower = i % 2;
      const auto pairs = load_pack<Pack<unsigned, 2>>(
          tile.at(lane / 4, lane % 4 * 4, row + 8 * lower, k + 16 * step));
      a.steps[step].quarters[lower] = pairs.at[0];
      a.steps[step].quarters[lower + 2] = pairs.at[1];
    }
    return a;
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    static_assert(!Source::kColumnMajor, "the bytes must run along k");
    ptx::uint32 words[4];
    ptx::ldmatrix_x4<false>(words, tile.at(lane % 16, lane / 16 * 16, column, k));
    B b;
    UNROLL
    for (int i = 0; i < 8; ++i)
      b.steps[i / 4].quarters[i % 4] = widen_pair<Format, kBfloat>(words[i / 2], i % 2);
    return b;
  }

  static FUNC void mma(float* accum, const A& a, const B& b) {
    Base::mma(accum, a.steps[0], b.steps[0]);
    Base::mma(accum, a.steps[1], b.steps[1]);
  }
};

// 16 x 32 x 16, where b is FP8 that runs across k. ldmatrix gives a lane two columns at two k, so
// one instruction takes the even columns and the next the odd ones.
template <typename Format, bool kBfloat>
struct MmaBytesAcross : Mma16<kBfloat> {
  CONST int kN = 32, kSums = 16, kRun = 4;

  struct B {
    // By sixteen columns, by parity, and by eight k.
    ptx::uint32 pairs[2][2][2];
  };

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    static_assert(Source::kColumnMajor, "the bytes must run across k");
    ptx::uint32 words[4];
    ptx::ldmatrix_x4<true>(words, tile.at(lane / 16 * 16, lane % 16, column, k));
    B b;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const unsigned by_parity = __byte_perm(words[i / 2], 0, 0x3120);
      b.pairs[i / 4][i % 2][i / 2 % 2] = widen_pair<Format, kBfloat>(by_parity, i % 2);
    }
    return b;
  }

  static FUNC void mma(float* accum, const typename Mma16<kBfloat>::A& a, const B& b) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      float* own = accum + i / 2 * 8 + i % 2;
      float d[] = {own[0], own[2], own[4], own[6]};
      ptx::mma_m16n8k16<kBfloat>(d, a.quarters, b.pairs[i / 2][i % 2]);
      UNROLL
      for (int e = 0; e < 4; ++e) own[2 * e] = d[e];
    }
  }

  static FUNC int row(int lane, int e) { return lane / 4 + e / 4 % 2 * 8; }
  static FUNC int column(int lane, int e) { return lane % 4 * 4 + e % 4 + e / 8 * 16; }
};

}  // namespace glass
