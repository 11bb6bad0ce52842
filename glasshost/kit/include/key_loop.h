// The loop over a strip's keys that the generic attention kernels share.
//
// Keys and values each have a ring of kStages tiles, and take turns: values are fetched while
// scores are computed, and keys while values are summed. Pages are looked up one turn earlier.
#pragma once

#include "attention_tiles.h"
#include "logits.h"

namespace glass {

template <typename Config>
struct KeyLoop {
  using Tiles = AttentionTiles<Config>;
  using Matrix = typename Tiles::Matrix;
  using Softmax = OnlineSoftmax<Config>;
  CONST int BM = Config::BM, BN = Config::BN, kStages = Config::kStages;
  CONST int kTileBytes = (BM + 2 * kStages * BN) * Tiles::kRowBytes;

  static FUNC Matrix rows_from(Worker worker, int row) {
    return {worker.shared_at<typename Config::In>(row * Tiles::kRowBytes)};
  }

  static FUNC Matrix ring(Worker worker, bool of_values, unsigned turn) {
    return rows_from(worker, BM + (turn % kStages * 2 + of_values) * BN);
  }

  static FUNC void run(Worker worker, THREAD const AttentionCall& call, THREAD const Strip& strip,
                       int kv_head, Span span, THREAD Softmax& softmax) {
    SHARED int64* k_offsets = worker.shared_at<int64>(kTileBytes);
    SHARED int64* v_offsets = k_offsets + BN;
    SHARED int64* q_offsets = v_offsets + BN;
    SHARED int* is_seen = reinterpret_cast<SHARED int*>(q_offsets + BM);
    const Tiles tiles{call, strip, kv_head, worker.index};
    const Logits<Config> logits(call, strip, kv_head);
    const bool has_rows = softmax.sums.mma.first_row < strip.rows;
    const int count = span.end - span.first;

    typename Tiles::Slot next = tiles.look_up(span.first);
    if (Config::has_mask && worker.index < BN) is_seen[worker.index] = 0;
    tiles.load_queries(rows_from(worker, 0), q_offsets);

    // The first kStages turns only fill the rings.
    UNROLL_BY(1)
    for (int turn = -kStages; turn < count; ++turn) {
      const int ahead = turn + kStages;
      const bool computes = turn >= 0 && has_rows;
      const bool wants_values = 0 < ahead && ahead <= count, wants_keys = ahead < count;

      wait_for_oldest();
      typename Tiles::KeyLoader values = tiles.values(ring(worker, true, ahead - 1));
      if (wants_values) values.begin(v_offsets);
      typename Softmax::Weights weights;
      if (computes) {
        typename Softmax::Scores scores = Softmax::new_scores(worker.index);
        scores.mma.template accumulate<Config::kWidth>(rows_from(worker, 0),
                                                       ring(worker, false, turn));
        bool sees[Softmax::kRows];
        logits.make(scores, (span.first + turn) * BN, sees, is_seen);
        softmax.weigh(scores, sees, weights);
      }
      tiles.publish(next, call.params.k, k_offsets);
      if (wants_values) values.end();
      copy_commit();

      wait_for_oldest();
      if (Config::has_mask && turn >= 0)
        clear_unseen(worker.index, ring(worker, true, turn), is_seen);
      typename Tiles::KeyLoader keys = tiles.keys(ring(worker, false, ahead));
      if (wants_keys) keys.begin(k_offsets);
      tiles.publish(next, call.params.v, v_offsets);
      next = tiles.look_up(span.first + ahead + 1);
      if (computes) softmax.add(weights, ring(worker, true, turn));
      if (wants_keys) keys.end();
      copy_commit();
    }
  }

  static FUNC void wait_for_oldest() {
    copy_wait<2 * kStages - 2>();
    barrier();
  }

  // A value that the mask hides from every row may be NaN, which a weight of zero would not stop.
  static FUNC void clear_unseen(int key, Matrix values, SHARED int* is_seen) {
    if (key < BN) {
      using Vector = Pack<typename Config::In, Tiles::kVector>;
      if (!is_seen[key]) {
        for (int e = 0; e < Config::kWidth; e += Vector::kSize) values.store(key, e, Vector{});
      }
      is_seen[key] = 0;
    }
    barrier();
  }
};

}  // namespace glass
