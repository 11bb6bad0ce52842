// How the threads of quantize.h and dequantize.h share their work.
// candidates.py generates ScalingArrays and ScalingParams.
#pragma once

#include "batch.h"

namespace glass {

template <typename Pointer>
struct Walk {
  Pointer place;
  int64 step;

  FUNC Pointer next() THREAD {
    place += step;
    return place - step;
  }
};

// A team of neighbouring threads takes kItems x kTeam pieces of kCount elements: along one row,
// or with kDown down one column of pieces, if that is how the values lie.
template <typename Config, int kCount>
struct Sweep {
  CONST int kItems = Config::kItems, kTeam = Config::kTeam;

  THREAD const ScalingParams& params;
  int64 problem, outer, first, length;

  FUNC Sweep(Worker worker, THREAD const ScalingParams& all) THREAD : params(all) {
    const int64 pieces = ceil_div<int64>(all.k, kCount), lines = Config::kDown ? pieces : all.rows;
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

  FUNC int count() const THREAD {
    return int(smaller<int64>(ceil_div<int64>(larger<int64>(length - first, 0), kTeam), kItems));
  }

  // An iterator over this thread's pieces, in an array that has `width` columns for each piece.
  template <typename Pointer>
  FUNC Walk<Pointer> walk(Pointer array, THREAD const Strides<Config::kRank>& its, int width) const
      THREAD {
    return {array + start(its) + row(0) * its.row + piece(0) * width * its.column,
            kTeam * (Config::kDown ? its.row : width * its.column)};
  }
};

}  // namespace glass
