// Takes a query tile through a span of KV tiles, by one or more calls of a mainloop.
#pragma once

#include "attention_latent_mainloop.h"
#include "attention_mainloop.h"
#include "attention_partial.h"

namespace glass {

template <typename Config>
using DefaultMainloop =
    Either<Config::is_latent, LatentMainloop<Config>, AttentionMainloop<Config>>;

template <typename Config, typename Loop = DefaultMainloop<Config>>
struct AttentionKeys {
  using Softmax = OnlineSoftmax<Config>;
  using Accum = typename Softmax::Accum;

  Worker worker;
  THREAD const AttentionCall& call;
  THREAD const QueryTile& q_tile;
  int kv_head;

  // Leaves `softmax` finished.
  //
  // For batch invariance, the keys are split at fixed positions. Each split is computed by itself
  // and added to the total of those before it, exactly as attention_combine.h would add it, so the
  // bits do not depend on how many blocks share the splits. The total waits in segment 0's records.
  FUNC void run(Span tiles, THREAD Softmax& softmax, GLOBAL const void* records) const THREAD {
    const int length = call.params.split_tiles;
    UNROLL_BY(1)
    for (int first = tiles.first;;) {
      const int end = Config::is_batch_invariant ? smaller((first / length + 1) * length, tiles.end)
                                                 : tiles.end;
      skip_hidden({first, end}, softmax);
      if (q_tile.is_bad) softmax.set_to_nan();
      softmax.finish();
      if (Config::kWarpsK > 1) softmax.add_key_warps(worker);
      if (!Config::is_batch_invariant) return;
      if (first > tiles.first) add_total(softmax, records);
      if (end >= tiles.end) return;
      keep_total(softmax, records);
      softmax = Softmax(worker.index);
      first = end;
    }
  }

  // Runs the mainloop over each stretch of tiles that a mask does not hide.
  FUNC void skip_hidden(Span tiles, THREAD Softmax& softmax) const THREAD {
    if (tiles.first >= tiles.end) return;
    if (!Config::is_mask_scanned) return Loop::run(worker, call, q_tile, kv_head, tiles, softmax);
    UNROLL_BY(1)
    for (int first = tiles.first; first < tiles.end;) {
      GLOBAL const Masking* map = call.summary_of(q_tile, Config::BM).tile_map();
      int end = first;
      while (end < tiles.end && map[end] != Masking::hidden) ++end;
      if (first < end) Loop::run(worker, call, q_tile, kv_head, {first, end}, softmax);
      first = end + 1;
    }
  }

  // A thread reads back only the accumulators that it stored. A row's statistics pass between
  // threads, and Metal's barrier orders only shared memory, so they wait there.
  FUNC SHARED float* statistics(int row) const THREAD {
    return worker.shared_at<float>(Config::kStatisticsOffset) + 2 * row;
  }

  FUNC void keep_total(THREAD Softmax& softmax, GLOBAL const void* records) const THREAD {
    PartialRecord::store_rows(call, records, 0, q_tile, kv_head, softmax);
    barrier();
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) {
      const Pack<float, 2> own{{softmax.row_max[i], softmax.row_sum[i]}};
      if (softmax.accum.column(0) == 0) store_pack(statistics(softmax.accum.row(i)), own);
    }
    barrier();
  }

  FUNC void add_total(THREAD Softmax& softmax, GLOBAL const void* records) const THREAD {
    constexpr int kSize = smaller(int(Accum::kRun), 4);
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) {
      const int row = softmax.accum.row(i);
      if (row >= q_tile.rows) continue;
      const Pack<float, 2> total = load_pack<Pack<float, 2>>(statistics(row));
      const float new_max = math::max(total.at[0], softmax.row_max[i]);
      const float earlier = SoftmaxFinalize<Config>::exp_diff(total.at[0], new_max);
      const float own = SoftmaxFinalize<Config>::exp_diff(softmax.row_max[i], new_max);
      softmax.row_max[i] = new_max;
      softmax.row_sum[i] = total.at[1] * earlier + softmax.row_sum[i] * own;
      GLOBAL const float* accum =
          static_cast<GLOBAL const float*>(records) + PartialRecord::kHeader +
          PartialRecord::offset(call.params, 0, call.first_row(q_tile) + row, kv_head);
      UNROLL
      for (int j = 0; j < Accum::kColumns; j += kSize) {
        const int column = softmax.accum.column(j);
        if (Config::kValueSize < Config::kValueWidth && column >= Config::kValueSize) continue;
        const Pack<float, kSize> its = load_pack<Pack<float, kSize>>(accum + column);
        UNROLL
        for (int e = 0; e < kSize; ++e)
          softmax.accum.at(i, j + e) = its.at[e] * earlier + softmax.accum.at(i, j + e) * own;
      }
    }
  }
};

}  // namespace glass
