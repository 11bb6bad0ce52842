// A consumer group's pass over a job's keys.
//
// While it weighs one tile's scores, the matrix units sum the values of the tile before, and then
// serve the other groups.
#pragma once

#include "attention_jobs.h"
#include "logits.h"
#include "panels.h"
#include "roles.h"

namespace glass {

// What a consumer warp keeps from job to job.
template <typename Config>
struct AttentionFeed {
  using QueryTile = Panels<Config::BM, Config::kWidth>;
  using KeyTile = Panels<Config::BN, Config::kWidth>;

  int warp;
  Reader<QueryTile, Config::kQueryStages> queries;
  Reader<KeyTile, Config::kStages> keys, values;
  Turns<Roles<Config::BM>::kGroups> turns{warp / kGroupWarps};

  FUNC int member() const { return warp * kWarp + lane(); }
  FUNC int first_row() const { return warp / kGroupWarps * kWgmmaM; }

  // For a group that has no rows.
  FUNC void skip(int length) {
    queries.skip();
    UNROLL_BY(1)
    for (int tile = 0; tile < length; ++tile) {
      keys.skip();
      values.skip();
    }
  }
};

template <typename Config>
struct AttentionSweep {
  using Feed = AttentionFeed<Config>;
  using In = typename Config::In;
  using Softmax = OnlineSoftmax<Config>;
  CONST int BN = Config::BN, kRows = Softmax::kRows;

  Feed& feed;
  Softmax& softmax;
  const Logits<Config> logits;
  const typename Feed::QueryTile& queries = feed.queries.take();
  typename Softmax::Scores scores = Softmax::new_scores(feed.member());
  typename Softmax::Weights weights;
  float decays[kRows];

  FUNC void run(int first, int length, bool takes_turns) {
    start_scores(feed.keys.take());
    await_products<0>();
    weigh(first, length == 1);
    softmax.narrow(scores, weights);
    if (length > 1) feed.keys.take();
    UNROLL_BY(1)
    for (int tile = 1; tile < length; ++tile) {
      if (takes_turns) feed.turns.await();
      start_scores(feed.keys.latest());
      start_sums();
      if (takes_turns) feed.turns.pass();
      await_products<1>();
      weigh(first + tile, tile == length - 1);
      // Without a branch here, the compiler moves the wait for the sums ahead of the weighing.
      if (tile < length - 1) feed.keys.take();
      end_sums();
      softmax.narrow(scores, weights);
    }
    start_sums();
    end_sums();
  }

  FUNC void start_scores(const typename Feed::KeyTile& keys) {
    // Hidden from the compiler, which would keep every step's descriptor in a register.
    int row = feed.first_row();
    asm volatile("" : "+r"(row));
    open_products(scores.mma.sums);
    UNROLL
    for (int k = 0; k < Config::kWidth; k += kWgmmaK) {
      Wgmma<In, BN>::run(scores.mma.sums, queries.along(row, k), keys.along(0, k), k > 0);
    }
    close_products();
  }

  FUNC void weigh(int tile, bool is_last) {
    pin(scores.mma.sums);
    feed.keys.release();
    if (is_last) feed.queries.release();
    bool sees[kRows];
    logits.make(scores, tile * BN, sees);
    UNROLL
    for (int i = 0; i < kRows; ++i) decays[i] = softmax.exponentiate(scores, i, sees[i]);
    pin(scores.mma.sums);
  }

  FUNC void start_sums() {
    UNROLL
    for (int i = 0; i < kRows; ++i) softmax.rescale(i, decays[i]);
    const typename Feed::KeyTile& values = feed.values.take();
    open_products(softmax.sums.mma.sums);
    UNROLL
    for (int k = 0; k < BN; k += kWgmmaK) {
      Wgmma<In, Config::kWidth>::run(softmax.sums.mma.sums, weights.at[k / kWgmmaK][0].quarters,
                                     values.across(0, k));
    }
    close_products();
  }

  FUNC void end_sums() {
    await_products<0>();
    pin(softmax.sums.mma.sums);
    feed.values.release();
  }
};

}  // namespace glass
