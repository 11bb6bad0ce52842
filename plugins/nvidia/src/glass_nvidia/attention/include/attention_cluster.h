// Split-KV attention in one launch. The blocks that split a query tile's keys form a cluster, and
// pass their partial results through each other's shared memory.
#pragma once

#include "attention_output.h"
#include "attention_split.h"
#include "hopper_ptx.h"

namespace glass {

template <typename Config>
struct AttentionCluster {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Softmax = OnlineSoftmax<Config>;
  CONST int kRecord = PartialRecord::size(Config::kValueSize);
  CONST int kQuads = ceil_div(Config::kValueSize, 4);

  // The rows are dealt out to the blocks in turn. Each row's records lie together.
  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    const AttentionCall call{arrays, params};
    wait_for_previous_kernel();
    const SplitBlock<Config> block(worker, call);
    const QueryTile& q_tile = block.q_tile;
    if (q_tile.rows <= 0) return;
    Softmax softmax(worker.index);
    AttentionKeys<Config>{worker, call, q_tile, block.kv_head}.run(block.tiles(params), softmax,
                                                                   nullptr);
    // The records take the place of each block's tiles.
    ptx::cluster_sync();

    const unsigned blocks = params.segments;
    float* records = worker.shared_at<float>(0);
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) {
      const unsigned row = softmax.accum.row(i), owner = row % blocks;
      float* record = ptx::mapa(records + (row - owner + block.segment) * kRecord, owner);
      if (row < q_tile.rows) PartialRecord::store(record, softmax, i);
    }
    ptx::cluster_sync();

    for (unsigned item = worker.index;; item += Config::kThreads) {
      const int first = item / kQuads * blocks, row = first + block.segment;
      if (row >= q_tile.rows) return;
      const int column = item % kQuads * 4;
      store_partial(
          call, q_tile, block.kv_head, row, column,
          Partial<Config>::reduce(records + first * kRecord, kRecord, blocks, {column}, 0));
    }
  }
};

}  // namespace glass
