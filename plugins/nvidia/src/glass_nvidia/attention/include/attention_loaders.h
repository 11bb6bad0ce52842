// The warps that bring a work tile's queries, keys and values to shared memory.
//
// A loader of K or V has `load(ring, work_tile, before_last)`, which fills a stage with each KV
// tile and calls `before_last` ahead of the last. The keys of a bad page become NaN, which reaches
// the result and the log-sum-exp of every row that sees one. A value that no row sees may be NaN,
// and 0 * NaN is NaN, so it becomes zero.
#pragma once

#include "gather_loader.h"
#include "scheduler_pipeline.h"
#include "tma_loader.h"

namespace glass {

// Q is loaded with cp.async, since for some head ratios a query tile is not a TMA box. The warp
// does not wait for the copies, so a consumer must call fence_proxy_async once it has taken them.
template <typename Config, bool kZeros = false, typename Ring>
FUNC void load_queries(Ring& ring, const AttentionCall& call, const AttentionWorkTile& work_tile) {
  using Rows = RowCopy<typename Config::In, Config::kHeadSize, Config::kWidth>;
  const QueryTile& q_tile = work_tile.q_tile;
  auto& tile = ring.acquire();
  // Rows past the query tile's end repeat its last row, up to a whole warpgroup's 64. With kZeros
  // they are zeros, since many blocks that each read one row many times would queue for it in L2.
  UNROLL_BY(1)
  for (int top = 0; top < round_up(q_tile.rows, kWgmmaM); top += kWarp) {
    const Query query = call.query(q_tile, work_tile.kv_head, top + Rows::own_row());
    const int vector = Rows::vector_of(call.params.q, q_tile.request, query.token, query.head);
    const bool is_zero = kZeros && top + Rows::own_row() >= q_tile.rows;
    Rows::template start<kZeros>(tile, top, call.arrays.q, is_zero ? kNoVector : vector);
  }
  ptx::cp_async_mbarrier_arrive(ring.full());
}

// The whole task of a warp that loads only Q. `shared` has its stages and the scheduler pipeline.
template <typename Config, bool kZeros = false, typename Shared>
FUNC void produce_queries(Shared& shared, const AttentionCall& call) {
  auto ring = pipeline_producer(shared.queries, shared.of_queries);
  for_each_work_tile(shared.scheduler_pipeline, [&](const AttentionWorkTile& work_tile) {
    if (work_tile.length() > 0) load_queries<Config, kZeros>(ring, call, work_tile);
  });
  // A warp must not exit with copies in flight.
  copy_commit();
  copy_wait<0>();
}

template <typename Config, int kSize, int kWidth, Holds kHolds>
using CacheLoader = Either<Config::is_gathered, GatherLoader<Config, kSize, kWidth, kHolds>,
                           TmaLoader<Config, kWidth, kHolds>>;

}  // namespace glass
