// One tile of a GEMM's result.
#pragma once

#include "search.h"
#include "swizzled_tile.h"

namespace glass {

// A tile is one block of 128 x 128 or two, which share their rows but need not be neighbours.
// In a dense GEMM its last block may be half as wide.
CONST int kBlockSize = 128, kStepK = 64, kNoColumn = -1;

struct alignas(kVectorBytes) GemmWorkTile {
  // Its index in the batch, or for a grouped GEMM its group.
  int problem, expert;
  int row, rows;
  int columns[2];
  // The part of k that it covers, and how many steps of kStepK it takes there.
  Span k_range;
  int steps;

  FUNC bool is_end() const { return rows <= 0; }
  FUNC bool is_wide() const { return columns[1] != kNoColumn; }

  // Boxes that start inside a 32-byte sector load a quarter slower.
  FUNC int k_of(int step) const { return k_range.first / kWgmmaK * kWgmmaK + step * kStepK; }
};

// The tiles, BM x BN, of some rows of a result. They are ordered down kBand M tiles before moving
// right, so that they share a and b in L2.
template <int BN, int BM = kBlockSize, int kBand = 16>
struct TileGrid {
  Span rows;
  int n;
  Span k_range;

  FUNC int m_tiles() const { return ceil_div(larger(rows.end - rows.first, 0), BM); }
  FUNC int count() const { return m_tiles() * ceil_div(n, BN); }

  FUNC GemmWorkTile at(unsigned index, int problem, int expert = 0) const {
    const unsigned across = ceil_div(n, BN), top = index / across / kBand * kBand;
    const unsigned height = smaller<unsigned>(kBand, m_tiles() - top), own = index - top * across;
    const int row = rows.first + (top + own % height) * BM, left = own / height * BN;
    const bool is_wide = BN > kBlockSize && left + kBlockSize < n;
    GemmWorkTile work_tile{problem,
                           expert,
                           row,
                           smaller(rows.end - row, BM),
                           {left, is_wide ? left + kBlockSize : kNoColumn},
                           k_range};
    work_tile.steps =
        k_range.first < k_range.end ? ceil_div(k_range.end - work_tile.k_of(0), kStepK) : 0;
    return work_tile;
  }
};

}  // namespace glass
