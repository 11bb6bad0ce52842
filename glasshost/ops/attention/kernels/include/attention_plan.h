// Writes the plan of attention_segments.h, which is a prefix sum of the query tiles' costs. It runs
// as one block.
#pragma once

#include "attention_segments.h"
#include "prefix_sum.h"

namespace glass {

template <typename Config>
struct AttentionPlan {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  CONST int kThreads = Config::kThreads;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    let_next_kernel_start();
    GLOBAL PlanEntry* plan = static_cast<GLOBAL PlanEntry*>(arrays.output);
    SHARED int64* sums = worker.shared_at<int64>(0);
    if (worker.index == 0) plan[0].place = 0;
    call.prefetch_lengths(worker.index);

    int64 before = 0;
    for (int first = 0; first < params.q_tiles; first += kThreads) {
      const int count = smaller(params.q_tiles - first, int(kThreads));
      const int q_tile = first + worker.index;
      int64 sum = 0;
      if (q_tile < params.q_tiles) {
        const QueryTile own =
            call.masked_q_tile<Config>(q_tile, call.request_of_tile(q_tile, Config::BM), true);
        store_plan_entry(plan + q_tile, own);
        sum = cost(own.tiles(Config::BN), params);
      }
      sum = prefix_sum(worker.index, count, sum, sums);
      if (q_tile < params.q_tiles) plan[q_tile + 1].place = before + sum;
      before += sums[count - 1];
    }
  }

  // In KV tiles, including a fixed overhead for starting a query tile.
  static FUNC int cost(Span tiles, THREAD const Params& params) {
    return tiles.first < tiles.end ? tiles.end - tiles.first + params.q_tile_overhead : 0;
  }
};

}  // namespace glass
