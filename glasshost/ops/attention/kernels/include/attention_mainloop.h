// The mainloop of the generic attention kernels, over a query tile's KV tiles.
//
// K and V each have a ring buffer of kStages tiles, and their loads alternate: V is loaded during Q
// @ K, and K during P @ V. The block table is read one iteration ahead.
#pragma once

#include "attention_tiles.h"
#include "logits.h"

namespace glass {

template <typename Config>
struct AttentionMainloop {
  using Tiles = AttentionTiles<Config>;
  using Values = typename Tiles::ValueMatrix;
  using Softmax = OnlineSoftmax<Config>;
  CONST int BM = Config::BM, BN = Config::BN, kStages = Config::kStages;
  CONST int kQueryBytes = BM * Tiles::kQueryRowBytes, kKeyBytes = BN * Tiles::kKeyRowBytes;
  CONST int kValueBytes = BN * Config::kValueRowBytes;

  // The ring buffer through which `count` tiles of K or of V pass.
  template <typename Matrix, typename Loader, int kTileBytes>
  struct Ring {
    Worker worker;
    int first_byte, count;
    SHARED int64* offsets;
    Loader loader;

    FUNC Matrix at(unsigned tile) const THREAD {
      return {worker.shared_at<typename Matrix::Element>(first_byte + tile % kStages * kTileBytes)};
    }

    FUNC void begin(int tile) THREAD {
      if (0 <= tile && tile < count) loader.begin(at(tile), offsets);
    }

    FUNC void end(int tile) const THREAD {
      if (0 <= tile && tile < count) loader.end(at(tile));
      copy_commit();
    }
  };

  static FUNC void run(Worker worker, THREAD const AttentionCall& call,
                       THREAD const QueryTile& q_tile, int kv_head, Span span,
                       THREAD Softmax& softmax) {
    SHARED int64* offsets =
        worker.shared_at<int64>(kQueryBytes + kStages * (kKeyBytes + kValueBytes));
    SHARED int* is_seen = reinterpret_cast<SHARED int*>(offsets + 2 * BN + BM);
    // No op has both a mask and pages that may be bad, so the two share memory.
    SHARED int* has_bad_page = is_seen;
    const Tiles tiles{call, q_tile, kv_head, worker.index};
    const bool has_rows = Config::kWarpsK > 1 || softmax.accum.mma.first_row < q_tile.rows;
    const int count = span.end - span.first;
    const typename Tiles::QueryMatrix queries{worker.shared_at<typename Config::In>(0)};

    Index page = tiles.look_up(span.first);
    if (Config::has_mask && worker.index < BN) is_seen[worker.index] = 0;
    tiles.load_queries(queries, offsets + 2 * BN);
    if (!Config::has_mask && worker.index == 0) *has_bad_page = 0;

    // The iterations before 0 only fill the ring buffers.
    UNROLL_BY(1)
    for (int iteration = -kStages; iteration < count; ++iteration) {
      // Constructed inside the loop, so that the loaders hold no registers between iterations.
      Ring<typename Tiles::KeyMatrix, typename Tiles::KeyLoader, kKeyBytes> keys{
          worker, kQueryBytes, count, offsets, tiles.keys()};
      Ring<Values, typename Tiles::ValueLoader, kValueBytes> values{
          worker, kQueryBytes + kStages * kKeyBytes, count, offsets + BN, tiles.values()};
      const bool computes = iteration >= 0 && has_rows;
      wait_for_oldest();
      values.begin(iteration + kStages - 1);
      typename Softmax::Probs probs;
      if (computes) {
        typename Softmax::Scores scores = Softmax::new_scores(worker.index);
        scores.mma.template accumulate<Config::kWidth>(queries, keys.at(iteration));
        bool sees[Softmax::kRows];
        // Constructed this late because the largest tile has no spare register for its scale.
        const Logits<Config> logits(call, q_tile, kv_head);
        logits.make(scores, (span.first + iteration) * BN, sees, is_seen);
        softmax.update(scores, sees, probs);
      }
      const typename Tiles::Slot next = tiles.slot(span.first + iteration + kStages, page);
      tiles.publish(next, call.params.k, keys.offsets);
      if (!Config::has_mask) tiles.check_page(next, has_bad_page);
      values.end(iteration + kStages - 1);

      wait_for_oldest();
      if (Config::has_mask && iteration >= 0 &&
          (Config::has_alibi ||
           !Logits<Config>(call, q_tile, kv_head).is_inside((span.first + iteration) * BN)))
        clear_unseen(worker.index, values.at(iteration), is_seen);
      keys.begin(iteration + kStages);
      tiles.publish(next, call.params.v, values.offsets);
      page = tiles.look_up(span.first + iteration + kStages + 1);
      if (computes) softmax.add(probs, values.at(iteration), worker.index);
      keys.end(iteration + kStages);
    }
    if (!Config::has_mask && *has_bad_page) tiles.report_bad_page(softmax);
  }

  static FUNC void wait_for_oldest() {
    copy_wait<2 * kStages - 2>();
    barrier();
  }

  // A row of V that is masked for every query may hold NaN, and 0 * NaN is NaN. So it is zeroed.
  static FUNC void clear_unseen(int key, Values values, SHARED int* is_seen) {
    if (key < BN) {
      using Vector = Pack<typename Values::Element, Values::kVector>;
      if (!is_seen[key]) {
        for (int e = 0; e < Config::kValueWidth; e += Vector::kSize) values.store(key, e, Vector{});
      }
      is_seen[key] = 0;
    }
    barrier();
  }
};

}  // namespace glass
