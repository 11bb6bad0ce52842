// Adds the partial sums of splitk_gemm.h in a fixed order, and applies the epilogue once.
#pragma once

#include "epilogue.h"

namespace glass {

template <typename Config>
struct SplitkSum {
  using Sum = typename Config::In;
  // A team of threads takes the splits of one run of elements in turn.
  CONST int kTeam = Config::kTeam, kTeams = Config::kThreads / kTeam, kRun = Config::kRun;
  CONST int kBatch = kRun > 1 ? 4 : 8;
  static_assert(kTeam == 1 || kRun == 1, "a team adds single elements");
  using Sums = Pack<Sum, kRun>;

  // splitk.py lists the fields of these generated structs.
  // `a` is the partial sums.
  using Arrays = KernelArrays;
  using Params = KernelParams;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    THREAD const GemmParams& gemm = params.gemm;
    // A division in 32 bits is much the cheaper.
    using Count = Either<Config::kHasManyResults, int64, unsigned>;
    const Count size = Count(gemm.m * gemm.n), total = Count(gemm.batch.count) * size;
    const Count wanted = (Count(worker.block) * kTeams + worker.index % kTeams) * kRun;
    const Count element = smaller(wanted, total - kRun), own = element % size;
    const int64 problem = element / size, row = own / Count(gemm.n), column = own % Count(gemm.n);
    const int member = worker.index / kTeams, splits = int(params.splits);
    GLOBAL const Sum* terms =
        static_cast<GLOBAL const Sum*>(arrays.a) + problem * splits * size + own;
    Operands operands{};
    operands.c = arrays.c;
    operands.bias = arrays.bias;
    operands.out = arrays.out;
    const Output<Config> output(gemm, operands, problem);

    wait_for_previous_kernel();
    Sums sums{};
    UNROLL_BY(1)
    for (int first = member; first < splits; first += kBatch * kTeam) {
      Sums batch[kBatch] = {};
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int64 split = first + i * kTeam;
        if (split < splits) batch[i] = load_pack<Sums>(terms + split * size);
      }
      UNROLL
      for (int i = 0; i < kBatch * kRun; ++i) sums.at[i % kRun] += batch[i / kRun].at[i % kRun];
    }
    if (kTeam > 1) {
      SHARED Sum* of_threads = worker.shared_at<Sum>(0);
      of_threads[worker.index] = sums.at[0];
      barrier();
      if (member != 0) return;
      UNROLL
      for (int i = 1; i < kTeam; ++i) sums.at[0] += of_threads[worker.index + i * kTeams];
    }
    Pack<typename Config::Out, kRun> results;
    UNROLL
    for (int e = 0; e < kRun; ++e) results.at[e] = output.finish(sums.at[e], row, column + e);
    if (wanted < total) store_pack(output.at(row, column), results);
  }
};

}  // namespace glass
