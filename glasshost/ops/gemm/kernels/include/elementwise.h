// out = epilogue(a), at any size and strides, with zeros where a is the smaller. It finishes a
// library's sums, repacks or pads an operand, and is the whole of a GEMM with k = 0.
#pragma once

#include "epilogue.h"

namespace glass {

template <typename Config>
struct Elementwise {
  // elementwise.py lists the fields of these generated structs.
  using Arrays = Operands;
  using Params = KernelParams;
  using Real = typename Config::Real;
  using In = typename Config::In;
  using Out = typename Config::Out;
  CONST int kRun = Config::kRun, kRuns = Config::kRuns, kTeam = Config::kTeam;
  CONST int kStep = kRun * kTeam, kWidth = kRuns * kStep;

  // A team of threads takes kWidth neighbouring columns of one row, in runs of kRun.
  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& params) {
    THREAD const GemmParams& gemm = params.gemm;
    // A division in 32 bits is much the cheaper.
    using Count = Either<Config::kHasManyTeams, int64, unsigned>;
    const Count teams_per_row = Count(ceil_div<int64>(gemm.n, kWidth));
    const Count global_team =
        Count(worker.block) * (Config::kThreads / kTeam) + worker.index / kTeam;
    const Count global_row = global_team / teams_per_row;
    const int64 problem = global_row / Count(gemm.m), row = global_row % Count(gemm.m);
    const int64 first = int64(global_team % teams_per_row) * kWidth + worker.index % kTeam * kRun;
    if (problem >= gemm.batch.count) return;

    const int writable = int(smaller<int64>(gemm.n - first, kWidth));
    const int readable =
        row < params.a_rows
            ? int(smaller<int64>(larger<int64>(params.a_columns - first, 0), kWidth))
            : 0;
    const int64 a_step = Config::kDense ? 1 : gemm.a.column;
    const int64 out_step = Config::kDense ? 1 : gemm.out.column;
    const Output<Config> output(gemm, operands, problem);
    GLOBAL const In* a =
        operands.a + gemm.batch.offset(problem, gemm.a) + row * gemm.a.row + first * a_step;
    GLOBAL Out* out = output.at(row, first);

    wait_for_previous_kernel();
    // All loads come before the first store, which the compiler must assume could alias them.
    Pack<In, kRun> sums[kRuns] = {};
    UNROLL
    for (int i = 0; i < kRuns; ++i) {
      if (i * kStep < readable) sums[i] = load_pack<Pack<In, kRun>>(a + i * kStep * a_step);
    }
    Pack<Out, kRun> results[kRuns];
    UNROLL
    for (int e = 0; e < kRuns * kRun; ++e) {
      const int64 column = smaller(first + e / kRun * kStep, gemm.n - kRun) + e % kRun;
      results[e / kRun].at[e % kRun] =
          output.finish(static_cast<Real>(sums[e / kRun].at[e % kRun]), row, column);
    }
    UNROLL
    for (int i = 0; i < kRuns; ++i) {
      if (i * kStep < writable) store_pack(out + i * kStep * out_step, results[i]);
    }
  }
};

}  // namespace glass
