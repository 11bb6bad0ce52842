// An argument of which each small problem takes the matrix that its index picks.
#pragma once

#include "batch.h"
#include "error_flag.h"
#include "vectors.h"

namespace glass {

template <int kRank>
struct Gather {
  // The 32-bit words in an index: 1 or 2.
  int64 words;
  Strides<kRank> indices;
  // How many matrices there are to pick from, and the elements from one to the next.
  int64 count, stride;

  FUNC int64 index(GLOBAL const void* array, THREAD const Batch<kRank>& batch, int64 problem) const
      THREAD {
    const Index x = Indices{words, words, 0}.at(array, batch.offset(problem, indices));
    return words == 1 ? int64(x.low) : int64(x.high) * (int64(1) << 32) + int64(unsigned(x.low));
  }

  FUNC bool has(int64 picked) const THREAD { return 0 <= picked && picked < count; }

  // A problem with a bad index reads the first matrix, which the host has made sure of.
  FUNC int64 offset(int64 picked) const THREAD { return has(picked) ? picked * stride : 0; }

  // Whether the index is valid. A bad one is reported.
  FUNC bool check(int64 picked, ErrorFlag error, int operand) const THREAD {
    if (!has(picked)) error.set(operand);
    return has(picked);
  }
};

// Thread i tells a Stage where the block's problem i starts, whichever team that thread is in.
template <typename Config>
FUNC int64 staged_problem(Worker worker, int64 count) {
  const int problem = smaller<int>(worker.index, Config::kProblems - 1);
  return smaller<int64>(worker.block * Config::kProblems + problem, count - 1);
}

}  // namespace glass
