// The work tiles of wgmma_attention.h, as attention_schedule.h writes them to scratch.
//
// A work tile is a query tile with all its keys, or with a part of them if they are many. It is
// computed once for each KV head. Thin work tiles, such as decodes, are memory-bound, and tall ones
// are compute-bound. Each kind has its own queue, and both queues are served at once.
#pragma once

#include "attention_partial.h"
#include "warp.h"
#include "wgmma.h"

namespace glass {

struct alignas(kVectorBytes) AttentionWorkTile {
  QueryTile q_tile;
  Span tiles;
  // The keys that some query of the request sees. Other slots of the cache may hold NaN.
  Span counted;
  // A query tile in several parts writes partial results. `record` is the index of this part's.
  int parts, record;
  int kv_head;

  FUNC bool is_end() const { return q_tile.rows <= 0; }
  FUNC bool is_thin() const { return q_tile.rows <= kWgmmaM; }
  FUNC int length() const { return tiles.end - tiles.first; }
};

// With all its keys. `reports` is as for `AttentionCall::q_tile`.
template <typename Config>
FUNC AttentionWorkTile whole_q_tile(const AttentionCall& call, int index, bool reports) {
  const Group request = call.request_of_tile(index, Config::BM);
  const QueryTile q_tile = call.masked_q_tile<Config>(index, request, reports);
  if (q_tile.rows <= 0) return {};
  const int uncounted = call.uncounted_tokens(request.index);
  const int kv_len = q_tile.lag + request.items.end - uncounted;
  const Span first_seen = call.keys_seen(q_tile.lag + request.items.first - uncounted, kv_len);
  return {q_tile, q_tile.tiles(Config::BN), {first_seen.first, kv_len}};
}

// Steps through a work tile's KV tiles, past those that a mask hides. The first and the last are
// never passed over, so a work tile that has KV tiles always computes some. For a whole warp.
template <typename Config>
struct KvTiles {
  const Masking* map;
  int end;

  FUNC KvTiles(const AttentionCall& call, const AttentionWorkTile& work_tile)
      : map(Config::has_mask ? call.summary_of(work_tile.q_tile, Config::BM).tile_map() : nullptr),
        end(uniform(work_tile.tiles.end)) {}

  FUNC int after(int tile) const {
    ++tile;
    if constexpr (Config::has_mask) {
      while (tile < end - 1 && map[tile] == Masking::hidden) ++tile;
      return uniform(tile);
    }
    return tile;
  }
};

struct Schedule {
  // A ticket numbers a pair (work tile, KV head). The head varies fastest.
  struct Queue {
    int first_work_tile, tickets, next_ticket;
  };

  struct alignas(sizeof(AttentionWorkTile)) Header {
    // The queue of tall work tiles, and that of thin ones.
    Queue queues[2];
    // The share of all work that is thin, and the number of query tiles that are in parts.
    float thin_share;
    int splits;
  };

  const AttentionParams& params;
  Header* header;

  FUNC explicit Schedule(const AttentionCall& call)
      : params(call.params), header(static_cast<Header*>(const_cast<void*>(call.arrays.plan))) {}

  // Three arrays follow the header: all query tiles, those that are split, and the queued work
  // tiles.
  FUNC AttentionWorkTile* q_tiles() const {
    return reinterpret_cast<AttentionWorkTile*>(header + 1);
  }
  FUNC AttentionWorkTile* splits() const { return q_tiles() + params.q_tiles; }
  FUNC AttentionWorkTile* work_tiles() const { return splits() + params.segments; }

  // The blocks divide between the two queues in proportion to their work. A block moves to the
  // other queue when its own is empty.
  FUNC AttentionWorkTile take_either() const {
    // Multiples of the golden ratio spread the blocks that prefer thin work evenly over the SMs.
    const bool prefers_thin = blockIdx.x * 0x9e3779b9u * 0x1p-32f < header->thin_share;
    const AttentionWorkTile work_tile = take(prefers_thin);
    return work_tile.is_end() ? take(!prefers_thin) : work_tile;
  }

  // Called by a whole warp. If that queue is empty, the result `is_end`.
  FUNC AttentionWorkTile take(bool thin) const {
    Queue& queue = header->queues[thin];
    const int first_work_tile = queue.first_work_tile, tickets = queue.tickets;
    const int ticket = uniform(lane() == 0 ? atomicAdd(&queue.next_ticket, 1) : 0);
    if (ticket >= tickets) return {};
    AttentionWorkTile work_tile =
        work_tiles()[first_work_tile + unsigned(ticket) / params.kv_heads];
    work_tile.kv_head = unsigned(ticket) % params.kv_heads;
    return work_tile;
  }
};

// Where a row's PartialRecord starts, in floats.
template <typename Config>
FUNC int64 partial_offset(const AttentionParams& params, int record, int kv_head, int row) {
  return ((int64(record) * params.kv_heads + kv_head) * Config::BM + row) *
         PartialRecord::size(Config::kValueSize);
}

}  // namespace glass
