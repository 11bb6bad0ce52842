// Block FP8 on the FP8 matrix units, as an atom over the tiles of the kit's BlockScaledLoader.
#pragma once

#include "basics.h"

namespace glass {

// gfx942 reads FNUZ, in which an OCP code is worth half as much. Two kinds of code need changing:
// OCP's minus zero is FNUZ's NaN, and OCP's NaNs are numbers.
struct OcpToFnuz {
  CONST float kRatio = 2;

  static FUNC unsigned run(unsigned word) {
    const unsigned sizes = word & 0x7f7f7f7f;
    const unsigned signs = word & (sizes + 0x7f7f7f7f) & 0x80808080;
    const unsigned nans = (sizes + 0x01010101) & 0x80808080;
    return (sizes & ~(nans - (nans >> 7))) | signs | nans;
  }
};

struct SameCodes {
  CONST float kRatio = 1;

  static FUNC unsigned run(unsigned word) { return word; }
};

// It sums 128 along k from zero, and adds that in float32, times the two scales. A lane takes whole
// vectors along k, in no instruction's order; but both operands agree, so the product is the same.
// The accumulators lie as Atom16's do, and the operands are swapped for the same reason.
struct MmaBlockFp8 {
  using Sum = float;
  CONST int kM = 16, kN = 16, kK = 128, kSums = kM * kN / kWarp, kRun = kSums;
  CONST int kLanesAlong = kWarp / 16, kVectors = kK / kVectorBytes / kLanesAlong;

  struct Codes {
    Pack<unsigned, 4> vectors[kVectors];
  };
  // Each has the scales of the lane's own sums.
  struct A {
    Codes codes;
    float scale;
  };
  struct B {
    Codes codes;
    float scales[kSums];
  };

  template <typename Source>
  static FUNC Codes load_codes(Source tile, int index, int k, int lane) {
    Codes codes;
    UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int first = k + i * kLanesAlong * kVectorBytes;
      codes.vectors[i] = load_pack<Pack<unsigned, 4>>(
          tile.codes().at(lane % 16, lane / 16 * kVectorBytes, index, first));
    }
    return codes;
  }

  template <typename Source>
  static FUNC A load_a(Source tile, int index, int k, int lane) {
    return {load_codes(tile, index, k, lane), tile.scales()[index + row(lane, 0)]};
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int index, int k, int lane) {
    B b{load_codes(tile, index, k, lane), {}};
    UNROLL
    for (int e = 0; e < kSums; ++e) b.scales[e] = tile.scales()[index + column(lane, e)];
    return b;
  }

  static FUNC void mma(float* accum, const A& a, const B& b) {
    float sums[kSums] = {};
    multiply(sums, b.codes, a.codes);
    UNROLL
    for (int e = 0; e < kSums; ++e) accum[e] = math::fma(sums[e], a.scale * b.scales[e], accum[e]);
  }

  static FUNC void multiply(float* sums, const Codes& x, const Codes& y) {
#if defined(__gfx942__)
    UNROLL
    for (int word = 0; word < 4 * kVectors; word += 2) {
      amdgcn::mfma_16x16x32_fp8(sums, &x.vectors[word / 4].at[word % 4],
                                &y.vectors[word / 4].at[word % 4]);
    }
#elif defined(__gfx950__)
    constexpr int kE4M3 = 0, kScaleOfOne = 127;
    amdgcn::mfma_scale_16x16x128<kE4M3, kE4M3>(sums, x.vectors, y.vectors, kScaleOfOne,
                                               kScaleOfOne);
#else
    UNROLL
    for (int i = 0; i < kVectors; i += 2)
      amdgcn::wmma_16x16x64_fp8(sums, &x.vectors[i], &y.vectors[i]);
#endif
  }

  static FUNC int row(int lane, int) { return lane % 16; }
  static FUNC int column(int lane, int e) { return lane / 16 * kSums + e; }
};

}  // namespace glass
