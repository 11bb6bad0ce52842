// How wgmma_latent.h divides its work, using the real sequence lengths.
//
// As in attention_segments.h, the costs of all query tiles are laid end to end and cut into equal
// segments. But each block sums them for itself, which takes less time than a launch that plans.
#pragma once

#include "attention_work.h"

namespace glass {

// A query tile of which several segments each have a part. A segment has at most two such parts: of
// a tile that started before it, and of one that starts in it. Each block lists those in scratch,
// in that order, with no segments where it has none.
struct alignas(kVectorBytes) SplitTile {
  CONST int kPerBlock = 2;

  QueryTile q_tile;
  Span segments;
};

// In shared memory.
template <typename Config>
struct LatentSegment {
  CONST int kWarps = Config::kThreads / kWarp;

  // A query tile's cost counts KV tiles, and starts with a fixed overhead.
  struct PlacedTile {
    QueryTile q_tile;
    // The total cost of this one and of those before it.
    int64 end;
  };

  // The cost of the whole call, and of one segment.
  struct Costs {
    int64 total, share;
  };

  int warp_costs[kWarps];
  // The query tile in which this block's segment starts, and its number.
  PlacedTile first;
  int first_index;

  static FUNC int number(const AttentionParams& params) { return blockIdx.x / params.kv_heads; }

  static FUNC QueryTile q_tile(const AttentionCall& call, int index, bool reports) {
    const int last = call.params.q_tiles - 1, own = smaller(index, last);
    QueryTile it = call.q_tile(own, call.request_of_tile(own, Config::BM), Config::BM, reports);
    if (index > last) it.rows = 0;
    return it;
  }

  // A query tile that sees no keys has a cost too, since some block must write its result.
  static FUNC int cost(const AttentionParams& params, const QueryTile& q_tile) {
    const Span tiles = q_tile.tiles(Config::BN);
    return q_tile.rows > 0 ? tiles.end - tiles.first + params.q_tile_overhead : 0;
  }

  // For the whole block, with a barrier after it. A thread takes a query tile. If there are more of
  // those than threads, a first pass finds only the total.
  FUNC Costs find(const AttentionCall& call) {
    const AttentionParams& params = call.params;
    call.prefetch_lengths(threadIdx.x);
    call.prefetch_pages(threadIdx.x * gridDim.x + blockIdx.x);
    Costs costs{};
    UNROLL_BY(1)
    for (int pass = params.q_tiles <= Config::kThreads; pass < 2; ++pass) {
      int64 before = 0;
      UNROLL_BY(1)
      for (int top = 0; top < params.q_tiles; top += Config::kThreads) {
        const int index = top + threadIdx.x;
        const bool is_idle = uniform(index) >= params.q_tiles;
        const QueryTile own = is_idle ? QueryTile{} : q_tile(call, index, blockIdx.x == 0);
        const int64 end = add_up(cost(params, own), before);
        costs.total = larger(costs.total, before);
        costs.share = share_of(params, costs.total);
        const int64 start = number(params) * costs.share;
        if (pass == 1 && end - cost(params, own) <= start && start < end)
          first = {own, end}, first_index = index;
      }
    }
    return costs;
  }

  // A total of over 31 bits is rounded up first. A 64-bit division here would make the compiler
  // treat the rest of the kernel as divergent.
  static FUNC int64 share_of(const AttentionParams& params, int64 total) {
    const int shift = larger(33 - __clzll(total), 0);
    const unsigned share = ceil_div<unsigned>((total >> shift) + (shift > 0), params.segments);
    return larger<int64>(int64(share) << shift, params.least_share);
  }

  // Adds every thread's cost to `sum`, and returns what it was just after this thread's.
  FUNC int64 add_up(int own_cost, int64& sum) {
    const int warp = threadIdx.x / kWarp, in_warp = warp_prefix_sum(own_cost);
    barrier();
    if (lane() == kWarp - 1) warp_costs[warp] = in_warp;
    barrier();
    int64 own = sum + in_warp;
    UNROLL
    for (int other = 0; other < kWarps; ++other) {
      sum += warp_costs[other];
      if (other < warp) own += warp_costs[other];
    }
    return own;
  }

  // For a warp. It calls `post(work_tile, holder)` for each part of a query tile in the segment,
  // where lane `holder` has the work tile. After the first, a lane takes a query tile.
  template <typename Post>
  FUNC void walk(const AttentionCall& call, Costs costs, Post post) const {
    if (lane() < SplitTile::kPerBlock) splits(call)[lane()].segments = {};
    __syncwarp();
    const int64 start = number(call.params) * costs.share;
    if (start >= costs.total) return;
    PlacedTile own = first;
    if (lane() > 0) own.q_tile.rows = 0;
    UNROLL_BY(1)
    for (int next = first_index + 1;; next += kWarp) {
      post_parts(call, own, costs.share, post);
      const int64 place = __shfl_sync(kAllLanes, own.end, kWarp - 1);
      if (place >= smaller(start + costs.share, costs.total) || next >= call.params.q_tiles) return;
      own.q_tile = q_tile(call, next + lane(), false);
      own.end = place + warp_prefix_sum(cost(call.params, own.q_tile));
    }
  }

  template <typename Post>
  static FUNC void post_parts(const AttentionCall& call, const PlacedTile& own, int64 share,
                              Post post) {
    const int64 start = number(call.params) * share, end = start + share;
    const Span all = own.q_tile.tiles(Config::BN);
    // A segment that has only the overhead has no part, unless that is all that there is.
    const int64 own_start = own.end - larger(all.end - all.first, 1);
    const bool has_part = own.q_tile.rows > 0 && own_start < end;
    const int earlier = larger<int64>(start - own_start, 0),
              later = larger<int64>(own.end - end, 0);
    const bool is_split = earlier || later;
    const AttentionWorkTile work_tile{own.q_tile,          {all.first + earlier, all.end - later},
                                      own.q_tile.seen,     1 + is_split,
                                      number(call.params), int(blockIdx.x % call.params.kv_heads)};
    for (unsigned holders = __ballot_sync(kAllLanes, has_part); holders; holders &= holders - 1)
      post(work_tile, __ffs(holders) - 1);
    if (has_part && is_split)
      splits(call)[!earlier] = {own.q_tile,
                                {int(own_start / share), int((own.end - 1) / share) + 1}};
  }

  static FUNC SplitTile* splits(const AttentionCall& call) {
    return static_cast<SplitTile*>(const_cast<void*>(call.arrays.plan)) +
           SplitTile::kPerBlock * int64(blockIdx.x);
  }
};

}  // namespace glass
