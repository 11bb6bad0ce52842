// Loads K or V by TMA. A tile is cut into boxes that each lie in one page, and each lane loads one.
#pragma once

#include "cache_source.h"

namespace glass {

template <typename Config, int kWidth, Holds kHolds>
struct TmaLoader {
  using Tile = SwizzledTile<Config::BN, kWidth>;
  CONST int BN = Config::BN, kBox = Config::kBox, kBoxes = BN / kBox;
  CONST int kKeys = MaskSummary::kKeysPerWord;
  CONST unsigned kAll = (1 << kKeys) - 1;
  CONST bool kHasKeys = kHolds & kHoldsKeys, kHasValues = kHolds & kHoldsValues;
  static_assert(BN % kBox == 0 && kBox % 8 == 0 && kBoxes <= kWarp, "a box is whole swizzles");

  // Where a lane's box is in the cache, according to the block table.
  struct Box {
    Index page;
    // Negative if no row needs it.
    int token;
  };

  const AttentionCall& call;
  CacheSource source;
  // The mbarrier for a tile that must be changed before the consumers may read it.
  ptx::uint64* landed;
  unsigned changed = 0;

  template <typename Ring, typename BeforeLast>
  FUNC void load(Ring& ring, const AttentionWorkTile& work_tile, BeforeLast before_last) {
    const KvTiles<Config> tiles(call, work_tile);
    int tile = work_tile.tiles.first;
    Box next_box = look_up(work_tile, tile);
    unsigned next_seen = seen_keys(work_tile, tile);
    for (int next; tile < tiles.end; tile = next) {
      const Box box = next_box;
      const unsigned unseen = ~next_seen & kAll;
      next = tiles.after(tile);
      if (next == tiles.end) {
        before_last();
      } else {
        next_box = look_up(work_tile, next);
        next_seen = seen_keys(work_tile, next);
      }
      const unsigned bad_boxes = kHasKeys ? __ballot_sync(kAllLanes, is_bad(box)) : 0;
      const bool has_unseen = kHasValues && __any_sync(kAllLanes, unseen);
      Tile& slot = ring.acquire();
      start(slot, box, work_tile.kv_head, bad_boxes || has_unseen ? landed : ring.full());
      if (!bad_boxes && !has_unseen) continue;

      ptx::mbarrier_wait(landed, changed++ % 2);
      if (bad_boxes) {
        if (lane() == 0) call.params.error.set(kBadPage);
        fill_rows<8>(slot, kNanPair,
                     lane() < BN / 8 && bad_boxes >> lane() * 8 / kBox & 1 ? 0xff : 0);
        __syncwarp();
      }
      if (has_unseen) fill_rows<kKeys>(slot, 0, unseen);
      ptx::fence_proxy_async();
      arrive_as_warp(ring.full());
    }
  }

  // It does not use the entry that it loads, so a loop can call it one tile ahead without stalling.
  FUNC Box look_up(const AttentionWorkTile& work_tile, int tile) const {
    const AttentionParams& params = call.params;
    const int key = tile * BN + lane() * kBox;
    if (!params.is_paged) return {{work_tile.q_tile.request, 0}, key};
    if (lane() >= kBoxes || key >= work_tile.q_tile.seen.end ||
        key + kBox <= work_tile.q_tile.seen.first)
      return {{-1, 0}, -1};
    const int entry = params.by_page_size.quotient(key);
    return {params.block_table.at(call.arrays.block_table, work_tile.q_tile.request, entry),
            key - entry * params.page_size};
  }

  FUNC bool is_bad(Box box) const {
    return box.token >= 0 && !box.page.is_below(call.params.pages);
  }

  FUNC void start(Tile& tile, Box box, int kv_head, ptx::uint64* barrier) const {
    if (ptx::elect()) ptx::mbarrier_arrive_expect_tx(barrier, sizeof(Tile));
    __syncwarp();
    if (lane() >= kBoxes) return;
    // For a page below 0, TMA writes zeros.
    int page = box.page.is_below(call.params.pages) ? box.page.low : -1;
    // A map of overlapping pages would not stop a box at the array's end.
    if (AttentionParams::is_packed && page >= 0) box.token += page, page = 0;
    // A map cannot have a stride of 0, so a head that is broadcast is its only one.
    const int head = source.strides.head ? kv_head : 0;
    UNROLL
    for (int left = 0; left < kWidth; left += kSwizzleWidth) {
      // A latent cache is not read again later, and the partial results should stay in L2.
      if constexpr (kHolds == kHoldsBoth) {
        ptx::cp_async_bulk_tensor_evict_first(tile.vectors[left / kSwizzleWidth][lane() * kBox],
                                              &source.map, barrier, left, box.token, head, page);
      } else {
        tile.load_box(lane() * kBox, left, source.map, barrier, left, box.token, head, page);
      }
    }
  }

  // A bit for each of this lane's kKeys keys, which is clear if its value must be zeroed. Without a
  // mask, only a box that holds valid keys too has any such: the others arrive as zeros.
  FUNC unsigned seen_keys(const AttentionWorkTile& work_tile, int tile) const {
    const int word = tile * (BN / kKeys) + lane();
    if (!kHasValues || lane() >= BN / kKeys) return kAll;
    if (Config::has_mask) return call.summary_of(work_tile.q_tile, Config::BM).seen_keys()[word];
    const auto cuts_a_box = [&](unsigned key) { return key % kBox != 0 && key / BN == tile; };
    const Span counted = work_tile.counted;
    const bool is_cut =
        cuts_a_box(counted.first) || (call.params.is_paged && cuts_a_box(counted.end));
    return is_cut ? MaskSummary::bits_of(counted, word * kKeys) : kAll;
  }
};

}  // namespace glass
