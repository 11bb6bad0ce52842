// The router's choices. Pair `t * top_k + j` is token t with its j-th expert.
#pragma once

#include "vectors.h"

namespace glass {

struct ExpertIds {
  Indices indices;
  int64 experts, top_k, pairs;
  Divisor by_top_k;

  FUNC int token_of(int pair) const THREAD { return by_top_k.quotient(pair); }

  // Padding and bad ids give `experts`, and so are sorted last.
  FUNC int expert_of(GLOBAL const void* array, int pair) const THREAD {
    const int token = token_of(pair);
    const Index id = indices.at(array, token, pair - token * int(top_k));
    return id.is_below(int(experts)) ? id.low : int(experts);
  }
};

}  // namespace glass
