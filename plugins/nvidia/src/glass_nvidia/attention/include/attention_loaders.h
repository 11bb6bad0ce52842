// The warps that bring a work tile's queries, keys and values to shared memory.
#pragma once

#include "attention_work.h"
#include "pipeline.h"
#include "swizzled_tile.h"

namespace glass {

// Q is loaded with cp.async, since for some head ratios a query tile is not a TMA box.
template <typename Config>
FUNC void load_queries(const AttentionCall& call, const AttentionWorkTile& work_tile,
                       SwizzledTile<Config::BM, Config::kWidth>& tile) {
  constexpr int kAcross = kSwizzleWidth / kVectorElements, kDown = kWarp / kAcross;
  const int own_column = lane() % kAcross * kVectorElements;
  const auto* q = static_cast<const typename Config::In*>(call.arrays.q) + own_column;
  // Rows past the query tile's end repeat its last row, up to a whole warpgroup's 64.
  UNROLL_BY(1)
  for (int top = 0; top < round_up(work_tile.q_tile.rows, kWgmmaM); top += kWarp) {
    const int64 offset = call.offset(call.params.q, work_tile.q_tile.request,
                                     call.query(work_tile.q_tile, work_tile.kv_head, top + lane()));
    UNROLL_BY(2)
    for (int down = 0; down < kWarp; down += kDown) {
      const int row = down + lane() / kAcross;
      const auto* from = q + __shfl_sync(kAllLanes, offset, row);
      UNROLL
      for (int left = 0; left < Config::kWidth; left += kSwizzleWidth) {
        const bool exists =
            left + kSwizzleWidth <= Config::kHeadSize || left + own_column < Config::kHeadSize;
        ptx::cp_async<kVectorBytes, true>(tile.at(top + row, left + own_column), from + left,
                                          exists ? kVectorBytes : 0);
      }
    }
  }
  copy_commit();
  copy_wait<0>();
  ptx::fence_proxy_async();
}

// Which keys a query tile sees under its mask. Each lane holds one word of a KV tile's bits.
template <typename Config>
struct SeenKeys {
  CONST int kKeys = MaskSummary::kKeysPerWord, kWords = Config::BN / kKeys, kAll = (1 << kKeys) - 1;

  const MaskSummary::Word* words = nullptr;
  Span valid{};

  FUNC SeenKeys(const AttentionCall& call, const QueryTile& q_tile) {
    if (!Config::has_mask || q_tile.seen.first >= q_tile.seen.end) return;
    const int row = q_tile.first_row + call.uncounted_tokens(q_tile.request) * call.params.group;
    const int index =
        call.index_of(q_tile.request, call.requests().start(q_tile.request), row, Config::BM);
    words = MaskSummary{call.params, call.arrays.summaries, index}.seen_keys();
    valid = q_tile.tiles(kKeys);
  }

  FUNC int of(int tile) const {
    const int word = tile * kWords + lane();
    return !Config::has_mask || lane() >= kWords ? kAll : valid.has(word) ? words[word] : 0;
  }

  // Both are called by the whole warp, with each lane's word.
  static FUNC bool lack_any(int own) { return __any_sync(kAllLanes, own != kAll); }
  static FUNC bool has(int own, int key) {
    return __shfl_sync(kAllLanes, own, key / kKeys) >> key % kKeys & 1;
  }
};

// Loads K or V by TMA. A tile is cut into boxes that each lie in one page, and each lane loads one.
template <typename Config, int kWidth>
struct PageLoader {
  using Tile = SwizzledTile<Config::BN, kWidth>;
  CONST int BN = Config::BN, kBox = Config::kBox, kBoxes = BN / kBox;
  static_assert(BN % kBox == 0 && kBox % 8 == 0 && kBoxes <= kWarp, "a box is whole swizzles");

  // Where a lane's box is in the cache, according to the block table.
  struct Box {
    Index page;
    // Negative if no row needs it.
    int token;
  };

  const AttentionCall& call;
  const ptx::TensorMap& map;

  // It does not use the entry that it loads, so a loop can call it one tile ahead without stalling.
  FUNC Box look_up(const AttentionWorkTile& work_tile, int tile) const {
    const AttentionParams& params = call.params;
    const int key = tile * BN + lane() * kBox;
    if (!params.is_paged) return {{work_tile.q_tile.request, 0}, key};
    if (lane() >= kBoxes || key >= work_tile.q_tile.seen.end ||
        key + kBox <= work_tile.q_tile.seen.first)
      return {{-1, 0}, -1};
    const unsigned size = params.page_size;
    return {params.block_table.at(call.arrays.block_table, work_tile.q_tile.request, key / size),
            int(key % size)};
  }

  FUNC bool is_bad(Box box) const {
    return box.token >= 0 && !box.page.is_below(call.params.pages);
  }

  FUNC void start(Tile& tile, Box box, int kv_head, ptx::uint64* landed) const {
    if (ptx::elect()) ptx::mbarrier_arrive_expect_tx(landed, sizeof(Tile));
    __syncwarp();
    if (lane() >= kBoxes) return;
    // For a page below 0, TMA writes zeros.
    int page = box.page.is_below(call.params.pages) ? box.page.low : -1;
    // A map of overlapping pages would not stop a box at the array's end.
    if (Config::is_packed && page >= 0) box.token += page, page = 0;
    UNROLL
    for (int left = 0; left < kWidth; left += kSwizzleWidth)
      tile.load_box(lane() * kBox, left, map, landed, left, box.token, kv_head, page);
  }

  // Whether a box holds both valid keys and unused cache slots.
  FUNC bool has_unused_slots(const AttentionWorkTile& work_tile, int tile) const {
    const auto cuts_a_box = [&](unsigned key) { return key % kBox != 0 && key / BN == tile; };
    return cuts_a_box(work_tile.counted.first) ||
           (call.params.is_paged && cuts_a_box(work_tile.counted.end));
  }

  // An unused slot of V may hold NaN, and 0 * NaN is NaN. So those rows are zeroed.
  template <typename Counts>
  static FUNC void clear_unused_slots(Tile& tile, Counts counts) {
    constexpr int kDown = kWarp / Tile::kRowVectors;
    UNROLL_BY(4)
    for (int row = lane() / Tile::kRowVectors; row < BN; row += kDown) {
      if (counts(row)) continue;
      for (auto& panel : tile.vectors) panel[row][lane() % Tile::kRowVectors] = {};
    }
  }

  // Fills one row of V with NaN, which makes the whole query tile's result NaN.
  FUNC void report_bad_page(Tile& tile) const {
    if (lane() == 0) call.params.error.set(kBadPage);
    __syncwarp();
    if (lane() >= Tile::kRowVectors) return;
    for (auto& panel : tile.vectors) panel[0][lane()] = {~0u, ~0u, ~0u, ~0u};
  }
};

}  // namespace glass
