// Loads K or V of a paged cache a row at a time. It serves pages that are no TMA boxes, and FP8,
// which it widens in place. Two warps share each tile, so that a lane looks up one key.
#pragma once

#include "cache_source.h"
#include "row_copy.h"
#include "row_loader.h"

namespace glass {

template <typename Config, int kSize, int kWidth, Holds kHolds>
struct GatherLoader {
  using Tile = SwizzledTile<Config::BN, kWidth>;
  using From = typename Config::KV::T;
  using Rows = RowCopy<From, kSize, kWidth>;
  CONST int BN = Config::BN;
  // With stages to spare, a tile is finished only once the next one is in flight.
  CONST bool kLags = Config::kStages > 2;
  static_assert(!Config::has_mask && BN == Config::kLoaderWarps * kWarp, "a lane has one key");

  const AttentionCall& call;
  CacheSource source;
  // Only TMA needs one.
  ptx::uint64* landed;

  template <typename Ring, typename BeforeLast>
  FUNC void load(Ring& ring, const AttentionWorkTile& work_tile, BeforeLast before_last) const {
    const QueryTile& q_tile = work_tile.q_tile;
    const Span tiles = work_tile.tiles;
    bool has_bad_page = false;
    Index page = page_of(q_tile, own_key(tiles.first));
    UNROLL_BY(1)
    for (int tile = tiles.first; tile < tiles.end + kLags; ++tile) {
      if (tile == tiles.end - 1) before_last();
      if (tile < tiles.end) {
        has_bad_page |= !page.is_below(call.params.pages);
        const int vector = vector_of(work_tile, own_key(tile), page);
        page = page_of(q_tile, own_key(tile + 1));
        Rows::template start<true>(own_rows(ring.acquire()), 0, source.array, vector);
      }
      copy_commit();
      if (tile - kLags < tiles.first) continue;
      copy_wait<kLags>();
      const int back = kLags && tile < tiles.end;
      Tile& slot = ring.slots[ring.stage(back)];
      if constexpr (sizeof(From) == 1) widen(own_rows(slot));
      if (kHolds & kHoldsKeys && __any_sync(kAllLanes, has_bad_page))
        report_bad_pages(slot, q_tile, tile - kLags);
      ptx::fence_proxy_async();
      arrive_as_warp(ring.full(back));
    }
  }

  FUNC int own_key(int tile) const { return tile * BN + source.part * kWarp + Rows::own_row(); }

  // The tile as seen from this warp's first row. The asm hides the offset from the compiler, which
  // would otherwise keep every copy's address in a register.
  FUNC Tile& own_rows(Tile& slot) const {
    int offset = source.part * kWarp * Tile::kRowVectors;
    asm volatile("" : "+r"(offset));
    return *reinterpret_cast<Tile*>(slot.vectors[0][0] + offset);
  }

  // Table entries that no row needs are never read, and count as page 0.
  FUNC Index page_of(const QueryTile& q_tile, int key) const {
    const AttentionParams& params = call.params;
    if (!q_tile.seen.has(key)) return {};
    const int entry = params.by_page_size.quotient(key);
    return params.block_table.at(call.arrays.block_table, q_tile.request, entry);
  }

  // Keys that are not seen, or are on a bad page, arrive as zeros.
  FUNC int vector_of(const AttentionWorkTile& work_tile, int key, Index page) const {
    const AttentionParams& params = call.params;
    const int token = key - params.by_page_size.quotient(key) * params.page_size;
    const int vector = Rows::vector_of(source.strides, page.low, token, work_tile.kv_head);
    return work_tile.q_tile.seen.has(key) & page.is_below(params.pages) ? vector : kNoVector;
  }

  FUNC void report_bad_pages(Tile& slot, const QueryTile& q_tile, int tile) const {
    if (lane() == 0) call.params.error.set(kBadPage);
    const int key = tile * BN + source.part * kWarp + lane();
    const bool is_bad = q_tile.seen.has(key) && !page_of(q_tile, key).is_below(call.params.pages);
    const unsigned bits = __ballot_sync(kAllLanes, is_bad);
    __syncwarp();
    fill_rows<kWarp>(slot, kNanPair, lane() == source.part ? bits : 0);
  }

  // Each lane reads back only what it copied itself, so no lane waits for another.
  static FUNC void widen(Tile& rows) {
    using Decode = Decoder<From, typename Config::In>;
    UNROLL_BY(1)
    for (int left = 0; left < kWidth; left += kSwizzleWidth) {
      uint4 next = *Rows::place(rows, 0, 0, left);
      UNROLL
      for (int down = 0; down < kWarp; down += Rows::kDown) {
        const unsigned words[] = {next.x, next.y, next.z, next.w};
        if (down + Rows::kDown < kWarp) next = *Rows::place(rows, 0, down + Rows::kDown, left);
        UNROLL
        for (int i = 0; i < 2; ++i)
          *Rows::place(rows, 0, down, left, i) = bit_cast<uint4>(Decode::run(words + 2 * i));
      }
    }
  }
};

}  // namespace glass
