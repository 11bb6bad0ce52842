// Stream-K for the last wave. Its tiles' K steps are shared out evenly among all blocks, and the
// block that has a tile's last step adds the others' partial sums.
#pragma once

#include "search.h"
#include "warp.h"

namespace glass {

// Some K steps of one tile. The blocks from `first_peer` up to this one have its earlier steps.
struct TilePart {
  int tile;
  Span steps;
  int first_peer;

  FUNC bool is_empty() const { return steps.first >= steps.end; }
};

// A block first computes the part that another must wait for, then its whole tiles, and last the
// part that waits. It waits only for blocks with lower numbers, which the device starts earlier.
struct StreamK {
  unsigned steps, waves, first, end, share;

  // A block takes at least `least_share` steps, and tiles are split only if that saves
  // `split_cost`.
  FUNC StreamK(unsigned tiles, unsigned tile_steps, unsigned least_share, unsigned split_cost)
      : steps(tile_steps), waves(tiles / gridDim.x) {
    const unsigned last_wave = tiles % gridDim.x * steps;
    share = larger(ceil_div(last_wave, gridDim.x), least_share);
    if (share + split_cost > steps) share = steps;
    first = smaller(blockIdx.x * share, last_wave);
    end = smaller(first + share, last_wave);
  }

  // Some may be empty.
  FUNC int parts() const { return waves + 2; }

  FUNC TilePart part(unsigned i) const {
    const int own = blockIdx.x;
    if (0 < i && i <= waves) return {int((i - 1) * gridDim.x) + own, {0, int(steps)}, own};
    const unsigned tile = (i == 0 ? end : first) / steps, start = tile * steps;
    const bool is_present = i == 0 || end >= start + steps;
    const Span taken{int(larger(first, start) - start), int(smaller(end - start, steps))};
    return {int(waves * gridDim.x + tile), is_present ? taken : Span{}, int(start / share)};
  }
};

// One warp's partial sums in scratch. Each block has a record for each of its kWarps consumers.
template <int kCount, int kWarps>
struct PartialSums {
  CONST int kVectors = kCount / 4;

  struct alignas(128) Record {
    float4 sums[kVectors][kWarp];
    ptx::uint64 flag;

    // Scratch is not cleared, which would take a launch. So a set flag holds 64 bits that nothing
    // else writes to that address, and its reader resets it.
    FUNC ptx::uint64 ready() const {
      return 0x9e3779b97f4a7c15 ^ reinterpret_cast<ptx::uint64>(&flag);
    }
  };

  void* scratch;
  int warp;

  FUNC Record& of(int block) const { return static_cast<Record*>(scratch)[block * kWarps + warp]; }

  FUNC void publish(const float (&accum)[kCount]) const {
    Record& record = of(blockIdx.x);
    UNROLL
    for (int i = 0; i < kCount; i += 4)
      __stcg(&record.sums[i / 4][lane()], {accum[i], accum[i + 1], accum[i + 2], accum[i + 3]});
    __syncwarp();
    if (lane() == 0) ptx::st_release_gpu(&record.flag, record.ready());
  }

  // They are added in the blocks' order, so a repeated call gives the same bits.
  FUNC void add_to(float (&accum)[kCount], int first_peer) const {
    const int end = blockIdx.x;
    // The loops are uniform, or the compiler would treat the whole consumer as divergent.
    UNROLL_BY(1)
    for (int first = first_peer; first < end; first += kWarp) {
      Record& record = of(smaller(first + lane(), end - 1));
      while (__any_sync(kAllLanes, ptx::ld_acquire_gpu(&record.flag) != record.ready())) continue;
      record.flag = 0;
    }
    __syncwarp();
    // Several small records are in flight together.
    constexpr int kPeers = smaller(larger(16 / kVectors, 1), 4);
    UNROLL_BY(1)
    for (int peer = first_peer; peer < end; peer += kPeers) {
      UNROLL
      for (int i = 0; i < kPeers * kVectors; ++i) {
        const int own = peer + i / kVectors;
        const float4 sums = __ldcg(&of(smaller(own, end - 1)).sums[i % kVectors][lane()]);
        const float values[] = {sums.x, sums.y, sums.z, sums.w};
        UNROLL
        for (int e = 0; e < 4; ++e)
          accum[i % kVectors * 4 + e] += i < kVectors || own < end ? values[e] : 0.0f;
      }
    }
  }
};

}  // namespace glass
