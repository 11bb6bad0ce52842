// Zeroes the masked blocks of a result that an earlier kernel wrote whole.
#pragma once

#include "epilogue.h"

namespace glass {

template <typename Config>
struct ClearMasked {
  // masked_dense.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;
  using Zeros = Pack<typename Config::Out, Config::kRun>;
  // A team of kSide threads takes a square of that side, which lies within one block.
  CONST int kSide = Config::kSide, kAcross = kSide / Config::kRun;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    THREAD const GemmParams& gemm = params.gemm;
    const unsigned down = unsigned(ceil_div<int64>(gemm.m, kSide));
    const unsigned across = unsigned(ceil_div<int64>(gemm.n, kSide));
    const unsigned square =
        unsigned(worker.block) * (Config::kThreads / kSide) + worker.index / kSide;
    const int member = worker.index % kSide;
    const int64 problem = square / across / down, top = int64(square / across % down) * kSide;
    const int64 column = int64(square % across) * kSide + member % kAcross * Config::kRun;
    if (problem >= gemm.batch.count || column >= gemm.n) return;
    GLOBAL const bool* is_kept = static_cast<GLOBAL const bool*>(arrays.mask_out) +
                                 gemm.batch.offset(problem, params.mask_out) +
                                 top / Config::kBlock * params.mask_out.row +
                                 column / Config::kBlock * params.mask_out.column;
    const Output<Config> output(gemm, arrays.operands, problem);

    // The read is volatile, so that it cannot find a line that was prefetched too early.
    prefetch(is_kept);
    wait_for_previous_kernel();
    if (*static_cast<GLOBAL const volatile bool*>(is_kept)) return;
    UNROLL
    for (int i = 0; i < kAcross; ++i) {
      const int64 row = top + i * Config::kRun + member / kAcross;
      if (row < gemm.m) store_pack(output.at(row, column), Zeros{});
    }
  }
};

}  // namespace glass
