// The mainloop of latent attention, whose values are the first elements of the keys.
//
// One tile in shared memory serves both products, so the cache is read once. The next tile is in
// flight during both: in registers, or where copies are asynchronous, to a second stage.
#pragma once

#include "attention_tiles.h"
#include "logits.h"

namespace glass {

template <typename Config>
struct LatentMainloop {
  using Tiles = AttentionTiles<Config>;
  using Matrix = typename Tiles::KeyMatrix;
  using Softmax = OnlineSoftmax<Config>;
  CONST int BM = Config::BM, BN = Config::BN, kStages = Config::kStages;
  CONST int kQueryBytes = BM * Tiles::kQueryRowBytes, kKeyBytes = BN * Tiles::kKeyRowBytes;

  static FUNC Matrix stage(Worker worker, unsigned iteration) {
    return {
        worker.shared_at<typename Config::Tiled>(kQueryBytes + iteration % kStages * kKeyBytes)};
  }

  static FUNC void run(Worker worker, THREAD const AttentionCall& call,
                       THREAD const QueryTile& q_tile, int kv_head, Span span,
                       THREAD Softmax& softmax) {
    static_assert(!Config::has_mask, "nothing here clears the values that a mask hides");
    SHARED int64* offsets = worker.shared_at<int64>(kQueryBytes + kStages * kKeyBytes);
    SHARED int* has_bad_page = reinterpret_cast<SHARED int*>(offsets + 2 * BN + BM);
    const Tiles tiles{call, q_tile, kv_head, worker.index};
    const typename Tiles::QueryMatrix queries{worker.shared_at<typename Config::In>(0)};
    const int count = span.end - span.first;

    Index page = tiles.look_up(span.first);
    tiles.load_queries(queries, offsets + 2 * BN);
    if (worker.index == 0) *has_bad_page = 0;
    barrier();

    // An iteration multiplies its own tile, and loads the next.
    UNROLL_BY(1)
    for (int iteration = -1; iteration < count; ++iteration) {
      const int tile = span.first + iteration;
      const typename Tiles::Slot next = tiles.slot(tile + 1, page);
      tiles.publish(next, call.params.k, offsets);
      tiles.check_page(next, has_bad_page);
      page = tiles.look_up(tile + 2);
      copy_wait<0>();
      barrier();
      typename Tiles::KeyLoader keys = tiles.keys();
      // Single elements go straight to the tile, so a lone stage must be free first.
      const bool has_next = iteration + 1 < count, is_early = kStages > 1 || keys.moves_vectors();
      if (has_next && is_early) keys.begin(stage(worker, iteration + 1), offsets);
      if (iteration >= 0) {
        const Matrix own = stage(worker, iteration);
        typename Softmax::Scores scores = Softmax::new_scores(worker.index);
        scores.mma.template accumulate<Config::kWidth>(queries, own);
        bool sees[Softmax::kRows];
        Logits<Config>(call, q_tile, kv_head).make(scores, tile * BN, sees);
        typename Softmax::Probs probs;
        softmax.update(scores, sees, probs);
        if (!call.values_are_in_keys<Config>()) replace_by_values(tiles, tile, own, offsets + BN);
        softmax.add(probs, own, worker.index);
      }
      barrier();
      if (has_next && !is_early) {
        keys.begin(stage(worker, iteration + 1), offsets);
        barrier();  // The next iteration overwrites the offsets.
      }
      if (has_next) keys.end(stage(worker, iteration + 1));
      copy_commit();
    }
    if (*has_bad_page) tiles.report_bad_page(softmax);
  }

  // The host sees only layouts, so V may turn out to be another array.
  static FUNC void replace_by_values(THREAD const Tiles& tiles, int tile, Matrix keys,
                                     SHARED int64* offsets) {
    tiles.publish(tiles.slot(tile, tiles.look_up(tile)), tiles.call.params.v, offsets);
    barrier();
    typename Tiles::ValueLoader values = tiles.values();
    values.begin(keys, offsets);
    values.end(keys);
    copy_commit();
    copy_wait<0>();
    barrier();
  }
};

}  // namespace glass
