// The plan of attention_segments.h: a running sum of the strips' costs, by one block.
#pragma once

#include "attention_call.h"

namespace glass {

template <typename Config>
struct AttentionPlan {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  CONST int kThreads = Config::kThreads;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    GLOBAL int64* plan = static_cast<GLOBAL int64*>(arrays.output);
    SHARED int64* sums = worker.shared_at<int64>(0);
    if (worker.index == 0) plan[0] = 0;

    int64 before = 0;
    for (int first = 0; first < params.strips; first += kThreads) {
      const int count = smaller(params.strips - first, int(kThreads));
      const bool has_strip = worker.index < count;
      int64 sum = has_strip ? cost(call, first + worker.index) : 0;
      for (int reach = 1;; reach *= 2) {
        barrier();
        sums[worker.index] = sum;
        barrier();
        if (reach >= count) break;
        if (worker.index >= reach) sum += sums[worker.index - reach];
      }
      if (has_strip) plan[first + worker.index + 1] = before + sum;
      before += sums[count - 1];
    }
  }

  // Starting on a strip takes as long as some tiles do.
  static FUNC int cost(THREAD const AttentionCall& call, int strip) {
    const Span tiles = call.strip(strip, Config::BM).tiles(Config::BN);
    return tiles.first < tiles.end ? tiles.end - tiles.first + call.params.strip_overhead : 0;
  }
};

}  // namespace glass
