// A consumer warpgroup's part of an attention work tile: the mainloop and the store of 64 rows.
#pragma once

#include "attention_result.h"
#include "wgmma_attention_mainloop.h"

namespace glass {

template <typename BlockConfig>
struct AttentionConsumer {
  // The kit's softmax is configured as if the consumer warps were the whole block.
  struct Config : BlockConfig {
    CONST int kThreads = BlockConfig::BM / kWgmmaM * kWarpgroupThreads;
  };
  using Softmax = OnlineSoftmax<Config>;
  using Pipes = ConsumerPipelines<Config>;

  const AttentionCall& call;
  Pipes pipes;

  FUNC void run(const AttentionWorkTile& work_tile) {
    const int rows = uniform(work_tile.q_tile.rows), length = uniform(work_tile.length());
    const int first = uniform(work_tile.tiles.first);
    Softmax softmax(pipes.thread_id());
    if (length > 0 && pipes.first_row() < rows) {
      WgmmaAttentionMainloop<Config> mainloop{
          pipes, softmax, {call, work_tile.q_tile, work_tile.kv_head}};
      mainloop.run(first, {call, work_tile});
    } else if (length > 0) {
      pipes.skip(first, {call, work_tile});
    } else if (work_tile.q_tile.is_bad) {
      softmax.set_to_nan();
    }
    if (pipes.warp * (kWgmmaM / kWarpgroupWarps) >= rows) return;
    softmax.finish();
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) store_row(work_tile, softmax, i);
  }

  FUNC void store_row(const AttentionWorkTile& work_tile, Softmax& softmax, int i) const {
    const int row = softmax.accum.row(i);
    if (Config::has_queues && uniform(work_tile.parts) > 1) {
      float* record = static_cast<float*>(const_cast<void*>(call.arrays.partials)) +
                      partial_offset<Config>(call.params, work_tile.record, work_tile.kv_head, row);
      if (row < work_tile.q_tile.rows) PartialRecord::store(record, softmax, i);
    } else {
      store_result_row(call, work_tile, softmax, i);
    }
  }
};

}  // namespace glass
