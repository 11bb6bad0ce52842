// Values to MX codes and scales, at any strides. A thread takes a whole block.
#pragma once

#include "mx_sweep.h"

namespace glass {

template <typename Config>
struct Quantize {
  using In = typename Config::Values;
  using Format = typename Config::Codes::Format;
  using Params = ScalingParams<Config>;
  using Words = Pack<unsigned, kVectorBytes / 4>;
  CONST int kVector = kVectorBytes / sizeof(In), kCodeBytes = kMxBlock * Format::kBits / 8;

  // The scales, the codes, or both in that order.
  struct Arrays {
    GLOBAL const In* x;
    GLOBAL Byte* outputs[Config::writes_scales + Config::writes_codes];
  };

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const Sweep<Config, kMxBlock> sweep(worker, params);
    UNROLL_BY(1)
    for (int i = 0; i < Config::kItems && sweep.has(i); ++i) run_block(arrays, sweep, i);
  }

  static FUNC void run_block(Arrays arrays, THREAD const Sweep<Config, kMxBlock>& sweep, int i) {
    THREAD const Params& params = sweep.params;
    float values[kMxBlock];
    load(values, arrays.x + sweep.offset(params.values, i, sweep.piece(i) * kMxBlock),
         params.values.column);
    const unsigned scale = scale_for(values);
    if (Config::writes_scales)
      arrays.outputs[0][sweep.offset(params.scales, i, sweep.piece(i))] = scale;
    if (!Config::writes_codes) return;

    const float factor = unscaling(values, scale);
    GLOBAL Byte* codes = arrays.outputs[Config::writes_scales && Config::writes_codes] +
                         sweep.offset(params.codes, i, sweep.piece(i) * kCodeBytes);
    UNROLL
    for (int first = 0; first < kCodeBytes; first += kVectorBytes) {
      Words words{};
      UNROLL
      for (int bit = 0; bit < 8 * kVectorBytes; bit += Format::kBits) {
        const float value = values[(8 * first + bit) / Format::kBits] * factor;
        words.at[bit / 32] = Format::push(words.at[bit / 32], value);
      }
      store(codes, params.codes.column, first, scale == 255 ? Words{} : words);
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

  // On the bits, where a NaN is the largest.
  static FUNC unsigned scale_for(THREAD const float (&values)[kMxBlock]) {
    unsigned doubled = 0;
    UNROLL
    for (int e = 0; e < kMxBlock; ++e)
      doubled = larger(doubled, bit_cast<unsigned>(values[e]) << 1);
    if (doubled >> 24 == 255) return 255;
    const bool would_saturate = (doubled >> 1 & 0x7fffff) > (Format::kLargestBits & 0x7fffff);
    const int e = int(doubled >> 24) - int(Format::kLargestBits >> 23) + 127;
    return larger(e + (Config::rounds_up && would_saturate), 0);
  }

  // What to multiply by. Only under the least scales do subnormals count, and some devices would
  // flush them, so there all values are first raised by 2^64 in a way that does not.
  static FUNC float unscaling(THREAD float (&values)[kMxBlock], unsigned scale) {
    if (scale >= 24) return bit_cast<float>((254 - scale) << 23);
    UNROLL
    for (int e = 0; e < kMxBlock; ++e) {
      const unsigned bits = bit_cast<unsigned>(values[e]), magnitude = bits & 0x7fffffff;
      const unsigned subnormal = bit_cast<unsigned>(float(magnitude) * bit_cast<float>(42u << 23));
      values[e] =
          bit_cast<float>(magnitude >> 23 ? bits + (64 << 23) : bits - magnitude + subnormal);
    }
    return bit_cast<float>((190 - scale) << 23);
  }

  static FUNC void store(GLOBAL Byte* codes, int64 step, int first, Words words) {
    if (Config::Codes::kVectors)
      return store_pack(reinterpret_cast<GLOBAL unsigned*>(codes + first), words);
    UNROLL
    for (int i = 0; i < kVectorBytes; ++i) codes[(first + i) * step] = words.at[i / 4] >> i % 4 * 8;
  }
};

}  // namespace glass
