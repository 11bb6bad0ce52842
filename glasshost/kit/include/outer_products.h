// For a tiny result and a long k. A team of threads takes the values of k in turn, each
// thread adds up whole outer products in registers, and the team's sums are then added in order.
#pragma once

#include "epilogue.h"
#include "strided.h"

namespace glass {

template <typename Config>
struct OuterProducts {
  using In = typename Config::In;
  using Sum = typename Config::Sum;
  CONST int kM = Config::kM, kN = Config::kN;
  // The loads of so many steps are in flight together.
  CONST int kUnroll = sizeof(Sum) * (kM + kN) > 64 ? 2 : 4;

  // A problem, or one split of a problem.
  static FUNC int64 part_of(Worker worker, int team) {
    return worker.block * (Config::kThreads / team) + worker.index / team;
  }

  // As many rows at a time as shared memory has room for.
  static FUNC void add_and_store(Worker worker, THREAD Sum (&accum)[kM][kN], Operands operands,
                                 THREAD const GemmParams& gemm, int team, int64 parts) {
    constexpr int kGroup = Config::kRowsAtOnce * kN;
    const int64 first_part = worker.block * (Config::kThreads / team);
    const int teams = int(smaller<int64>(Config::kThreads / team, parts - first_part));
    SHARED Sum* sums = worker.shared_at<Sum>(0);
    UNROLL
    for (int first = 0; first < kM * kN; first += kGroup) {
      const int count = smaller(kGroup, kM * kN - first);
      if (first > 0) barrier();
      UNROLL
      for (int e = 0; e < kGroup; ++e) {
        if (e < count) sums[e * Config::kPitch + worker.index] = accum[(first + e) / kN][e % kN];
      }
      barrier();
      UNROLL_BY(1)
      for (unsigned i = worker.index; i < unsigned(teams * count); i += Config::kThreads) {
        const int e = i % count, own = i / count;
        SHARED const Sum* terms = sums + e * Config::kPitch + own * team;
        Sum sum = 0;
        UNROLL_BY(2)
        for (int member = 0; member < team; member += 2) {
          const Pack<Sum, 2> pair = load_pack<Pack<Sum, 2>>(terms + member);
          sum = sum + pair.at[0] + pair.at[1];
        }
        store(operands, gemm, first_part + own, (first + e) / kN, e % kN, sum);
      }
    }
  }

  static FUNC void accumulate(THREAD Sum (&accum)[kM][kN], GLOBAL const In* a, GLOBAL const In* b,
                              THREAD const GemmParams& gemm, int64 k, int64 end, int team) {
    UNROLL_BY(1)
    for (; k < end; k += kUnroll * team) {
      Sum left[kUnroll][kM] = {}, right[kUnroll][kN] = {};
      UNROLL
      for (int step = 0; step < kUnroll; ++step) {
        const int64 own = k + step * team;
        if (own >= end) continue;
        read_strided<Config::kVectorA>(left[step], a + own * gemm.a.column, gemm.a.row);
        read_strided<Config::kVectorB>(right[step], b + own * gemm.b.row, gemm.b.column);
      }
      UNROLL
      for (int e = 0; e < kUnroll * kM * kN; ++e) {
        const int step = e / (kM * kN), row = e / kN % kM, column = e % kN;
        accum[row][column] = math::fma(left[step][row], right[step][column], accum[row][column]);
      }
    }
  }

  static FUNC void store(Operands operands, THREAD const GemmParams& gemm, int64 part, int row,
                         int column, Sum sum) {
    if (Config::kIsSplit) {
      operands.out[(part * kM + row) * kN + column] = static_cast<typename Config::Out>(sum);
      return;
    }
    const Output<Config> output(gemm, operands, part);
    *output.at(row, column) = output.finish(sum, row, column);
  }
};

}  // namespace glass
