// Matrix times vector at any size, reading the matrix once.
//
// A team of threads shares a row. They take 16-byte runs of k in round-robin order, and a fixed
// tree then adds their sums. So the order depends only on the team's size, not on strides or
// alignment.
#pragma once

#include "epilogue.h"
#include "strided.h"
#include "vectors.h"

namespace glass {

template <typename Config>
struct Gemv {
  // gemv.py lists the fields of these generated structs.
  using Arrays = Operands;
  using Params = KernelParams;
  using In = typename Config::In;
  using Sum = typename Config::Sum;
  CONST int kRun = kVectorBytes / sizeof(In);
  CONST int kUnroll = Config::kUnroll;
  // Down a column, a vector load serves several rows at once.
  CONST int kRows = Config::kColumnMajor ? Config::kVectorA : 1;

  // Some rows of one matrix, and the vector that goes with them.
  struct Rows {
    GLOBAL const In* a;
    GLOBAL const In* x;
    int64 row_stride, k_stride, x_stride;
    int count;
    Sum accum[kRows];

    // If it is not wanted, it only loads. A branch would keep its loads from those of the next.
    FUNC void add_run(int64 k, bool is_wanted = true) THREAD {
      Sum x_values[kRun], a_values[kRun][kRows];
      read_strided<Config::kVectorX>(x_values, x + k * x_stride, x_stride);
      if (Config::kColumnMajor) {
        UNROLL
        for (int j = 0; j < kRun; ++j)
          read_strided<kRows>(a_values[j], a + (k + j) * k_stride, row_stride);
      } else {
        Sum row[kRun];
        read_strided<Config::kVectorA>(row, a + k * k_stride, k_stride);
        UNROLL
        for (int j = 0; j < kRun; ++j) a_values[j][0] = row[j];
      }
      UNROLL
      for (int e = 0; e < kRun * kRows; ++e) {
        const Sum sum =
            math::fma(a_values[e / kRows][e % kRows], x_values[e / kRows], accum[e % kRows]);
        if (is_wanted) accum[e % kRows] = sum;
      }
    }

    // For a run that is short of rows or of columns.
    FUNC void add_ragged_run(int64 k, int64 depth) THREAD {
      UNROLL_BY(1)
      for (int64 j = k; j < smaller(k + kRun, depth); ++j) {
        const Sum x_value = static_cast<Sum>(x[j * x_stride]);
        UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (i < count)
            accum[i] =
                math::fma(static_cast<Sum>(a[i * row_stride + j * k_stride]), x_value, accum[i]);
        }
      }
    }
  };

  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& params) {
    THREAD const GemmParams& gemm = params.gemm;
    // Neighbouring threads are neighbours in memory: along k, or down the columns.
    const int team = int(params.team), teams = int(params.teams);
    const int across = Config::kColumnMajor ? teams : team;
    const int slow = params.by_across.quotient(worker.index), fast = worker.index - slow * across;
    const int member = Config::kColumnMajor ? slow : fast;
    const int64 global_team = worker.block * teams + (Config::kColumnMajor ? fast : slow);
    const int64 teams_per_matrix = ceil_div<int64>(gemm.m, kRows);
    // A division takes as long as a load, and a lone matrix needs none.
    const int64 problem = gemm.batch.count > 1 ? global_team / teams_per_matrix
                                               : int64(global_team >= teams_per_matrix);
    const int64 row = (global_team - problem * teams_per_matrix) * kRows;
    const bool has_rows = problem < gemm.batch.count;

    Rows rows{operands.a + gemm.batch.offset(problem, gemm.a) + row * gemm.a.row,
              operands.b + gemm.batch.offset(problem, gemm.b),
              gemm.a.row,
              gemm.a.column,
              gemm.b.row,
              int(smaller<int64>(kRows, gemm.m - row)),
              {}};
    if (has_rows) {
      const int64 whole = rows.count == kRows ? gemm.k / kRun * kRun : 0;
      int64 k = member * kRun;
      const int step = team * kRun;
      UNROLL_BY(1)
      for (; k + (kUnroll - 1) * step < whole; k += kUnroll * step) {
        UNROLL
        for (int i = 0; i < kUnroll; ++i) rows.add_run(k + i * step);
      }
      UNROLL_BY(1)
      while (k < whole) {
        UNROLL
        for (int i = 0; i < kUnroll / 2; ++i) {
          rows.add_run(smaller(k, whole - kRun), k < whole);
          if (k < whole) k += step;
        }
      }
      UNROLL_BY(1)
      for (; k < gemm.k; k += step) rows.add_ragged_run(k, gemm.k);
    }

    add_team(worker, rows.accum, member, team, Config::kColumnMajor ? teams : 1);
    if (has_rows && member == 0) {
      const Output<Config> output(gemm, operands, problem);
      UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (i < rows.count) *output.at(row + i, 0) = output.finish(rows.accum[i], row + i, 0);
      }
    }
  }

  // Leaves the team's total with member 0. Members are `spacing` threads apart.
  static FUNC void add_team(Worker worker, THREAD Sum (&accum)[kRows], int member, int team,
                            int spacing) {
    SHARED Sum* partial = worker.shared_at<Sum>(0) + worker.index;
    for (int kept = team / 2; kept > 0; kept /= 2) {
      // Partners in one warp need no barrier.
      if (sizeof(Sum) == sizeof(float) && kept * spacing < kWarp) {
        UNROLL
        for (int i = 0; i < kRows; ++i)
          accum[i] += shuffle(float(accum[i]), worker.index % kWarp ^ kept * spacing);
        continue;
      }
      UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (kept <= member && member < 2 * kept) partial[i * Config::kThreads] = accum[i];
      }
      barrier();
      UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (member < kept) accum[i] += partial[i * Config::kThreads + kept * spacing];
      }
    }
  }
};

}  // namespace glass
