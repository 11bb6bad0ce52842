// The final store of a query row, which every attention kernel that writes the result goes through.
#pragma once

#include "attention_partial.h"
#include "elementary.h"

namespace glass {

FUNC void store_lse(GLOBAL void* lse, int64 offset, float value) {
  static_cast<GLOBAL float*>(lse)[offset] = value;
}

// An array that is absent is read-only, since Metal has no null output.
FUNC void store_lse(GLOBAL const void*, int64, float) {}

// Every thread that stores columns of a row calls this once, with the row's final statistics. One
// of them `is_first`, and stores the row's log-sum-exp.
template <typename Config>
FUNC SoftmaxFinalize<Config> finalize_row(THREAD const AttentionCall& call, int request,
                                          Query query, float row_max, float row_sum,
                                          bool is_first) {
  using Finalize = SoftmaxFinalize<Config>;
  const Finalize finalize(call, query.head, row_max, row_sum);
  if (Config::has_lse && is_first) {
    store_lse(
        call.arrays.lse, call.offset(call.params.lse, request, query),
        math::fma(finalize.largest, 1 / Finalize::kUnit, elementary::log(finalize.denominator)));
  }
  return finalize;
}

// Where a row starts in the result. It is an offset, since a helper that returns the pointer
// changes how NVRTC compiles the mainloop of Hopper's kernel.
FUNC int64 output_offset(THREAD const AttentionCall& call, int request, Query query) {
  return call.offset(call.params.out, request, query);
}

// Stores four columns of the row at `out`, from `column` on, but none from `end` on.
template <typename Config>
FUNC void store_output_quad(THREAD const AttentionCall& call, GLOBAL typename Config::Out* out,
                            THREAD const SoftmaxFinalize<Config>& finalize,
                            THREAD const Pack<float, 4>& accum, int column, int end) {
  using Out = typename Config::Out;
  constexpr int kSize = smaller(int(Config::kOutRun), 4);
  const int64 step = Config::kOutRun > 1 ? 1 : call.params.out.element;
  UNROLL
  for (int first = 0; first < 4; first += kSize) {
    Pack<Out, kSize> results;
    UNROLL
    for (int e = 0; e < kSize; ++e)
      results.at[e] = static_cast<Out>(finalize.result(accum.at[first + e]));
    if (column + first < end) store_pack(out + (column + first) * step, results);
  }
}

// The same for a row of a query tile, from the sum of all its partial results.
template <typename Config>
FUNC void store_partial(THREAD const AttentionCall& call, THREAD const QueryTile& q_tile,
                        int kv_head, int row, int column, THREAD const Partial<Config>& whole) {
  const Query query = call.query(q_tile, kv_head, row);
  const SoftmaxFinalize<Config> finalize =
      finalize_row<Config>(call, q_tile.request, query, whole.row_max, whole.row_sum, column == 0);
  GLOBAL typename Config::Out* out = static_cast<GLOBAL typename Config::Out*>(call.arrays.output);
  store_output_quad(call, out + output_offset(call, q_tile.request, query), finalize,
                    whole.accum[0], column, Config::kValueSize);
}

// Stores this lane's columns of its row i, straight from the softmax's accumulators.
template <typename Config>
FUNC void store_output_row(THREAD const AttentionCall& call, THREAD const QueryTile& q_tile,
                           int kv_head, THREAD OnlineSoftmax<Config>& softmax, int i) {
  using Out = typename Config::Out;
  using Accum = typename OnlineSoftmax<Config>::Accum;
  constexpr int kSize = smaller(int(Config::kOutRun), int(Accum::kRun));
  const Query query = call.query(q_tile, kv_head, softmax.accum.row(i));
  const SoftmaxFinalize<Config> finalize =
      finalize_row<Config>(call, q_tile.request, query, softmax.row_max[i], softmax.row_sum[i],
                           softmax.accum.column(0) == 0);
  const int64 step = Config::kOutRun > 1 ? 1 : call.params.out.element;
  GLOBAL Out* out =
      static_cast<GLOBAL Out*>(call.arrays.output) + output_offset(call, q_tile.request, query);
  UNROLL
  for (int j = 0; j < Accum::kColumns; j += kSize) {
    Pack<Out, kSize> results;
    UNROLL
    for (int e = 0; e < kSize; ++e)
      results.at[e] = static_cast<Out>(finalize.result(softmax.accum.at(i, j + e)));
    const int column = softmax.accum.column(j);
    if (Config::kValueSize == Config::kValueWidth || column < Config::kValueSize)
      store_pack(out + column * step, results);
  }
}

}  // namespace glass
