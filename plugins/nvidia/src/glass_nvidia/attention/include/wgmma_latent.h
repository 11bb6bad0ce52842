// Latent attention with wgmma. A block computes one segment (see latent_segments.h).
//
// The accumulators of 64 rows would fill a warpgroup's registers twice over, so two warpgroups each
// take half of the columns. The first also computes the scores and the softmax, and passes P on.
// One tile in shared memory serves as K and as V.
#pragma once

#include "attention_loaders.h"
#include "attention_result.h"
#include "latent_segments.h"
#include "softmax_step.h"
#include "warp_specialization.h"

namespace glass {

template <typename BlockConfig>
struct WgmmaLatent {
  // The kit's softmax is configured as if the consumer warps were the whole block.
  struct Config : BlockConfig {
    CONST int kThreads = 2 * kWarpgroupThreads;
  };
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Warps = WarpSpecialization<2 * kWgmmaM, 56>;
  using Loader = CacheLoader<Config, Config::kHeadSize, Config::kWidth, kHoldsBoth>;
  using ValueLoader = CacheLoader<Config, Config::kValueSize, Config::kWidth, kHoldsValues>;
  using Tile = typename Loader::Tile;
  using Segment = LatentSegment<BlockConfig>;
  using Softmax = OnlineSoftmax<Config>;
  CONST int BN = Config::BN, kColumns = Config::kValueWidth / 2, kSteps = Softmax::kSteps;
  enum Producer { kScheduler, kQueries, kCache };
  static_assert(Config::BM == kWgmmaM && Config::kWarpsD == 2, "both warpgroups have every row");

  // What a warp of the first warpgroup passes to the warp of the second that has its rows. Each
  // lane arrives at its barriers for itself: the compiler drops a __syncwarp that it can prove
  // needless, and racecheck then sees nothing that orders the other lanes.
  struct Message {
    uint4 probs[kSteps][kWarp];
    float4 statistics[kWarp];
  };

  struct Shared {
    SwizzledTile<Config::BM, Config::kWidth> queries[1];
    Tile cache[Config::kStages];
    Message messages[kWarpgroupWarps][1];
    Segment segment;
    SchedulerPipeline<AttentionWorkTile, 2> scheduler_pipeline;
    PipelineBarriers<1> of_queries, of_messages[kWarpgroupWarps];
    PipelineBarriers<Config::kStages> of_cache;
    ptx::uint64 keys_landed, values_landed;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& k, const ptx::TensorMap& v,
                       const Arrays& arrays, const Params& params) {
    const AttentionCall call{arrays, params};
    let_next_kernel_start();
    // The last warp is the least likely to have query tiles to add up.
    if (threadIdx.x == BlockConfig::kThreads - 1) {
      if constexpr (!Config::is_gathered) ptx::prefetch_tensormap(&k);
      shared.scheduler_pipeline.initialise(Warps::kConsumerWarps + 1 + Config::kLoaderWarps);
      shared.of_queries.initialise(kWarpgroupWarps, kWarp);
      shared.of_cache.initialise(Warps::kConsumerWarps, Config::kLoaderWarps);
      for (auto& barriers : shared.of_messages) barriers.initialise(kWarp, kWarp);
      ptx::mbarrier_init(&shared.keys_landed, 1);
      ptx::mbarrier_init(&shared.values_landed, 1);
      ptx::fence_proxy_async();
    }
    __syncwarp();
    const auto costs = shared.segment.find(call);
    const auto produce = [&](int warp) {
      if (warp == kScheduler) schedule(shared, call, costs);
      if (warp == kQueries) produce_queries<Config, true>(shared, call);
      if (const int part = warp - kCache; 0 <= part && part < Config::kLoaderWarps) {
        produce_cache(shared, {call, {k, arrays.k, params.k, part}, &shared.keys_landed},
                      {call, {v, arrays.v, params.v, part}, &shared.values_landed});
      }
    };
    const auto nothing_to_set_up = [] {};
    Warps::run(nothing_to_set_up, produce, [&](int warp) {
      if (warp < kWarpgroupWarps) return consume<true>(shared, call, warp);
      consume<false>(shared, call, warp - kWarpgroupWarps);
    });
  }

  static FUNC void schedule(Shared& shared, const AttentionCall& call,
                            typename Segment::Costs costs) {
    unsigned iteration = 0;
    shared.segment.walk(call, costs, [&](const AttentionWorkTile& work_tile, int holder) {
      shared.scheduler_pipeline.post(iteration++, [&] { return work_tile; }, holder);
    });
    shared.scheduler_pipeline.post(iteration, [] { return AttentionWorkTile{}; });
  }

  // The host sees only layouts, so V may turn out to be another array. Its tiles then take turns
  // with those of K.
  static FUNC void produce_cache(Shared& shared, Loader keys, ValueLoader values) {
    auto ring = pipeline_producer(shared.cache, shared.of_cache);
    const bool is_shared = keys.call.template values_are_in_keys<Config>();
    for_each_work_tile(shared.scheduler_pipeline, [&](AttentionWorkTile work_tile) {
      const Span all = work_tile.tiles;
      for (int tile = all.first; tile < all.end; tile = work_tile.tiles.end) {
        work_tile.tiles = {tile, is_shared ? all.end : tile + 1};
        keys.load(ring, work_tile, [] {});
        if (!is_shared) values.load(ring, work_tile, [] {});
      }
    });
  }

  template <bool kIsFirst>
  static FUNC void consume(Shared& shared, const AttentionCall& call, int warp) {
    auto queries = pipeline_consumer(shared.queries, shared.of_queries);
    auto cache = pipeline_consumer(shared.cache, shared.of_cache);
    auto outbox = pipeline_producer(shared.messages[warp], shared.of_messages[warp]);
    auto inbox = pipeline_consumer(shared.messages[warp], shared.of_messages[warp]);
    // In the kit's numbering, the warps that share rows are neighbours.
    const int thread_id = (2 * warp + !kIsFirst) * kWarp + lane();
    for_each_work_tile(shared.scheduler_pipeline, [&](const AttentionWorkTile& work_tile) {
      const Span tiles{uniform(work_tile.tiles.first), uniform(work_tile.tiles.end)};
      const Logits<Config> logits(call, work_tile.q_tile, work_tile.kv_head);
      Softmax softmax(thread_id);
      if (kIsFirst && tiles.first < tiles.end) {
        queries.take();
        ptx::fence_proxy_async();
      }
      UNROLL_BY(1)
      for (int tile = tiles.first; tile < tiles.end; ++tile) {
        cache.take();
        auto scores = Softmax::new_scores(thread_id);
        if constexpr (kIsFirst) {
          multiply(scores.mma.accum, queries.latest(), cache.latest());
          if (tile == tiles.end - 1) queries.release();
        }
        if (!call.values_are_in_keys<Config>()) {
          cache.release();
          cache.take();
        }
        if constexpr (kIsFirst) {
          add_first({softmax, logits, scores}, tile, outbox, cache.latest());
        } else {
          add_second(softmax, inbox, cache.latest());
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_operand(softmax.accum.mma.accum);
        cache.release();
      }
      store(call, work_tile, softmax, kIsFirst ? 0 : kColumns);
    });
  }

  template <typename Queries>
  static FUNC void multiply(float (&scores)[BN / 2], const Queries& queries, const Tile& keys) {
    // The asm hides the value from the compiler, which would otherwise keep every step's descriptor
    // in a register.
    int row = 0;
    asm volatile("" : "+r"(row));
    wgmma_fence(scores);
    UNROLL
    for (int k = 0; k < Config::kHeadSize; k += kWgmmaK)
      Wgmma<typename Config::In, BN>::run(scores, queries.along(row, k), keys.along(0, k), k > 0);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(scores);
  }

  // The tensor cores multiply each 16 keys' P by V while the next are exponentiated.
  template <typename Outbox>
  static FUNC void add_first(SoftmaxStep<Config> step, int tile, Outbox& outbox,
                             const Tile& values) {
    constexpr int kEach = Softmax::Scores::kColumns / kSteps;
    Softmax& softmax = step.softmax;
    const auto exponent = step.prepare(tile);
    Message& message = outbox.acquire();
    typename Softmax::Probs probs;
    UNROLL
    for (int k = 0; k < kSteps; ++k) {
      step.exponentiate(exponent, {k * kEach, (k + 1) * kEach});
      auto& own = probs.at[k][0] =
          Config::ScoreAtom::to_a(&step.scores.at(0, 0), k * kWgmmaK, lane());
      message.probs[k][lane()] = bit_cast<uint4>(own);
      if (k == kSteps - 1) {
        message.statistics[lane()] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0],
                                      softmax.row_sum[1]};
        ptx::mbarrier_arrive(outbox.full());
      }
      fence_operand(own.quarters);
      wgmma_fence(softmax.accum.mma.accum);
      Wgmma<typename Config::In, kColumns>::run(softmax.accum.mma.accum, own.quarters,
                                                values.across(0, k * kWgmmaK));
      fence_operand(step.scores.mma.accum);
    }
  }

  template <typename Inbox>
  static FUNC void add_second(Softmax& softmax, Inbox& inbox, const Tile& values) {
    const Message& message = inbox.take();
    typename Softmax::Probs probs;
    UNROLL
    for (int k = 0; k < kSteps; ++k)
      probs.at[k][0] = bit_cast<typename Softmax::Atom::A>(message.probs[k][lane()]);
    const float4 statistics = message.statistics[lane()];
    ptx::mbarrier_arrive(inbox.barriers.empty);
    // After the first tile, a row's maximum seldom changes.
    if (!__all_sync(kAllLanes,
                    softmax.row_max[0] == statistics.x && softmax.row_max[1] == statistics.y)) {
      softmax.rescale(0, SoftmaxFinalize<Config>::exp_diff(softmax.row_max[0], statistics.x));
      softmax.rescale(1, SoftmaxFinalize<Config>::exp_diff(softmax.row_max[1], statistics.y));
    }
    softmax.row_max[0] = statistics.x, softmax.row_max[1] = statistics.y;
    softmax.row_sum[0] = statistics.z, softmax.row_sum[1] = statistics.w;
    UNROLL
    for (int k = 0; k < kSteps; ++k) fence_operand(probs.at[k][0].quarters);
    wgmma_fence(softmax.accum.mma.accum);
    UNROLL
    for (int k = 0; k < kSteps; ++k) {
      Wgmma<typename Config::In, kColumns>::run(softmax.accum.mma.accum, probs.at[k][0].quarters,
                                                values.across(kColumns, k * kWgmmaK));
    }
  }

  static FUNC void store(const AttentionCall& call, const AttentionWorkTile& work_tile,
                         Softmax& softmax, int first_column) {
    if (work_tile.q_tile.is_bad) softmax.set_to_nan();
    softmax.finish();
    if (uniform(softmax.accum.mma.first_row >= work_tile.q_tile.rows)) return;
    if (uniform(work_tile.parts) > 1) return store_part(call, work_tile, softmax);
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i)
      store_result_row(call, work_tile, softmax, i, first_column);
  }

  // As PartialRecord::store, but neighbouring lanes trade pairs, so that each stores 16 bytes. With
  // records this large, the number of requests to L2 sets the time.
  static FUNC void store_part(const AttentionCall& call, const AttentionWorkTile& work_tile,
                              Softmax& softmax) {
    const bool is_odd = lane() % 2;
    UNROLL
    for (int i = 0; i < Softmax::kRows; ++i) {
      const int row = softmax.accum.row(i);
      const bool exists = row < work_tile.q_tile.rows;
      float* record =
          static_cast<float*>(const_cast<void*>(call.arrays.partials)) +
          PartialRecord::offset(call.params, work_tile.record,
                                call.first_row(work_tile.q_tile) + row, work_tile.kv_head);
      if (exists) PartialRecord::store_header(record, softmax, i);
      const int own_column = softmax.accum.column(0) + (is_odd ? 6 : 0);
      UNROLL
      for (int j = 0; j < Softmax::Accum::kColumns; j += 4) {
        Pack<float, 4> quad;
        UNROLL
        for (int e = 0; e < 2; ++e) {
          const float left = softmax.accum.at(i, j + e), right = softmax.accum.at(i, j + 2 + e);
          const float traded = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
          quad.at[e] = is_odd ? traded : left;
          quad.at[2 + e] = is_odd ? right : traded;
        }
        const int column = own_column + 4 * j;
        if (exists && column < Config::kValueSize)
          write_pack(record + PartialRecord::kHeader + column, quad);
      }
    }
  }
};

}  // namespace glass
