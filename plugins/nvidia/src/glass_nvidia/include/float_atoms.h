// float32 attention on Hopper's float64 matrix instruction, whose products of float32 are exact.
//
// The softmax needs float32 accumulators, so an atom adds up 32 products in float64 and rounds
// once. The order of k within an atom is free, and is chosen so that each lane loads whole vectors.
#pragma once

#include "basics.h"

#if __CUDA_ARCH__ >= 900

namespace glass {

// 16 x 32 x 32, where b runs across k. A lane loads four neighbouring columns, one for each of four
// instructions. Its k are those of its columns in a row of MmaFloatAlong, so P needs no shuffle.
struct MmaFloatAcross {
  using Sum = float;
  CONST int kM = 16, kN = 32, kK = 32, kSums = 16, kRun = 4;
  CONST int kLaneRows = 2, kRowPeers = 1 | 2;

  // By eight k, as the accumulators of the scores are.
  struct A {
    float at[4][4];
  };
  // Only the addresses: a whole row of atoms' values would not fit the registers.
  struct B {
    const float* at[4][2];
  };

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    static_assert(Source::kColumnMajor, "b must run across k");
    B b;
    UNROLL
    for (int i = 0; i < 8; ++i)
      b.at[i / 2][i % 2] = tile.at(lane / 4 * 4, lane % 4 * 2 + i % 2, column, k + i / 2 * 8);
    return b;
  }

  static FUNC void mma(float* accum, const A& a, const B& b) {
    double sums[4][4] = {};
    UNROLL
    for (int step = 0; step < 4; ++step) {
      const double left[] = {a.at[step][0], a.at[step][2], a.at[step][1], a.at[step][3]};
      const auto even = load_pack<Pack<float, 4>>(b.at[step][0]);
      const auto odd = load_pack<Pack<float, 4>>(b.at[step][1]);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const double right[] = {even.at[i], odd.at[i]};
        ptx::mma_m16n8k8(sums[i], left, right);
      }
    }
    UNROLL
    for (int e = 0; e < kSums; ++e) accum[e] += float(sums[e % 4][e / 4 % 2 * 2 + e / 8]);
  }

  static FUNC int row(int lane, int e) { return lane / 4 + e / 4 % 2 * 8; }
  static FUNC int column(int lane, int e) { return lane % 4 * 8 + e / 8 * 4 + e % 4; }
};

// 16 x 8 x 32, where b runs along k. A lane has eight neighbouring k.
struct MmaFloatAlong {
  using Sum = float;
  CONST int kM = 16, kN = 8, kK = 32, kSums = 4, kRun = 2;
  CONST int kLaneRows = 2, kRowPeers = 1 | 2;

  struct B {
    Pack<float, 4> halves[2];

    FUNC float at(int k) const { return halves[k / 4].at[k % 4]; }
  };
  struct A {
    B upper, lower;
  };

  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
    return {load_b(tile, row, k, lane), load_b(tile, row + 8, k, lane)};
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    return {{load_pack<Pack<float, 4>>(tile.at(lane / 4, lane % 4 * 8, column, k)),
             load_pack<Pack<float, 4>>(tile.at(lane / 4, lane % 4 * 8 + 4, column, k))}};
  }

  static FUNC MmaFloatAcross::A to_a(const float* accum, int k, int) {
    MmaFloatAcross::A a;
    UNROLL
    for (int e = 0; e < 16; ++e) a.at[e / 4][e % 4] = accum[k / kN * kSums + e];
    return a;
  }

  static FUNC void mma(float* accum, const A& a, const B& b) {
    double sums[4] = {};
    UNROLL
    for (int k = 0; k < 8; k += 2) {
      const double left[] = {a.upper.at(k), a.lower.at(k), a.upper.at(k + 1), a.lower.at(k + 1)};
      const double right[] = {b.at(k), b.at(k + 1)};
      ptx::mma_m16n8k8(sums, left, right);
    }
    UNROLL
    for (int e = 0; e < kSums; ++e) accum[e] += float(sums[e]);
  }

  static FUNC int row(int lane, int e) { return lane / 4 + e / 2 * 8; }
  static FUNC int column(int lane, int e) { return lane % 4 * 2 + e % 2; }
};

}  // namespace glass

#endif
