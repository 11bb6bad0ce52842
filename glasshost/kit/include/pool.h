// Operands that an index picks from. sparse.py packs these.
#pragma once

#include "product.h"
#include "vectors.h"

namespace glass {

// The batch dimensions of a, or those of b and its bias, which a flat index counts through.
template <int kRank>
struct Pool {
  Batch<kRank> batch;
  Strides<kRank> matrices, scales, bias;

  template <typename Config>
  FUNC void pick_b(THREAD Operands<Config>& operands, int index) const THREAD {
    operands.b += batch.offset(index, matrices);
    operands.b_scales += batch.offset(index, scales);
    operands.bias += batch.offset(index, bias);
  }
};

template <typename Config>
struct Choice {
  // `words` is 0 without an index, and the pool then has one member.
  int64 words;
  Strides<Config::kRank> index;
  Pool<Config::kPoolRank> pool;

  // What a problem picks, or -1 for padding and for an index that is out of range.
  FUNC int of(GLOBAL const void* array, THREAD const Product<Config>& product, int64 problem) const
      THREAD {
    if (words == 0) return 0;
    const Index picked = Indices{words, words, 0}.at(array, product.batch.offset(problem, index));
    return picked.is_below(int(pool.batch.count)) ? picked.low : -1;
  }
};

template <typename Config>
struct GatherParams {
  Product<Config> product;
  Choice<Config> a, b;
};

}  // namespace glass
