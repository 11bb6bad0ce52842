// Adds the partial results of the query tiles that wgmma_attention.h split. Most calls have none.
#pragma once

#include "attention_output.h"
#include "attention_work.h"

namespace glass {

template <typename Config>
struct AttentionMerge {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  CONST int kQuads = ceil_div(Config::kValueSize, 4);

  // A thread takes four elements at a time. The row varies slowest, so that decodes, which have few
  // rows, still spread over all SMs.
  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    const AttentionCall call{arrays, params};
    const Schedule schedule(call);
    wait_for_previous_kernel();
    const unsigned heads = schedule.header->splits * params.kv_heads;
    for (unsigned item = blockIdx.x * Config::kThreads + worker.index;
         item < Config::BM * heads * kQuads; item += gridDim.x * Config::kThreads) {
      const unsigned row = item / kQuads / heads, head = item / kQuads % heads;
      const AttentionWorkTile work_tile = schedule.splits()[head / params.kv_heads];
      if (row < work_tile.q_tile.rows)
        merge(call, work_tile, head % params.kv_heads, row, item % kQuads * 4);
    }
  }

  static FUNC void merge(const AttentionCall& call, const AttentionWorkTile& work_tile, int kv_head,
                         int row, int column) {
    const Params& params = call.params;
    const float* records = static_cast<const float*>(call.arrays.partials) +
                           partial_offset<Config>(params, work_tile.record, kv_head, row);
    const auto whole = Partial<Config>::reduce(records, partial_offset<Config>(params, 1, 0, 0),
                                               work_tile.parts, {column}, 0);
    store_partial(call, work_tile.q_tile, kv_head, row, column, whole);
  }
};

}  // namespace glass
