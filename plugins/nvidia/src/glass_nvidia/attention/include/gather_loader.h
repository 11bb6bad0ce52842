// Loads K or V of a paged cache a row at a time. It serves pages that are no TMA boxes, and FP8,
// which it widens in place.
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
  CONST int BN = Config::BN, kRows = BN / Config::kLoaderWarps, kLookUps = ceil_div(kRows, kWarp);
  // With stages to spare, a tile is finished only once the next one is in flight.
  CONST bool kLags = Config::kStages > 2;
  static_assert(!Config::has_mask && kRows % 8 == 0, "whole swizzles of a paged cache");

  const AttentionCall& call;
  CacheSource source;
  // Only TMA needs one.
  ptx::uint64* landed;

  template <typename Ring, typename BeforeLast>
  FUNC void load(Ring& ring, const AttentionWorkTile& work_tile, BeforeLast before_last) const {
    const Span tiles = work_tile.tiles;
    bool has_bad_page = false;
    UNROLL_BY(1)
    for (int tile = tiles.first; tile < tiles.end + kLags; ++tile) {
      if (tile == tiles.end - 1) before_last();
      if (tile < tiles.end) start(ring, work_tile, tile, has_bad_page);
      copy_commit();
      if (tile - kLags < tiles.first) continue;
      copy_wait<kLags>();
      const int back = kLags && tile < tiles.end;
      Tile& slot = ring.slots[ring.stage(back)];
      if constexpr (sizeof(From) == 1) widen(own_rows(slot));
      if (kHolds & kHoldsKeys && __any_sync(kAllLanes, has_bad_page))
        report_bad_pages(slot, work_tile.q_tile, tile - kLags);
      ptx::fence_proxy_async();
      arrive_as_warp(ring.full(back));
    }
  }

  FUNC int first_row() const { return source.part * kRows; }

  // The tile as seen from this warp's first row. The asm hides the offset from the compiler, which
  // would otherwise keep every copy's address in a register.
  FUNC Tile& own_rows(Tile& slot) const {
    int offset = first_row() * Tile::kRowVectors;
    asm volatile("" : "+r"(offset));
    return *reinterpret_cast<Tile*>(slot.vectors[0][0] + offset);
  }

  // Table entries that no row needs are never read.
  FUNC Index page_of(const QueryTile& q_tile, int key) const {
    const AttentionParams& params = call.params;
    if (!q_tile.seen.has(key)) return {};
    const int entry = params.by_page_size.quotient(key);
    return params.block_table.at(call.arrays.block_table, q_tile.request, entry);
  }

  // Keys that are not seen, or are on a bad page, arrive as zeros.
  template <typename Ring>
  FUNC void start(Ring& ring, const AttentionWorkTile& work_tile, int tile,
                  bool& has_bad_page) const {
    const AttentionParams& params = call.params;
    const QueryTile& q_tile = work_tile.q_tile;
    const int own_key = tile * BN + first_row() + Rows::own_row();
    Index pages[kLookUps];
    UNROLL
    for (int i = 0; i < kLookUps; ++i) pages[i] = page_of(q_tile, own_key + i * kWarp);
    const int later = params.by_page_size.quotient(own_key + BN + 3 * Rows::own_row());
    if (later < params.likely_pages)
      prefetch(params.block_table.entry(call.arrays.block_table, q_tile.request, later));
    int vectors[kLookUps];
    UNROLL
    for (int i = 0; i < kLookUps; ++i) {
      const int key = own_key + i * kWarp;
      const int token = key - params.by_page_size.quotient(key) * params.page_size;
      const bool is_seen = q_tile.seen.has(key), exists = pages[i].is_below(params.pages);
      has_bad_page |= is_seen & !exists;
      vectors[i] = is_seen & exists
                       ? Rows::vector_of(source.strides, pages[i].low, token, work_tile.kv_head)
                       : kNoVector;
    }
    Tile& slot = own_rows(ring.acquire());
    UNROLL
    for (int i = 0; i < kRows / kWarp; ++i)
      Rows::template start<kWarp, true>(slot, i * kWarp, source.array, vectors[i]);
    Rows::template start<kRows % kWarp, true>(slot, kRows / kWarp * kWarp, source.array,
                                              vectors[kLookUps - 1]);
  }

  FUNC void report_bad_pages(Tile& slot, const QueryTile& q_tile, int tile) const {
    if (lane() == 0) call.params.error.set(kBadPage);
    const int top = lane() * 8;
    unsigned bits = 0;
    UNROLL_BY(1)
    for (int i = 0; i < 8 && first_row() <= top && top < first_row() + kRows; ++i) {
      const int key = tile * BN + top + i;
      bits |= (q_tile.seen.has(key) && !page_of(q_tile, key).is_below(call.params.pages)) << i;
    }
    __syncwarp();
    fill_rows<8>(slot, kNanPair, bits);
  }

  static FUNC uint4 by_integers(const unsigned (&words)[2]) {
    unsigned pairs[4];
    const unsigned nan =
        ((words[0] & 0x7f7f7f7f) + 0x01010101 | (words[1] & 0x7f7f7f7f) + 0x01010101) & 0x80808080;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      unsigned x;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(x) : "r"(words[i / 2]), "r"(i % 2 ? 0xb3a2 : 0x9180));
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pairs[i]) : "r"(x * 16 & 0x87f087f0), "r"(0x7b807b80));
    }
    if (nan) pairs[0] = ~0u;
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // Each lane reads back only what it copied itself, so no lane waits for another.
  FUNC void widen(Tile& slot) const {
    using Decode = Decoder<From, typename Config::In>;
    UNROLL_BY(1)
    for (int top = 0; top < kRows; top += 8) {
      UNROLL_BY(1)
      for (int left = 0; left < kWidth; left += Rows::kAcross * Rows::kRun) {
        uint4 codes[8 / Rows::kDown];
        UNROLL
        for (int i = 0; i < 8 / Rows::kDown; ++i)
          codes[i] = *Rows::place(slot, top, i * Rows::kDown, left);
        UNROLL
        for (int i = 0; i < 16 / Rows::kDown; ++i) {
          const uint4 own = codes[i / 2];
          const bool is_other = i % 2, is_second = Rows::is_upper() != is_other;
          const unsigned words[] = {is_second ? own.z : own.x, is_second ? own.w : own.y};
          *Rows::place(slot, top, i / 2 * Rows::kDown, left, is_other) =
              Config::kInteger ? by_integers(words) : bit_cast<uint4>(Decode::run(words));
        }
      }
    }
  }
};

}  // namespace glass
