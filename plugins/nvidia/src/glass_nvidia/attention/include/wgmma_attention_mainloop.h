// The attention mainloop of a consumer warpgroup, over one work tile's KV tiles.
//
// While it computes the softmax of one tile, the tensor cores compute P @ V for the tile before,
// and then serve the other warpgroups. Ping-pong scheduling of the warpgroups is no faster.
#pragma once

#include "attention_work.h"
#include "logits.h"
#include "pipeline.h"
#include "swizzled_tile.h"

namespace glass {

// A consumer warp's ends of the Q, K and V pipelines. They last from one work tile to the next.
template <typename Config>
struct ConsumerPipelines {
  using QueryBuffer = SwizzledTile<Config::BM, Config::kWidth>;
  using KeyBuffer = SwizzledTile<Config::BN, Config::kWidth>;
  using ValueBuffer = SwizzledTile<Config::BN, Config::kValueWidth>;

  int warp;
  PipelineConsumer<QueryBuffer, Config::kQueryStages> queries;
  PipelineConsumer<KeyBuffer, Config::kStages> keys;
  PipelineConsumer<ValueBuffer, Config::kStages> values;

  FUNC int thread_id() const { return (threadIdx.x - kWarpgroupThreads) % 1024; }
  FUNC int first_row() const { return warp / kWarpgroupWarps * kWgmmaM; }

  // Releases the stages of a work tile in which this warpgroup has no rows.
  FUNC void skip(int tile, KvTiles<Config> tiles) {
    queries.skip();
    UNROLL_BY(1)
    for (; tile < tiles.end; tile = tiles.after(tile)) {
      keys.skip();
      values.skip();
    }
  }
};

template <typename Config>
struct WgmmaAttentionMainloop {
  using Pipes = ConsumerPipelines<Config>;
  using In = typename Config::In;
  using Softmax = OnlineSoftmax<Config>;
  CONST int BN = Config::BN, kRows = Softmax::kRows, kColumns = Softmax::Scores::kColumns;
  // row_max need only be near the row's largest logit, since a P of up to 2^8 fits either 16-bit
  // type. So after the first tile it is seldom updated, and the accumulators are seldom rescaled.
  CONST float kToBase2 = kLog2E / Logits<Config>::kUnit, kHeadroom = 8 / kToBase2;
  // row_max is a rounded logit, and the fast path subtracts it from unrounded ones. Above this
  // magnitude the difference would show, so the slow path is taken.
  CONST float kLargestRowMax = 1024;

  Pipes& pipes;
  Softmax& softmax;
  const Logits<Config> logits;
  const typename Pipes::QueryBuffer& queries = pipes.queries.take();
  typename Softmax::Scores scores = Softmax::new_scores(pipes.thread_id());
  typename Softmax::Probs probs;
  // Whether the accumulators must be rescaled before the next P @ V, and by what.
  bool needs_rescale;
  float rescale_by[kRows];

  FUNC void run(int first, KvTiles<Config> tiles) {
    ptx::fence_proxy_async();
    start_qk(pipes.keys.take());
    int next = tiles.after(first);
    wgmma_wait<0>();
    softmax_step<true>(first, next == tiles.end);
    softmax.narrow(scores, probs);
    if (next < tiles.end) pipes.keys.take();
    UNROLL_BY(1)
    while (next < tiles.end) {
      start_qk(pipes.keys.latest());
      start_pv();
      const int tile = next;
      next = tiles.after(tile);
      wgmma_wait<1>();
      softmax_step<false>(tile, next == tiles.end);
      // Without a branch here, the compiler moves the wait for P @ V ahead of the softmax.
      if (next < tiles.end) pipes.keys.take();
      finish_pv();
      softmax.narrow(scores, probs);
    }
    start_pv();
    finish_pv();
  }

  FUNC void start_qk(const typename Pipes::KeyBuffer& keys) {
    // The asm hides the value from the compiler, which would otherwise keep every step's descriptor
    // in a register.
    int row = pipes.first_row();
    asm volatile("" : "+r"(row));
    wgmma_fence(scores.mma.accum);
    UNROLL
    for (int k = 0; k < Config::kHeadSize; k += kWgmmaK) {
      Wgmma<In, BN>::run(scores.mma.accum, queries.along(row, k), keys.along(0, k), k > 0);
    }
    wgmma_commit();
  }

  template <bool kIsFirst>
  FUNC void softmax_step(int tile, bool is_last) {
    fence_operand(scores.mma.accum);
    pipes.keys.release();
    if (is_last) pipes.queries.release();

    // If the scores need only scaling, the scale is folded into the exponent's multiply-add.
    const bool is_inside = logits.is_inside(tile * BN);
    const bool are_raw = !Config::has_softcap && !Config::has_alibi && logits.scale > 0 &&
                         (is_inside || !logits.needs_mask(tile * BN));
    const float factor = are_raw ? logits.scale * logits.kUnit : 1;
    bool sees[kRows] = {true, true};
    if (!are_raw) {
      logits.make(scores, tile * BN, sees);
    } else if (!is_inside) {
      UNROLL
      for (int i = 0; i < kRows; ++i)
        sees[i] = hide_outside(i, logits.visible_keys(scores.row(i), tile * BN), tile * BN);
    }
    needs_rescale = !kIsFirst && !__all_sync(kAllLanes, stays_near_row_max(factor));
    if (kIsFirst || needs_rescale) {
      update_row_max(factor, sees);
    } else {
      keep_row_max(factor);
    }
    fence_operand(scores.mma.accum);
  }

  // Hides the scores of a row's keys outside a range, and says whether this lane has any inside.
  // With a bit for each, it takes one instruction for a score.
  FUNC bool hide_outside(int i, Span keys, int first_key) {
    // A lane has two neighbouring columns in every eight.
    const auto bits_before = [&](int key) {
      const int columns = larger(key - first_key - scores.column(0), 0);
      return __funnelshift_lc(~0u, 0, columns / 8 * 2 + smaller(columns % 8, 2));
    };
    const unsigned bits = bits_before(smaller(keys.end, first_key + BN)) & ~bits_before(keys.first);
    UNROLL
    for (int j = 0; j < kColumns; ++j) {
      if (!(bits >> j & 1)) scores.at(i, j) = minus_infinity();
    }
    return bits;
  }

  // Whether every logit is within kHeadroom of row_max. False for a row that has no row_max yet.
  FUNC bool stays_near_row_max(float factor) {
    bool stays = true;
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      float maxima[] = {scores.at(i, 0), scores.at(i, 1)};
      UNROLL
      for (int j = 2; j < kColumns; ++j) maxima[j % 2] = math::max(maxima[j % 2], scores.at(i, j));
      stays &=
          math::fma(math::max(maxima[0], maxima[1]), factor, -softmax.row_max[i]) <= kHeadroom &&
          math::abs(softmax.row_max[i]) < kLargestRowMax;
    }
    return stays;
  }

  FUNC void keep_row_max(float factor) {
    UNROLL
    for (int e = 0; e < kRows * kColumns; ++e) {
      const int i = e % kRows;
      float& x = scores.at(i, e / kRows);
      softmax.row_sum[i] += x =
          math::exp2(math::fma(x, factor * kToBase2, -softmax.row_max[i] * kToBase2));
    }
  }

  FUNC void update_row_max(float factor, const bool (&sees)[kRows]) {
    UNROLL
    for (int e = 0; e < kRows * kColumns; ++e) scores.mma.accum[e] *= factor;
    UNROLL
    for (int i = 0; i < kRows; ++i) rescale_by[i] = softmax.exponentiate(scores, i, sees[i]);
  }

  FUNC void start_pv() {
    if (needs_rescale) {
      UNROLL
      for (int i = 0; i < kRows; ++i) softmax.rescale(i, rescale_by[i]);
    }
    const typename Pipes::ValueBuffer& values = pipes.values.take();
    UNROLL
    for (int step = 0; step < Softmax::kSteps; ++step) fence_operand(probs.at[step][0].quarters);
    wgmma_fence(softmax.accum.mma.accum);
    UNROLL
    for (int k = 0; k < BN; k += kWgmmaK) {
      Wgmma<In, Config::kValueWidth>::run(softmax.accum.mma.accum,
                                          probs.at[k / kWgmmaK][0].quarters, values.across(0, k));
    }
    wgmma_commit();
  }

  FUNC void finish_pv() {
    wgmma_wait<0>();
    fence_operand(softmax.accum.mma.accum);
    pipes.values.release();
  }
};

}  // namespace glass
