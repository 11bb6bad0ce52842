// One block turns the real lengths into the queues of attention_work.h, longest work tiles first.
//
// Work tiles of similar length may be queued in any order, so the indices of their records may
// differ from run to run. The order of the additions does not depend on that.
#pragma once

#include "attention_work.h"
#include "cache_copy.h"

namespace glass {

template <typename Config>
struct AttentionSchedule {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  // Work tiles are sorted only into classes, two for each doubling of their length. Within a class,
  // a request's query tiles stay together, and so share its keys in L2.
  // Up to kShort KV tiles, that gains more than sorting would.
  CONST int kClasses = kWarp, kClassBits = 1, kShort = 4;

  struct Tallies {
    ptx::uint64 tall_tiles, thin_tiles;
    // Each class's count, and later its next free place: for tall work tiles, and for thin ones.
    int places[2][kClasses];
    int records, splits;
  };
  static_assert(sizeof(Tallies) <= Config::kSharedBytes &&
                    sizeof(AttentionWorkTile) == Config::kWorkTileBytes,
                "the host reserves room for these");

  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const AttentionCall call{arrays, params};
    const Schedule schedule(call);
    call.prefetch_lengths(worker.index);
    Tallies& tallies = *worker.shared_at<Tallies>(0);
    if (worker.index < sizeof(Tallies) / sizeof(int)) worker.shared_at<int>(0)[worker.index] = 0;
    barrier();

    int64 tall = 0, thin = 0;
    for (int i = worker.index; i < params.q_tiles; i += Config::kThreads) {
      const AttentionWorkTile work_tile = schedule.q_tiles()[i] =
          own_q_tile(call, params.q_tiles - 1 - i);
      (work_tile.is_thin() ? thin : tall) += work_tile.length();
    }
    add_as_warp(tallies.tall_tiles, tall);
    add_as_warp(tallies.thin_tiles, thin);
    barrier();

    // No part is shorter than this, so there are at most `segments` records.
    const int64 tiles = tallies.tall_tiles + tallies.thin_tiles;
    const int64 share =
        params.segments ? larger<int64>(ceil_div<int64>(tiles, params.segments), Config::kLeastPart)
                        : tiles + 1;
    const auto for_own_tiles = [&](auto visit) {
      for (int i = worker.index; i < params.q_tiles; i += Config::kThreads) {
        AttentionWorkTile work_tile = schedule.q_tiles()[i];
        work_tile.parts = work_tile.length() < 2 * share ? 1 : work_tile.length() / int(share);
        if (!work_tile.is_end())
          visit(work_tile, tallies.places[work_tile.is_thin()][class_of(work_tile)]);
      }
      barrier();
    };
    for_own_tiles(
        [](const AttentionWorkTile& work_tile, int& count) { atomicAdd(&count, work_tile.parts); });
    if (worker.index < kWarp) lay_out_queues(schedule, tallies);
    barrier();
    for_own_tiles([&](AttentionWorkTile work_tile, int& place) {
      if (work_tile.parts > 1) {
        work_tile.record = atomicAdd(&tallies.records, work_tile.parts);
        schedule.splits()[atomicAdd(&tallies.splits, 1)] = work_tile;
      }
      cut(work_tile, schedule.work_tiles() + atomicAdd(&place, work_tile.parts));
    });
    if (worker.index == 0) {
      schedule.header->thin_share = float(tallies.thin_tiles) / float(tiles + 1);
      schedule.header->splits = tallies.splits;
    }
  }

  // Where some requests are copied, one launch queues those, and another the rest.
  static FUNC AttentionWorkTile own_q_tile(const AttentionCall& call, int index) {
    const AttentionWorkTile work_tile = whole_q_tile<Config>(call, index, true);
    if constexpr (Config::has_copy) {
      const Groups requests = call.requests();
      const int request = work_tile.q_tile.request;
      const bool is_copied =
          !work_tile.is_end() && !work_tile.q_tile.is_bad &&
          CacheCopy<Config>::has(call.params,
                                 {requests.start(request), requests.start(request + 1)},
                                 work_tile.counted.end);
      if (is_copied != Config::reads_copy) return {};
    }
    return work_tile;
  }

  // A 64-bit atomic in shared memory is a compare-and-swap loop, which is slow under contention. So
  // the warp adds its values first.
  static FUNC void add_as_warp(ptx::uint64& sum, int64 own) {
    const ptx::uint64 warps = warp_prefix_sum(own);
    if (lane() == kWarp - 1 && warps > 0) atomicAdd(&sum, warps);
  }

  static FUNC int class_of(const AttentionWorkTile& work_tile) {
    const float length = larger(work_tile.length() / work_tile.parts, kShort) + 1;
    const int magnitude = (bit_cast<int>(length) - bit_cast<int>(1.0f)) >> (23 - kClassBits);
    return larger(kClasses - 1 - magnitude, 0);
  }

  // Called by one warp. It replaces each class's count with the index of its first work tile.
  static FUNC void lay_out_queues(const Schedule& schedule, Tallies& tallies) {
    for (int thin = 0, first = 0; thin < 2; ++thin) {
      const int count = tallies.places[thin][lane()], end = warp_prefix_sum(count);
      const int work_tiles = __shfl_sync(kAllLanes, end, kWarp - 1);
      tallies.places[thin][lane()] = first + end - count;
      if (lane() == 0)
        schedule.header->queues[thin] = {first, work_tiles * schedule.params.kv_heads, 0};
      first += work_tiles;
    }
  }

  static FUNC void cut(AttentionWorkTile work_tile, AttentionWorkTile* parts) {
    const int least = work_tile.length() / work_tile.parts,
              longer = work_tile.length() % work_tile.parts;
    work_tile.tiles.end = work_tile.tiles.first;
    for (int part = 0; part < work_tile.parts; ++part, ++work_tile.record) {
      work_tile.tiles = {work_tile.tiles.end, work_tile.tiles.end + least + (part < longer)};
      parts[part] = work_tile;
    }
  }
};

}  // namespace glass
