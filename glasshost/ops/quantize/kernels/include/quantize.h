// Values to MX codes and scales, at any strides. A thread takes a whole block.
#pragma once

#include "mx.h"
#include "sweep.h"

namespace glass {

// One word of codes, from numbers that are to be multiplied by a power of two first.
template <typename Format>
FUNC unsigned encode_word(THREAD const float* values, float factor) {
  unsigned word = 0;
  UNROLL
  for (int e = 0; e < 32 / Format::kBits; ++e) word = Format::push(word, values[e] * factor);
  return word;
}

// As a function of the magnitude, an E2M1 code is the minimum of three linear functions. From 2^24
// on, floats are even integers, so computing twice each function there also rounds it. That takes a
// third fewer instructions, and no slope is subnormal.
template <>
FUNC unsigned encode_word<E2M1>(THREAD const float* values, float factor) {
  constexpr float kEven = 16777216;
  unsigned codes = 0, signs = 0;
  UNROLL
  for (int e = 7; e >= 0; --e) {
    const float size = math::abs(values[e]);
    const unsigned steep = bit_cast<unsigned>(math::fma(size, 4 * factor, kEven));
    const unsigned middle = bit_cast<unsigned>(math::fma(size, 2 * factor, kEven + 4));
    const unsigned flat = bit_cast<unsigned>(math::fma(size, factor, kEven + 8));
    const unsigned code =
        smaller(smaller(steep, middle), smaller(flat, bit_cast<unsigned>(kEven + 14)));
    codes = 16 * codes + (code - bit_cast<unsigned>(kEven));
    signs = signs << 4 | bit_cast<unsigned>(values[e]) >> 28;
  }
  return codes | (signs & 0x88888888);
}

template <typename Config>
struct Quantize {
  using In = typename Config::Values;
  using Format = typename Config::Codes::Format;
  using Arrays = ScalingArrays;
  using Params = ScalingParams;
  using Words = Pack<unsigned, kVectorBytes / 4>;
  CONST int kVector = kVectorBytes / sizeof(In), kCodeBytes = kMxBlock * Format::kBits / 8;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const Sweep<Config, kMxBlock> sweep(worker, params);
    Walk<GLOBAL const In*> x = sweep.walk(arrays.x, params.values, kMxBlock);
    Walk<GLOBAL Byte*> scales = sweep.walk(arrays.scales, params.a_scales, 1);
    Walk<GLOBAL Byte*> codes = sweep.walk(arrays.codes, params.a, kCodeBytes);
    const int count = sweep.count();
    UNROLL_BY(1)
    for (int i = 0; i < count; ++i) {
      GLOBAL const In* block = x.next();
      float values[kMxBlock];
      load(values, block, params.values.column);
      const unsigned amax = largest(values), scale = scale_for(amax);
      *scales.next() = scale;
      if (scale < 24 && amax != 0) {
        encode_tiny(block, params.values.column, scale, codes.next(), params.a.column);
      } else {
        encode(values, scale, codes.next(), params.a.column);
      }
    }
  }

  static FUNC void encode(THREAD const float (&values)[kMxBlock], unsigned scale,
                          GLOBAL Byte* codes, int64 step) {
    // A block with a lower scale gets here only if it is all zeros.
    const float factor = bit_cast<float>((254 - larger(scale, 24u)) << 23);
    UNROLL
    for (int first = 0; first < kCodeBytes; first += kVectorBytes) {
      Words words;
      UNROLL
      for (int i = 0; i < Words::kSize; ++i) {
        const unsigned word =
            encode_word<Format>(&values[(first + 4 * i) * 8 / Format::kBits], factor);
        words.at[i] = scale == 255 ? 0 : word;
      }
      store(codes, step, first, words);
    }
  }

  // Subnormal values matter only under the smallest scales, and some devices would flush them. So
  // in that case each value is first multiplied by 2^64, with integer operations.
  static FUNC void encode_tiny(GLOBAL const In* x, int64 x_step, unsigned scale, GLOBAL Byte* codes,
                               int64 step) {
    constexpr int kPerByte = 8 / Format::kBits;
    UNROLL_BY(1)
    for (int i = 0; i < kCodeBytes; ++i) {
      unsigned word = 0;
      UNROLL
      for (int e = 0; e < kPerByte; ++e) {
        const unsigned bits =
            bit_cast<unsigned>(static_cast<float>(x[(i * kPerByte + e) * x_step]));
        const unsigned size = bits & 0x7fffffff;
        const unsigned subnormal = bit_cast<unsigned>(float(size) * bit_cast<float>(42u << 23));
        const float raised =
            bit_cast<float>(size >> 23 ? bits + (64 << 23) : bits - size + subnormal);
        word = Format::push(word, raised * bit_cast<float>((190 - scale) << 23));
      }
      codes[i * step] = word >> 24;
    }
  }

  static FUNC void load(THREAD float (&values)[kMxBlock], GLOBAL const In* x, int64 step) {
    UNROLL
    for (int first = 0; first < kMxBlock; first += kVector) {
      Pack<In, kVector> own;
      if (Config::has_value_vectors) own = load_pack<Pack<In, kVector>>(x + first);
      UNROLL
      for (int e = 0; e < kVector; ++e) {
        if (!Config::has_value_vectors) own.at[e] = x[(first + e) * step];
        values[first + e] = static_cast<float>(own.at[e]);
      }
    }
  }

  // Compares the bit patterns, so that a NaN is the largest.
  static FUNC unsigned largest(THREAD const float (&values)[kMxBlock]) {
    unsigned doubled = 0;
    UNROLL
    for (int e = 0; e < kMxBlock; ++e)
      doubled = larger(doubled, bit_cast<unsigned>(values[e]) << 1);
    return doubled >> 1;
  }

  static FUNC unsigned scale_for(unsigned amax) {
    if (amax >> 23 == 255) return 255;
    const bool would_saturate = (amax & 0x7fffff) > (Format::kLargestBits & 0x7fffff);
    const int e = int(amax >> 23) - int(Format::kLargestBits >> 23) + 127;
    return larger(e + (Config::rounds_up && would_saturate), 0);
  }

  static FUNC void store(GLOBAL Byte* codes, int64 step, int first, Words words) {
    if (Config::Codes::kVectors)
      return store_pack(reinterpret_cast<GLOBAL unsigned*>(codes + first), words);
    UNROLL
    for (int i = 0; i < kVectorBytes; ++i) codes[(first + i) * step] = words.at[i / 4] >> i % 4 * 8;
  }
};

}  // namespace glass
