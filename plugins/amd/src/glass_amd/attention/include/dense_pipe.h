// Attention for gfx942, whose loads go through registers and whose LDS is small.
//
// The queries stay in registers, which leaves the LDS to two whole stages of keys and values. So
// the next tile is in flight during both products, and a tile takes one barrier instead of two.
#pragma once

#include "attention_2d.h"

namespace glass {

template <typename Config>
struct PipelinedMainloop {
  using Tiles = AttentionTiles<Config>;
  using Matrix = typename Tiles::KeyMatrix;
  using Softmax = OnlineSoftmax<Config>;
  using Scores = typename Softmax::Scores;
  using Fragments = typename Scores::Mma::Fragments;
  CONST int BM = Config::BM, BN = Config::BN, kStep = Config::ScoreAtom::kK;
  CONST int kSteps = Config::kWidth / kStep;
  static_assert(!Config::has_mask, "nothing here clears the values that a mask hides");

  // Each stage has keys, then values. The queries pass through the same space first.
  static FUNC int first_row(int iteration, bool of_values) {
    return (iteration % 2 * 2 + of_values) * BN;
  }

  static FUNC void run(Worker worker, const AttentionCall& call, const QueryTile& q_tile,
                       int kv_head, Span span, Softmax& softmax) {
    const auto rows_from = [&](int row) {
      return Matrix{worker.shared_at<typename Config::In>(row * Tiles::kKeyRowBytes)};
    };
    int64* offsets = worker.shared_at<int64>(larger(BM, 4 * BN) * Tiles::kKeyRowBytes);
    int* has_bad_page = reinterpret_cast<int*>(offsets + 4 * BN + BM);
    const Tiles tiles{call, q_tile, kv_head, worker.index};
    const Logits<Config> logits(call, q_tile, kv_head);
    const auto publish = [&](Index page, int iteration) {
      const auto slot = tiles.slot(span.first + iteration, page);
      tiles.publish(slot, call.params.k, offsets + first_row(iteration, false));
      tiles.publish(slot, call.params.v, offsets + first_row(iteration, true));
      tiles.check_page(slot, has_bad_page);
    };

    const auto first = tiles.look_up(span.first);
    if (worker.index == 0) *has_bad_page = 0;
    tiles.load_queries(rows_from(0), offsets + 4 * BN);
    publish(first, 0);
    barrier();
    Fragments fragments[kSteps];
    UNROLL
    for (int step = 0; step < kSteps; ++step)
      Softmax::new_scores(worker.index).mma.load_a(fragments[step], rows_from(0), step * kStep);

    // An iteration loads its own tile, and multiplies the one before.
    UNROLL_BY(1)
    for (int iteration = 0; iteration <= span.end - span.first; ++iteration) {
      barrier();
      const auto next = tiles.look_up(span.first + iteration + 1);
      const int k_row = first_row(iteration, false), v_row = first_row(iteration, true);
      auto keys = tiles.keys(), values = tiles.values();
      keys.begin(rows_from(k_row), offsets + k_row);
      values.begin(rows_from(v_row), offsets + v_row);
      if (iteration > 0) {
        Scores scores = Softmax::new_scores(worker.index);
        UNROLL
        for (int step = 0; step < kSteps; ++step) {
          scores.mma.load_b(fragments[step], rows_from(first_row(iteration - 1, false)),
                            step * kStep);
          scores.mma.multiply(fragments[step]);
        }
        bool sees[Softmax::kRows];
        logits.make(scores, (span.first + iteration - 1) * BN, sees);
        typename Softmax::Probs probs;
        softmax.update(scores, sees, probs);
        softmax.add(probs, rows_from(first_row(iteration - 1, true)), worker.index);
      }
      keys.end(rows_from(k_row));
      values.end(rows_from(v_row));
      publish(next, iteration + 1);
    }
    if (*has_bad_page) tiles.report_bad_page(softmax);
  }
};

template <typename Config>
using DensePipe = Attention2D<Config, PipelinedMainloop<Config>>;

}  // namespace glass
