// One product for each stretch of k that a table gives, on wgmma_product.h.
#pragma once

#include "segmented_gemm.h"
#include "wgmma_product.h"

namespace glass {

template <typename Config>
struct SegmentedWork : PlainWork {
  using Arrays = SegmentedArrays<Config>;
  using Params = SegmentedParams<Config>;
  CONST bool kCutsDepth = true;

  const Arrays& arrays;
  const Params& params;

  FUNC TileGrid<Config::BN> grid(Span depth = {}) const {
    return {{0, int(params.product.m)}, int(params.product.n), depth};
  }

  FUNC int bound(int segment, int which) const {
    return params.segments.at(arrays.segments, segment, which).clamped(int(params.product.k));
  }

  template <typename Take>
  FUNC void deal(Dealer& dealer, Take take) const {
    const auto take_tile = [&](int segment, int index) {
      take(grid({bound(segment, 0), bound(segment, 1)}).at(index, segment));
    };
    dealer.deal(int(params.product.batch.count), [&](int) { return grid().count(); }, take_tile);
  }

  FUNC Output<Config> output(const ProductJob& job) const {
    return {params.product, arrays.operands, job.problem};
  }
};

template <typename Config>
using WgmmaSegmented = WgmmaProduct<Config, SegmentedWork<Config>>;

}  // namespace glass
