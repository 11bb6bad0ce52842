// The work tiles of the experts' products, and where their rows come from.
#pragma once

#include "expert_ids.h"
#include "search.h"
#include "tile_scheduler.h"

namespace glass {

// Some places of one expert, times the weights' columns from `column` on.
struct alignas(kVectorBytes) ExpertTile {
  int expert, place, rows, column;

  FUNC bool is_end() const { return rows <= 0; }
};

// One expert's tiles, of kColumns columns and up to BM rows. They are equally tall, since a tile
// costs as much as it has rows, to a multiple of 16.
template <int BM, int kColumns>
struct ExpertGrid {
  // Tiles are ordered down this many before moving right, so that they share their operands in L2.
  CONST unsigned kBand = 16;

  int expert;
  Span places;
  int columns;

  FUNC unsigned down() const { return ceil_div<unsigned>(places.end - places.first, BM); }
  FUNC unsigned across() const { return ceil_div<unsigned>(columns, kColumns); }
  FUNC int count() const { return down() * across(); }

  FUNC ExpertTile at(unsigned index) const {
    const int rows = round_up(ceil_div<unsigned>(places.end - places.first, down()), 16u);
    const unsigned top = index / across() / kBand * kBand, own = index - top * across();
    const unsigned height = smaller(kBand, down() - top);
    const int place = places.first + (top + own % height) * rows;
    return {expert, place, smaller(places.end - place, rows), int(own / height) * kColumns};
  }
};

// Called by a warp, after moe_sort.h. Calls take(tile) for each of this block's work tiles.
template <typename Grid, typename Take>
FUNC void assign_sorted(const int* offsets, int experts, int columns, Take take) {
  const auto grid = [&](int e) { return Grid{e, {offsets[e], offsets[e + 1]}, columns}; };
  // The scheduler reads 32 offsets at a time, and would wait for L2 each time.
  for (int e = lane() * kWarp; e <= experts; e += kWarp * kWarp) prefetch(offsets + e);
  TileScheduler().assign(
      experts, [&](int e) { return grid(e).count(); },
      [&](int e, int index) { take(grid(e).at(index)); });
}

// Up to 32 pairs need no kernel to sort them. Each lane of a warp has one, and finds its place.
struct RankedPair {
  int expert, place;
  // The places of its expert. They are empty for padding, and for all but the expert's first pair.
  Span places;

  FUNC RankedPair(const ExpertIds& ids, const void* array) {
    expert = lane() < ids.pairs ? ids.expert_of(array, lane()) : int(ids.experts);
    int first = 0;
    UNROLL
    for (int other = 0; other < kWarp; ++other)
      first += __shfl_sync(kAllLanes, expert, other) < expert;
    const unsigned same = __match_any_sync(kAllLanes, expert);
    place = first + __popc(same & ((1u << lane()) - 1));
    places = {first, place == first && expert < ids.experts ? first + __popc(same) : first};
  }

  template <typename Grid, typename Take>
  FUNC void assign(int columns, Take take) const {
    const auto of = [](int value, int pair) { return __shfl_sync(kAllLanes, value, pair); };
    TileScheduler().assign(
        kWarp, [&](int) { return Grid{expert, places, columns}.count(); },
        [&](int pair, int index) {
          const Span its{of(places.first, pair), of(places.end, pair)};
          take(Grid{of(expert, pair), its, columns}.at(index));
        });
  }
};

}  // namespace glass
