// The last kernel of split-KV attention. It adds the partial results in order, and rounds once.
#pragma once

#include "attention_output.h"
#include "attention_segments.h"

namespace glass {

template <typename Config>
struct AttentionCombine {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  CONST int kTeam = Config::kTeam;

  // kTeam threads compute four neighbouring elements of the result. A block handles one token.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    const unsigned quads = ceil_div(params.value_size, 4), heads = params.kv_heads * params.group;
    const unsigned blocks_per_token = ceil_div<unsigned>(heads * quads, Config::kThreads / kTeam);
    const int token = unsigned(worker.block) / blocks_per_token;
    const unsigned team = unsigned(worker.block) % blocks_per_token * (Config::kThreads / kTeam) +
                          worker.index / kTeam;
    const int column = team % quads * 4, head = smaller(team / quads, heads - 1);

    // The plan was complete before the previous kernel let this one start.
    const Segments segments(call);
    const Group request = call.requests().of_item(token);
    const bool is_bad = call.kv_len(request) == kUnknownLength;
    const int row = token * params.group + head % params.group, kv_head = head / params.group;
    const Span own =
        segments.of(call.index_of(request.index, request.items.first, row, Config::BM));
    GLOBAL const float* records = static_cast<GLOBAL const float*>(arrays.partials) +
                                  segments.record(own.first, Config::BM, row, kv_head);
    const Query query = {token - call.uncounted_tokens(request.index), head};
    GLOBAL typename Config::Out* out =
        static_cast<GLOBAL typename Config::Out*>(call.arrays.output) +
        output_offset(call, request.index, query);

    wait_for_previous_kernel();
    const Partial<Config> combined =
        Partial<Config>::reduce(records, segments.record(1, Config::BM, 0, 0), own.end - own.first,
                                column, worker.index % kWarp);
    if (team >= heads * quads || worker.index % kTeam != 0) return;
    const SoftmaxFinalize<Config> finalize =
        finalize_row<Config>(call, request.index, query, is_bad ? 0 : combined.row_max,
                             is_bad ? not_a_number() : combined.row_sum, column == 0);
    store_output_quad(call, out, finalize, combined.accum, column, params.value_size);
  }
};

}  // namespace glass
