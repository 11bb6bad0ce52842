// Which products of blocks a work tile of a masked GEMM needs, as bits.
#pragma once

#include "epilogue.h"
#include "gemm_work_tile.h"
#include "warp.h"

namespace glass {

// A tile is cut into strips of columns, each within one block. Every byte of these masks has one
// bit for each strip.
template <typename Config>
struct StepMasks {
  CONST int kBlock = Config::kBlock, kStripWidth = smaller<int>(kBlock, Config::BN);
  CONST int kStrips = Config::BN / kStripWidth, kWarpgroups = Config::BM / kWgmmaM;
  // A K step has one or two slices, each within one block. A warpgroup's rows have two halves.
  CONST int kSliceDepth = smaller(kBlock, kStepK), kSlices = kStepK / kSliceDepth;
  CONST int kHalfRows = kWgmmaM / 2;
  static_assert(kStrips <= 8, "a byte has too few bits");
  static_assert(!Config::has_mask_a || kBlock >= kWgmmaM, "one wgmma would straddle blocks of a");

  const KernelArrays& arrays;
  const KernelParams& params;
  const GemmWorkTile& work_tile;

  static FUNC constexpr unsigned bit(int slice, int strip) { return 1u << 8 * slice + strip; }
  static FUNC unsigned of_warpgroup(unsigned mask, int group) {
    return mask >> 16 * group & 0xffff;
  }

  // Whether one block of the result is unmasked. A ballot of it has a byte for each half of each
  // warpgroup.
  FUNC bool keeps() const {
    const int row = lane() / 8 * kHalfRows, strip = lane() % 8;
    return row < work_tile.rows && strip < strips() &&
           (!Config::has_mask_out || *at(arrays.mask_out, params.mask_out, work_tile.row + row,
                                         work_tile.columns[0] + strip * kStripWidth));
  }

  // A byte for each slice of each warpgroup: the blocks that both factors have at this step. Past
  // an edge it reads the last block again, so that no branch keeps the loads apart.
  FUNC unsigned factors(int step) const {
    unsigned mask = 0;
    UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const int first = work_tile.k_of(step) + slice * kSliceDepth;
      const int k = smaller(first, work_tile.k_range.end - 1);
      const bool* b = at(arrays.mask_b, params.mask_b, k, work_tile.columns[0]);
      unsigned of_b = 0;
      UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        of_b |= bit(slice, strip) * (!Config::has_mask_b || *b);
        if (strip + 1 < strips()) b += params.mask_b.column;
      }
      UNROLL
      for (int top = 0; top < Config::BM; top += kWgmmaM) {
        const int row = work_tile.row + smaller(top, work_tile.rows - 1);
        const bool has_a = !Config::has_mask_a || *at(arrays.mask_a, params.mask_a, row, k);
        mask |= (of_b << top / kWgmmaM * 16) * (has_a & (first == k));
      }
    }
    return mask;
  }

  // A warpgroup needs a strip, in either slice, if either half of its rows keeps it.
  static FUNC unsigned needed(unsigned kept) { return ((kept | kept >> 8) & 0x00ff00ff) * 0x101; }

  // Those that lie inside the result.
  FUNC int strips() const {
    return smaller(ceil_div<unsigned>(params.gemm.n - work_tile.columns[0], kStripWidth),
                   unsigned(kStrips));
  }

  // The mask's entry for the element at (row, column).
  FUNC const bool* at(const void* mask, const Strides<Config::kRank>& strides, unsigned row,
                      unsigned column) const {
    return static_cast<const bool*>(mask) + params.gemm.batch.offset(work_tile.problem, strides) +
           row / kBlock * strides.row + column / kBlock * strides.column;
  }
};

}  // namespace glass
