// How a consumer warp stores the result of a query tile that is not split.
#pragma once

#include "attention_output.h"
#include "attention_work.h"

namespace glass {

// Each lane holds pairs of columns. Four lanes transpose them, so that each stores 16 bytes.
template <typename Config>
FUNC void store_vectors(const AttentionCall& call, const AttentionWorkTile& work_tile,
                        OnlineSoftmax<Config>& softmax, int i, int first_column) {
  using Out = typename Config::Out;
  constexpr int kElements = kVectorBytes / sizeof(Out);
  constexpr int kColumns = smaller(int(Config::kValueSize), Config::kValueWidth / Config::kWarpsD);
  const int row = softmax.accum.row(i), own_column = first_column + lane() % 4 * kElements;
  const Query query = call.query(work_tile.q_tile, work_tile.kv_head, row);
  const SoftmaxFinalize<Config> finalize =
      finalize_row<Config>(call, work_tile.q_tile.request, query, softmax.row_max[i],
                           softmax.row_sum[i], own_column == 0 && row < work_tile.q_tile.rows);
  Out* out =
      static_cast<Out*>(call.arrays.output) + output_offset(call, work_tile.q_tile.request, query);
  UNROLL
  for (int left = 0; left < kColumns; left += 4 * kElements) {
    Pack<unsigned, 4> pairs;
    UNROLL
    for (int e = 0; e < 4; ++e) {
      const float* accum = &softmax.accum.at(i, left / 4 + 2 * e);
      pairs.at[e] = ptx::pair_from_f32<kIsBfloat<Out>>(accum[0] * finalize.factor,
                                                       accum[1] * finalize.factor);
    }
    transpose_in_quad(pairs.at);
    if (row < work_tile.q_tile.rows && (first_column + left + 4 * kElements <= Config::kValueSize ||
                                        left + own_column < Config::kValueSize))
      write_pack(out + left + own_column, finalize.fully_masked ? Pack<unsigned, 4>{} : pairs);
  }
}

// This lane's row i. The warp's share of the columns starts at `first_column`.
template <typename Config>
FUNC void store_result_row(const AttentionCall& call, const AttentionWorkTile& work_tile,
                           OnlineSoftmax<Config>& softmax, int i, int first_column = 0) {
  if constexpr (Config::kOutRun == kVectorBytes / 2) {
    store_vectors(call, work_tile, softmax, i, first_column);
  } else if (softmax.accum.row(i) < work_tile.q_tile.rows) {
    store_output_row(call, work_tile.q_tile, work_tile.kv_head, softmax, i);
  }
}

}  // namespace glass
