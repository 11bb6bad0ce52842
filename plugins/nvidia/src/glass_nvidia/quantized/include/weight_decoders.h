// From a word of codes to pairs of 16-bit weights, in the order of k_order.h. Each instruction here
// takes time from the tensor cores, so there are as few as keep the weights to one rounding.
//
// A lane decodes two neighbouring columns of the weights. `prepare` turns their blocks' scales and
// offsets into the `Terms` that `run` takes. The weights come out multiplied by 2^kShift.
#pragma once

#include "scaling.h"
#include "wgmma.h"

namespace glass {

FUNC constexpr float power_of_two(int exponent) {
  float power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

template <int kExponent>
constexpr float kPowerOfTwo = power_of_two(kExponent);

// Arithmetic on two 16-bit floats in a word.
template <bool kBfloat>
struct Pairs {
  CONST int kBias = kBfloat ? 127 : 15, kFractionBits = kBfloat ? 7 : 10;

  static FUNC unsigned of(float low, float high) { return ptx::pair_from_f32<kBfloat>(low, high); }
  static FUNC unsigned power(int exponent) { return (exponent + kBias << kFractionBits) * 0x10001; }

  static FUNC float widen(unsigned pair, int which) {
    if (kBfloat) return bit_cast<float>(which ? pair & 0xffff0000 : pair << 16);
    return ptx::f32_from_f16(ptx::half_of(pair, which));
  }

  // What rounding to `rounded` has lost.
  static FUNC unsigned rest(float low, float high, unsigned rounded) {
    return of(low - widen(rounded, 0), high - widen(rounded, 1));
  }

  // One half in both. This folds into the instruction that reads it.
  static FUNC unsigned twice(unsigned pair, int which) {
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(ptx::half_of(pair, which)));
    return pair;
  }

  static FUNC unsigned fma(unsigned x, unsigned y, unsigned z) {
    if constexpr (kBfloat) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    } else {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    }
    return x;
  }

  static FUNC unsigned mul(unsigned x, unsigned y) { return fma(x, y, 0x80008000); }
};

// The last step of the decoders that work in 16 bits: an exact value times its scale, plus a bias.
// A scale with more digits than that has a second term for the rest.
template <typename Config>
struct PairScaling {
  using Math = Pairs<kIsBfloat<typename Config::In>>;
  CONST bool kHasBias = Config::B::has_biases;
  CONST int kTerms = 1 + (Config::splits_scale || kHasBias);

  // For values that are too small by a factor of 2^kDeficit.
  template <int kDeficit>
  static FUNC void prepare(unsigned* terms, const BlockScale<float> (&x)[2]) {
    constexpr float kFactor = kPowerOfTwo<Config::kShift + kDeficit>;
    constexpr float kShifted = kPowerOfTwo<Config::kShift>;
    const float first = x[0].scale * kFactor, second = x[1].scale * kFactor;
    terms[0] = Math::of(first, second);
    if (kHasBias) terms[1] = Math::of(x[0].bias * kShifted, x[1].bias * kShifted);
    if (Config::splits_scale) terms[1] = Math::rest(first, second, terms[0]);
  }

  static FUNC unsigned run(unsigned values, const unsigned* terms, int column) {
    const unsigned scale = Math::twice(terms[0], column);
    if (kTerms == 1) return Math::mul(values, scale);
    const unsigned second = Math::twice(terms[1], column);
    return Math::fma(values, scale, kHasBias ? second : Math::mul(values, second));
  }
};

// An integer of up to eight bits, read as a 16-bit float, is that multiple of the least subnormal.
template <typename Config>
struct IntegerDecoder {
  using Scaled = PairScaling<Config>;
  using Math = typename Scaled::Math;
  using Term = unsigned;
  CONST int kBits = Config::B::Format::kBits, kSign = Config::B::Format::kSign;
  CONST int kDeficit = Math::kFractionBits - 1;
  // Where the zero point times the scale is exact, one instruction does both steps.
  CONST bool kIsFused = Config::fuses_zero;
  CONST int kTerms = kIsFused ? 2 : 1 + Scaled::kTerms;

  static FUNC void prepare(Term (&terms)[kTerms], const BlockScale<float> (&x)[2]) {
    float scales[2], offsets[2];
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const float zero = x[i].zero + kSign;
      if constexpr (kIsFused) {
        scales[i] = x[i].scale * kPowerOfTwo<Config::kShift + Math::kBias + kDeficit>;
        offsets[i] = math::fma(-zero, x[i].scale, x[i].bias) * kPowerOfTwo<Config::kShift>;
      } else {
        offsets[i] = -zero * kPowerOfTwo<-kDeficit>;
      }
    }
    terms[0] = Math::of(offsets[0], offsets[1]);
    if constexpr (kIsFused) {
      terms[1] = Math::of(scales[0], scales[1]);
    } else {
      Scaled::template prepare<kDeficit>(terms + 1, x);
    }
  }

  static FUNC void run(unsigned* pairs, unsigned word, const Term (&terms)[kTerms], int column) {
    word ^= kSign * 0x01010101u;
    const unsigned factor = kIsFused ? terms[1] : Math::power(Math::kBias);
    UNROLL
    for (int p = 0; p < 16 / kBits; ++p) {
      // The upper code of a byte stays where it is, and so is 16 times too large.
      const bool is_upper = kBits == 4 && p % 2;
      const unsigned codes = kBits == 4 ? word >> p / 2 * 8 & 0x000f000f << 4 * is_upper
                                        : __byte_perm(word, 0, p ? 0x4342 : 0x4140);
      const unsigned own = !is_upper  ? factor
                           : kIsFused ? Math::mul(factor, Math::power(-4))
                                      : Math::power(Math::kBias - 4);
      pairs[p] = Math::fma(codes, kIsFused ? Math::twice(own, column) : own,
                           Math::twice(terms[0], column));
      if (!kIsFused) pairs[p] = Scaled::run(pairs[p], terms + 1, column);
    }
  }
};

// An E2M1 code's three low bits go to the end of the exponent and the start of the fraction. That
// is its value over a power of two, subnormals included.
template <typename Config>
struct Fp4Decoder {
  using Scaled = PairScaling<Config>;
  using Term = unsigned;
  CONST int kTerms = Scaled::kTerms;

  static FUNC void prepare(Term (&terms)[kTerms], const BlockScale<float> (&x)[2]) {
    Scaled::template prepare<Scaled::Math::kBias - 1>(terms, x);
  }

  // The signs of two pairs are put at their distance from the other bits in one step.
  static FUNC void run(unsigned* pairs, unsigned x, const Term (&terms)[kTerms], int column) {
    if constexpr (kIsBfloat<typename Config::In>) {
      constexpr unsigned kSigns = 0x88008800, kFields = 0x81c081c0;
      const unsigned two[] = {merge(x << 8, x << 2, kSigns), merge(x, x >> 6, kSigns)};
      UNROLL
      for (int p = 0; p < 4; ++p) pairs[p] = two[p / 2] << (p % 2 ? 0 : 4) & kFields;
    } else {
      constexpr unsigned kSigns = 0x80808080, kFields = 0x8e008e00;
      const unsigned two[] = {merge(x << 4, x << 1, kSigns), merge(x, x >> 3, kSigns)};
      UNROLL
      for (int p = 0; p < 4; ++p) pairs[p] = two[p % 2] << (p / 2 ? 0 : 8) & kFields;
    }
    UNROLL
    for (int p = 0; p < 4; ++p) pairs[p] = Scaled::run(pairs[p], terms, column);
  }

  // The bits of `first` where the mask is set, and of `second` elsewhere.
  static FUNC unsigned merge(unsigned first, unsigned second, unsigned mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(first) : "r"(second), "r"(mask));
    return first;
  }
};

// The conversion instruction gives float16. From there the way to bfloat16 leads through float32,
// where any scale is exact.
template <typename Config>
struct Fp8Decoder {
  CONST bool kBfloat = kIsBfloat<typename Config::In>;
  using Term = Pack<float, 2>;
  CONST int kTerms = 1;

  static FUNC void prepare(Term (&terms)[1], const BlockScale<float> (&x)[2]) {
    UNROLL
    for (int i = 0; i < 2; ++i) terms[0].at[i] = x[i].scale * kPowerOfTwo<Config::kShift>;
  }

  static FUNC void run(unsigned* pairs, unsigned word, const Term (&terms)[1], int column) {
    const float scale = terms[0].at[column];
    UNROLL
    for (int p = 0; p < 2; ++p) {
      using Format = typename Config::B::Format;
      if constexpr (kBfloat && Same<typename Config::B::Scales, E8M0>::kValue) {
        const unsigned factor = Pairs<true>::twice(bit_cast<unsigned>(scale), 1);
        pairs[p] = Pairs<true>::mul(widen_pair<Format, true>(word, p), factor);
      } else {
        const unsigned halves = widen_pair<Format, false>(word, p);
        pairs[p] = Pairs<kBfloat>::of(Pairs<false>::widen(halves, 0) * scale,
                                      Pairs<false>::widen(halves, 1) * scale);
      }
    }
  }
};

template <typename Config>
using WeightDecoder =
    Either<Config::is_integer, IntegerDecoder<Config>,
           Either<Config::B::Format::kBits == 4, Fp4Decoder<Config>, Fp8Decoder<Config>>>;

}  // namespace glass
