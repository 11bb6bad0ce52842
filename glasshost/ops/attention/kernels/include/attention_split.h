// Split-KV attention with no plan: every query tile's keys are divided among as many blocks. That
// saves a launch, where the requests are too few or too short to need balancing. It is also the way
// to split under batch invariance.
#pragma once

#include "attention_keys.h"

namespace glass {

// The query tile, the KV head and the KV tiles of one block.
template <typename Config>
struct SplitBlock {
  int segment, kv_head;
  QueryTile q_tile;

  FUNC SplitBlock(Worker worker, THREAD const AttentionCall& call) THREAD {
    THREAD const AttentionParams& params = call.params;
    call.prefetch_lengths(worker.index);
    call.prefetch_pages(unsigned(worker.block) * Config::kThreads + worker.index);
    const unsigned pair = unsigned(worker.block) / unsigned(params.segments);
    segment = unsigned(worker.block) % unsigned(params.segments);
    kv_head = pair % unsigned(params.kv_heads);
    const int index = call.index_in_place(pair / unsigned(params.kv_heads), Config::BM);
    const Group request = call.request_of_tile(index, Config::BM);
    q_tile = call.masked_q_tile<Config>(index, request, worker.index == 0 && segment == 0);
  }

  // Under batch invariance a block takes one split, and the first also those that no block is left
  // for, since only the earliest splits can be added up in advance.
  FUNC Span tiles(THREAD const AttentionParams& params) const THREAD {
    const Span all = q_tile.tiles(Config::BN);
    if (!Config::is_batch_invariant) {
      const int least = unsigned(all.end - all.first) / params.segments;
      const int longer = all.end - all.first - least * params.segments;
      const int first = all.first + segment * least + smaller(segment, longer);
      return {first, first + least + (segment < longer)};
    }
    const int length = params.split_tiles;
    const int split =
        segment + larger(all.first / length, ceil_div(all.end, length) - params.segments);
    const int first = segment == 0 ? all.first : split * length;
    return {first, larger(first, smaller((split + 1) * length, all.end))};
  }
};

template <typename Config>
struct AttentionSplit {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    wait_for_previous_kernel();
    let_next_kernel_start();
    const SplitBlock<Config> block(worker, call);
    if (block.q_tile.rows <= 0) return;
    OnlineSoftmax<Config> softmax(worker.index);
    const AttentionKeys<Config> keys{worker, call, block.q_tile, block.kv_head};
    keys.run(block.tiles(params), softmax, arrays.output);
    PartialRecord::store_rows(call, arrays.output, block.segment, block.q_tile, block.kv_head,
                              softmax);
  }
};

}  // namespace glass
