// Split-K within a cluster, whose blocks each take a part of one tile's K steps. Their sums meet in
// shared memory, several microseconds sooner than stream_k.h's do in scratch.
#pragma once

#include "stream_k.h"

namespace glass {

FUNC TilePart cluster_part(unsigned steps) {
  const unsigned blocks = ptx::cluster_blocks(), rank = blockIdx.x % blocks;
  return {int(blockIdx.x / blocks), {int(rank * steps / blocks), int((rank + 1) * steps / blocks)}};
}

// In shared memory that the block no longer needs. Each block totals the sums of some warps.
template <int kCount, int kWarps>
struct ClusterSums {
  using Vector = Pack<float, 4>;
  // The last of the named barriers.
  CONST int kBarrier = 15;

  Vector sums[kWarps][kCount / 4][kWarp];

  // Called by the kWarps warps of each block, which must all call ptx::cluster_wait before they
  // exit. It says whether this one has got a total.
  FUNC bool add_up(float (&accum)[kCount], int warp) {
    const int blocks = ptx::cluster_blocks(), rank = blockIdx.x % blocks;
    const bool is_owner = warp % blocks == rank;
    ptx::bar_sync<kWarps * kWarp>(kBarrier);
    if (!is_owner) {
      UNROLL
      for (int i = 0; i < kCount; i += 4)
        store_pack(&sums[warp][i / 4][lane()],
                   Vector{{accum[i], accum[i + 1], accum[i + 2], accum[i + 3]}});
    }
    ptx::cluster_sync();
    UNROLL_BY(1)
    for (int other = 0; is_owner && other < blocks; ++other) {
      if (other == rank) continue;
      const Vector* theirs = ptx::mapa(&sums[warp][0][lane()], other);
      UNROLL
      for (int i = 0; i < kCount; i += 4) {
        const Vector vector = load_pack<Vector>(theirs + i / 4 * kWarp);
        UNROLL
        for (int e = 0; e < 4; ++e) accum[i + e] += vector.at[e];
      }
    }
    ptx::cluster_arrive();
    return is_owner;
  }
};

}  // namespace glass
