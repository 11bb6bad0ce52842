// Operands that an index picks from.
#pragma once

#include "batch.h"
#include "vectors.h"

namespace glass {

// The batch dimensions of a, or those of b and its bias, which a flat index counts through.
template <int kRank>
struct Pool {
  Batch<kRank> batch;
  Strides<kRank> matrices, scales, zeros, biases, factor, bias;

  // Spec is that of b's loader.
  template <typename Spec, typename Pointers>
  FUNC void pick_b(THREAD Pointers& operands, int index) const THREAD {
    operands.b += batch.offset(index, matrices);
    operands.bias += batch.offset(index, bias);
    pick_scaling<Spec>(operands, index, Flag<Spec::kIsEncoded>{});
  }

  template <typename Spec, typename Pointers>
  FUNC void pick_scaling(THREAD Pointers&, int, Flag<false>) const THREAD {}

  template <typename Spec, typename Pointers>
  FUNC void pick_scaling(THREAD Pointers& operands, int index, Flag<true>) const THREAD {
    operands.b_scales += batch.offset(index, scales);
    operands.b_zeros += batch.offset(index, zeros);
    operands.b_biases += batch.offset(index, biases);
    operands.b_factor += batch.offset(index, factor);
  }
};

// What `GatherIndex::of` returns if the index selects no matrix.
CONST int kPadding = -1, kOutOfRange = -2;

template <int kRank, int kPoolRank>
struct GatherIndex {
  // `words` is 0 without an index, and the pool then has one member.
  int64 words;
  Strides<kRank> index;
  Pool<kPoolRank> pool;

  FUNC int of(GLOBAL const void* array, THREAD const Batch<kRank>& batch, int64 problem) const
      THREAD {
    if (words == 0) return 0;
    const Index picked = Indices{words, words, 0}.at(array, batch.offset(problem, index));
    if (picked.is_below(int(pool.batch.count))) return picked.low;
    return picked.is_padding(words) ? int(kPadding) : int(kOutOfRange);
  }
};

}  // namespace glass
