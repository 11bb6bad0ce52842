// The attention mainloop of a consumer warpgroup, over one work tile's KV tiles.
//
// While it computes the softmax of one tile, the tensor cores compute P @ V for the tile before,
// and then serve the other warpgroups. Ping-pong scheduling of the warpgroups is no faster.
#pragma once

#include "attention_work.h"
#include "pipeline.h"
#include "softmax_step.h"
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
  CONST int BN = Config::BN;

  Pipes& pipes;
  Softmax& softmax;
  const Logits<Config> logits;
  const typename Pipes::QueryBuffer& queries = pipes.queries.take();
  typename Softmax::Scores scores = Softmax::new_scores(pipes.thread_id());
  typename Softmax::Probs probs;
  typename SoftmaxStep<Config>::Rescaling rescaling;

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

    SoftmaxStep<Config>{softmax, logits, scores}.template run<kIsFirst>(tile, rescaling);
    fence_operand(scores.mma.accum);
  }

  FUNC void start_pv() {
    if (rescaling.is_needed) {
      UNROLL
      for (int i = 0; i < Softmax::kRows; ++i) softmax.rescale(i, rescaling.by[i]);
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
