// For a few pairs, all that moe_sort.h and moe_gather.h do. A block has one pair, whose place is
// the number of pairs that go before it. Further blocks count those before each expert.
#pragma once

#include "expert_ids.h"
#include "token_row.h"

namespace glass {

template <typename Config>
struct MoeRank {
  // launches.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;

  // How many pairs have an earlier expert, or have this one and come before `pair`.
  static FUNC int rank(SHARED const int* experts, int pairs, int expert, int pair) {
    int before = 0;
    for (int i = 0; i < pairs; ++i) before += experts[i] < expert + (i < pair);
    return before;
  }

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const int pairs = int(params.ids.pairs), pair = int(worker.block);
    SHARED int* experts = worker.shared_at<int>(0);
    if (worker.index < pairs)
      experts[worker.index] = params.ids.expert_of(arrays.ids, worker.index);
    barrier();
    if (pair >= pairs) {
      const int expert = (pair - pairs) * Config::kThreads + worker.index;
      if (expert <= params.ids.experts)
        static_cast<GLOBAL int*>(arrays.offsets)[expert] = rank(experts, pairs, expert, 0);
      return;
    }
    const int place = rank(experts, pairs, experts[pair], pair);
    if (worker.index == 0) static_cast<GLOBAL int*>(arrays.places)[pair] = place;
    copy_token<Config>(worker, arrays, params, params.ids.token_of(pair), place);
  }
};

}  // namespace glass
