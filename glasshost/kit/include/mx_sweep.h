// How the threads of quantize.h and dequantize.h share their work. scaling.py packs it.
#pragma once

#include "mx.h"
#include "product.h"

namespace glass {

// Matrices whose rows are cut into blocks.
template <typename Config>
struct ScalingParams {
  Batch<Config::kRank> batch;
  int64 rows, columns;
  Strides<Config::kRank> values, codes, scales;
};

// A team of neighbouring threads takes kItems x kTeam pieces of kCount elements: along one row,
// or with kDown down one column of pieces, if that is how the values lie.
template <typename Config, int kCount>
struct Sweep {
  CONST int kItems = Config::kItems, kTeam = Config::kTeam;

  THREAD const ScalingParams<Config>& params;
  int64 problem, outer, first, length;

  FUNC Sweep(Worker worker, THREAD const ScalingParams<Config>& all) THREAD : params(all) {
    const int64 pieces = all.columns / kCount, lines = Config::kDown ? pieces : all.rows;
    length = Config::kDown ? all.rows : pieces;
    const int64 teams_per_line = ceil_div<int64>(length, kItems * kTeam);
    const int64 team = worker.block * (Config::kThreads / kTeam) + worker.index / kTeam;
    const int64 line = team / teams_per_line;
    problem = line / lines;
    outer = line - problem * lines;
    first = (team - line * teams_per_line) * kItems * kTeam + worker.index % kTeam;
    if (problem >= all.batch.count) length = 0;
  }

  FUNC bool has(int item) const THREAD { return first + item * kTeam < length; }
  FUNC int64 row(int item) const THREAD { return Config::kDown ? first + item * kTeam : outer; }
  FUNC int64 piece(int item) const THREAD { return Config::kDown ? outer : first + item * kTeam; }

  FUNC int64 start(THREAD const Strides<Config::kRank>& strides) const THREAD {
    return params.batch.offset(problem, strides);
  }

  FUNC int64 offset(THREAD const Strides<Config::kRank>& strides, int item, int64 column) const
      THREAD {
    return start(strides) + row(item) * strides.row + column * strides.column;
  }
};

}  // namespace glass
