// The epilogue of a transposed product, straight from the accumulators. A lane has two neighbouring
// columns of the result, so each store of a warp fills whole sectors of four rows.
#pragma once

#include "epilogue.h"
#include "warp.h"

namespace glass {

template <typename Config>
struct TransposedOutput {
  CONST int BM = Config::BM;

  Output<Config> output;
  // That of all the weights.
  float factor;
  int first_row, end_row, column;

  // Without kChecks, the whole tile must lie inside the result.
  template <bool kChecks>
  FUNC void store(const float (&accum)[BM / 2]) const {
    constexpr int kSums = BM % 32 == 0 ? 16 : BM % 16 == 0 ? 8 : 4, kPasses = BM / 2 / kSums;
    // Not unrolled, or a long activation would outgrow the instruction cache.
    UNROLL_BY((Config::kActivation == Activation::none ? kPasses : 1))
    for (int pass = 0; pass < kPasses; ++pass) {
      float sums[kSums];
      UNROLL
      for (int i = 0; i < BM / 2; ++i) {
        if (i / kSums == pass || i < kSums) sums[i % kSums] = accum[i];
      }
      store_rows<kChecks>(sums, first_row + pass * 2 * kSums + lane() % 4 * 2);
    }
  }

  template <bool kChecks, int kSums>
  FUNC void store_rows(const float (&sums)[kSums], int top) const {
    using Results = Pack<typename Config::Out, Config::kOutRun>;
    const int n = int(output.gemm.n);
    // All loads of c come before the stores, which could alias them.
    Results results[kSums / Results::kSize];
    UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int row = top + i / 4 * 8 + i / 2 % 2;
      results[i / Results::kSize].at[i % Results::kSize] =
          output.finish(sums[i / 4 * 4 + i % 2 * 2 + i / 2 % 2] * factor,
                        kChecks ? smaller(row, end_row - 1) : row,
                        kChecks ? smaller(column + i % 2, n - 1) : column + i % 2);
    }
    typename Config::Out* corner = output.at(top, column);
    UNROLL
    for (int i = 0; i < kSums; i += Results::kSize) {
      const int down = i / 4 * 8 + i / 2 % 2;
      if (!kChecks || (top + down < end_row && column + i % 2 < n))
        write_pack(corner + down * output.gemm.out.row + i % 2 * output.gemm.out.column,
                   results[i / Results::kSize]);
    }
  }
};

}  // namespace glass
