// Split-KV attention by a plan. A block computes one segment (see attention_segments.h) for one KV
// head.
#pragma once

#include "attention_keys.h"
#include "attention_segments.h"

namespace glass {

template <typename Config>
struct Attention3D {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int segment = int(worker.block) / params.kv_heads;
    const int kv_head = int(worker.block) % params.kv_heads;

    for (SegmentWalk walk(call, segment); walk.has_next();) {
      const SegmentWalk::Part part = walk.next(Config::BN);
      OnlineSoftmax<Config> softmax(worker.index);
      const AttentionKeys<Config> keys{worker, call, part.q_tile, kv_head};
      keys.run(part.tiles, softmax, arrays.output);
      PartialRecord::store_rows(call, arrays.output, segment, part.q_tile, kv_head, softmax);
    }
  }
};

}  // namespace glass
