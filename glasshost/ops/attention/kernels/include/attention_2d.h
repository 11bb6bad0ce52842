// Attention with one block for each query tile and KV head, over all the keys that the query tile
// sees.
#pragma once

#include "attention_mainloop.h"
#include "attention_output.h"

namespace glass {

template <typename Config, typename Loop = AttentionMainloop<Config>>
struct Attention2D {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Softmax = OnlineSoftmax<Config>;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    const int kv_head = unsigned(worker.block) % unsigned(params.kv_heads);
    // A causal request's last query tiles are its longest, so they start first.
    const int index = params.q_tiles - 1 - unsigned(worker.block) / unsigned(params.kv_heads);
    const Group request = call.requests().of_m_tile(index, Config::BM);
    const QueryTile q_tile = call.masked_q_tile<Config>(index, request, worker.index == 0);
    if (q_tile.rows <= 0) return;

    Softmax softmax(worker.index);
    const Span tiles = q_tile.tiles(Config::BN);
    if (tiles.first < tiles.end) {
      Loop::run(worker, call, q_tile, kv_head, tiles, softmax);
    } else if (q_tile.is_bad) {
      softmax.set_to_nan();
    }
    softmax.finish();
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) {
      if (softmax.accum.row(i) < q_tile.rows) store_output_row(call, q_tile, kv_head, softmax, i);
    }
  }
};

}  // namespace glass
