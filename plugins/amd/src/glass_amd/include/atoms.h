// AMD's matrix instructions, as the atoms of the kit's block_mma.h.
#pragma once

#include "basics.h"

#if defined(__gfx950__)
#include "mx_atoms.h"
#endif
#if defined(__gfx942__) || defined(__gfx950__) || defined(__gfx1250__)
#include "fp8_atoms.h"
#endif

namespace glass {

// All are 16 x 16. Lane l holds index l % 16 of either operand, at runs of kDepthRun along k that
// start at kDepthRun * (l / 16); and of the result, column l % 16 and a run of rows. We swap the
// operands, which turns that into a run along a row: what the kit stores as one vector.
template <typename T, typename Instruction, int kDepth, int kDepthRun>
struct Atom16 {
  using Sum = float;
  CONST int kM = 16, kN = 16, kK = kDepth;
  CONST int kSums = kM * kN / kWarp, kRun = kSums;
  CONST int kRunsApart = kDepthRun * kWarp / 16;
  CONST int kLaneRows = 1, kRowPeers = kWarp - 16;

  struct Fragment {
    Pack<T, kDepthRun> runs[kDepth / kRunsApart];
  };
  using A = Fragment;
  using B = Fragment;

  template <typename Source>
  static FUNC Fragment load_a(Source tile, int index, int k, int lane) {
    Fragment fragment;
    UNROLL
    for (int run = 0; run < kDepth / kRunsApart; ++run) {
      const int own_index = index + lane % 16, own_k = k + run * kRunsApart + lane / 16 * kDepthRun;
      if constexpr (Source::kColumnMajor) {
        UNROLL
        for (int e = 0; e < kDepthRun; ++e)
          fragment.runs[run].at[e] = *tile.at(own_index, own_k + e);
      } else {
        fragment.runs[run] = tile.template pack<kDepthRun>(own_index, own_k);
      }
    }
    return fragment;
  }

  template <typename Source>
  static FUNC Fragment load_b(Source tile, int index, int k, int lane) {
    return load_a(tile, index, k, lane);
  }

  static FUNC A to_a(const float* accum, int k, int) {
    static_assert(kDepthRun == kSums, "a lane's accum must be its runs along k");
    A a;
    UNROLL
    for (int e = 0; e < kDepth / kN * kSums; ++e)
      a.runs[e / kSums].at[e % kSums] = T(accum[k / kN * kSums + e]);
    return a;
  }

  static FUNC void mma(float* accum, const A& a, const B& b) { Instruction::run(accum, &b, &a); }
  static FUNC int row(int lane, int) { return lane % 16; }
  static FUNC int column(int lane, int e) { return lane / 16 * kSums + e; }
};

template <bool kBfloat>
struct MatrixInstruction {
  static FUNC void run(float* d, const void* a, const void* b) {
#if defined(__gfx90a__) || defined(__gfx942__)
    amdgcn::mfma_16x16x16<kBfloat>(d, a, b);
#elif defined(__gfx950__)
    amdgcn::mfma_16x16x32<kBfloat>(d, a, b);
#elif defined(__gfx1250__)
    amdgcn::wmma_16x16x32<kBfloat>(d, a, b);
#else
    static_assert(kBfloat && !kBfloat, "this architecture is served on plain arithmetic");
#endif
  }
};

#if defined(__gfx90a__) || defined(__gfx942__)
CONST int kAtomDepth = 16, kAtomDepthRun = 4;
#else
CONST int kAtomDepth = 32, kAtomDepthRun = 8;
#endif

using MmaHalf = Atom16<half, MatrixInstruction<false>, kAtomDepth, kAtomDepthRun>;
using MmaBfloat = Atom16<bfloat, MatrixInstruction<true>, kAtomDepth, kAtomDepthRun>;

// For attention, where accumulators become an operand. On gfx950 that needs shorter runs than the
// instruction has; but a product does not depend on the order of k, if both operands agree on it.
using ChainedHalf = Atom16<half, MatrixInstruction<false>, kAtomDepth, 16 * 16 / kWarp>;
using ChainedBfloat = Atom16<bfloat, MatrixInstruction<true>, kAtomDepth, 16 * 16 / kWarp>;

}  // namespace glass
