// What the two kinds of loader of K and V have in common.
#pragma once

#include "attention_work.h"
#include "pipeline.h"
#include "swizzled_tile.h"

namespace glass {

// What a tile is used as. In latent attention it is both.
enum Holds { kHoldsKeys = 1, kHoldsValues = 2, kHoldsBoth = 3 };

// K or V, in the forms in which either loader reads it.
struct CacheSource {
  const ptx::TensorMap& map;
  const void* array;
  const HeadStrides& strides;
  // Where several warps share the rows of each tile: which this is.
  int part = 0;
};

// A word that is NaN in both halves, in either 16-bit type.
CONST unsigned kNanPair = ~0u;

// Called by a whole warp. It writes `word` all over some rows. Each lane has a bit for each of
// kCount rows, the first lane for the first.
template <int kCount, int kRows, int kWidth>
FUNC void fill_rows(SwizzledTile<kRows, kWidth>& tile, unsigned word, unsigned own_bits) {
  constexpr int kAcross = kSwizzleWidth / kVectorElements, kDown = kWarp / kAcross;
  UNROLL_BY(1)
  for (unsigned holders = __ballot_sync(kAllLanes, own_bits); holders; holders &= holders - 1) {
    const int holder = __ffs(holders) - 1;
    const unsigned bits = __shfl_sync(kAllLanes, own_bits, holder) >> lane() / kAcross;
    UNROLL
    for (int down = 0; down < kCount; down += kDown) {
      if (!(bits >> down & 1)) continue;
      for (auto& panel : tile.vectors)
        panel[holder * kCount + down + lane() / kAcross][lane() % kAcross] = {word, word, word,
                                                                              word};
    }
  }
}

}  // namespace glass
