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

  // kTeam threads compute kQuads times four neighbouring elements of the result. A block handles
  // one token.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    const unsigned per_head = ceil_div(params.value_size, 4 * Config::kQuads);
    const unsigned heads = params.kv_heads * params.group;
    const unsigned blocks_per_token =
        ceil_div<unsigned>(heads * per_head, Config::kThreads / kTeam);
    const int token = unsigned(worker.block) / blocks_per_token;
    const unsigned team = unsigned(worker.block) % blocks_per_token * (Config::kThreads / kTeam) +
                          worker.index / kTeam;
    const int head = smaller(team / per_head, heads - 1);

    const Group request = call.request_of_token(token);
    const bool is_bad = call.kv_len(request) == kUnknownLength;
    const int kv_head = params.by_group.quotient(head);
    const int row = (token - kv_head) * params.group + head;
    // The plan was complete before the previous kernel let this one start.
    const Span own =
        Config::has_plan
            ? Segments(call).of(call.index_of(request.index, request.items.first, row, Config::BM))
            : Span{0, params.segments};
    GLOBAL const float* records = static_cast<GLOBAL const float*>(arrays.partials) +
                                  PartialRecord::offset(params, own.first, row, kv_head);
    const Query query = {token - call.uncounted_tokens(request.index), head};
    GLOBAL typename Config::Out* out =
        static_cast<GLOBAL typename Config::Out*>(call.arrays.output) +
        output_offset(call, request.index, query);

    // A quad past the row's end repeats the last, and is not stored.
    const int first = team % per_head * 4, step = per_head * 4;
    int columns[Config::kQuads];
    UNROLL
    for (int i = 0; i < Config::kQuads; ++i)
      columns[i] = smaller(first + i * step, (params.value_size - 1) / 4 * 4);

    wait_for_previous_kernel();
    const Partial<Config> sum =
        Partial<Config>::reduce(records, PartialRecord::offset(params, 1, 0, 0),
                                own.end - own.first, columns, worker.index % kWarp);
    if (team >= heads * per_head || worker.index % kTeam != 0) return;
    const SoftmaxFinalize<Config> finalize =
        finalize_row<Config>(call, request.index, query, is_bad ? 0 : sum.row_max,
                             is_bad ? not_a_number() : sum.row_sum, first == 0);
    UNROLL
    for (int i = 0; i < Config::kQuads; ++i)
      store_output_quad(call, out, finalize, sum.accum[i], first + i * step, params.value_size);
  }
};

}  // namespace glass
