// Attention with one block for each query tile and KV head, over all the keys that the query tile
// sees.
#pragma once

#include "attention_keys.h"
#include "attention_output.h"

namespace glass {

template <typename Config, typename Loop = DefaultMainloop<Config>>
struct Attention2D {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Softmax = OnlineSoftmax<Config>;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    wait_for_previous_kernel();
    call.prefetch_lengths(worker.index);
    call.prefetch_pages(unsigned(worker.block) * Config::kThreads + worker.index);
    const int kv_head = unsigned(worker.block) % unsigned(params.kv_heads);
    const int index =
        call.index_in_place(unsigned(worker.block) / unsigned(params.kv_heads), Config::BM);
    const Group request = call.request_of_tile(index, Config::BM);
    const QueryTile q_tile = call.masked_q_tile<Config>(index, request, worker.index == 0);
    if (q_tile.rows <= 0) return;

    // Found before the accumulators exist, or the largest tile spills registers on sm_100.
    const Span tiles = q_tile.tiles(Config::BN);
    Softmax softmax(worker.index);
    const AttentionKeys<Config, Loop> keys{worker, call, q_tile, kv_head};
    keys.run(tiles, softmax, arrays.partials);
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) {
      if (softmax.accum.row(i) < q_tile.rows) store_output_row(call, q_tile, kv_head, softmax, i);
    }
  }
};

}  // namespace glass
