// Warp-specialized attention with wgmma and TMA, for prefill and for prefill mixed with decodes.
#pragma once

#include "attention_consumer.h"
#include "attention_loaders.h"
#include "pipeline.h"
#include "scheduler_pipeline.h"
#include "warp_specialization.h"

namespace glass {

template <typename Config>
struct WgmmaAttention {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Warps =
      WarpSpecialization<Config::BM, Config::BM == 2 * kWgmmaM ? 40 : 32, Config::kResident>;
  using KeyLoader = CacheLoader<Config, Config::kHeadSize, Config::kWidth, kHoldsKeys>;
  using ValueLoader = CacheLoader<Config, Config::kValueSize, Config::kValueWidth, kHoldsValues>;
  enum Producer { kScheduler, kQueries, kKeys, kValues };

  struct Shared {
    SwizzledTile<Config::BM, Config::kWidth> queries[Config::kQueryStages];
    typename KeyLoader::Tile keys[Config::kStages];
    typename ValueLoader::Tile values[Config::kStages];
    SchedulerPipeline<AttentionWorkTile, Config::kWorkStages> scheduler_pipeline;
    PipelineBarriers<Config::kQueryStages> of_queries;
    PipelineBarriers<Config::kStages> of_keys, of_values;
    // What each lane of a static scheduler has found.
    AttentionWorkTile found[Config::has_queues ? 1 : kWarp];
    // The loaders' own mbarriers.
    ptx::uint64 keys_landed, values_landed;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& k, const ptx::TensorMap& v,
                       const Arrays& arrays, const Params& params) {
    const AttentionCall call{arrays, params};
    const auto set_up = [&] {
      if constexpr (!Config::is_gathered) {
        ptx::prefetch_tensormap(&k);
        ptx::prefetch_tensormap(&v);
      }
      shared.scheduler_pipeline.initialise(Warps::kConsumerWarps + kWarpgroupWarps -
                                           !Config::is_gathered);
      shared.of_queries.initialise(Warps::kConsumerWarps, kWarp);
      shared.of_keys.initialise(Warps::kConsumerWarps, Config::kLoaderWarps);
      shared.of_values.initialise(Warps::kConsumerWarps, Config::kLoaderWarps);
      ptx::mbarrier_init(&shared.keys_landed, 1);
      ptx::mbarrier_init(&shared.values_landed, 1);
    };
    const auto produce = [&](int warp) {
      const KeyLoader keys{
          call, {k, arrays.k, params.k, warp % Config::kLoaderWarps}, &shared.keys_landed};
      const ValueLoader values{
          call, {v, arrays.v, params.v, warp % Config::kLoaderWarps}, &shared.values_landed};
      if constexpr (Config::is_gathered) {
        warp < Config::kLoaderWarps ? gather_keys(shared, keys, warp) : produce_v(shared, values);
      } else {
        if (warp == kScheduler) return schedule(shared, call);
        if (warp == kQueries) return produce_queries<Config>(shared, call);
        warp == kKeys ? produce_k(shared, keys) : produce_v(shared, values);
      }
    };
    Warps::run(set_up, produce, [&](int warp) {
      AttentionConsumer<Config> consumer{
          call,
          {warp, pipeline_consumer(shared.queries, shared.of_queries),
           pipeline_consumer(shared.keys, shared.of_keys),
           pipeline_consumer(shared.values, shared.of_values)}};
      if constexpr (Config::has_mask && !Config::has_queues) prefetch_first(call);
      for_each_work_tile(shared.scheduler_pipeline,
                         [&](const AttentionWorkTile& work_tile) { consumer.run(work_tile); });
    });
  }

  // While the mask is scanned, the consumers bring the first rows of their first work tile to L2.
  // A masked call is unpaged, so that work tile is known without a search.
  static FUNC void prefetch_first(const AttentionCall& call) {
    using In = typename Config::In;
    constexpr int kLine = 128 / sizeof(In);
    const Params& params = call.params;
    const int index = params.q_tiles - 1 - blockIdx.x / params.kv_heads;
    const int kv_head = blockIdx.x % params.kv_heads, thread = threadIdx.x - kWarpgroupThreads;
    const QueryTile q_tile =
        call.q_tile(index, call.request_of_tile(index, Config::BM), Config::BM, false);
    const auto fetch = [&](const void* array, int64 offset, int size) {
      for (int column = thread % 2 * kLine; column < size; column += 2 * kLine)
        prefetch(static_cast<const In*>(array) + offset + column);
    };
    const Query query = call.query(q_tile, kv_head, thread / 2);
    fetch(call.arrays.q, call.offset(params.q, q_tile.request, query), Config::kHeadSize);
    if (const int key = q_tile.seen.first + thread / 2; key < q_tile.seen.end) {
      fetch(call.arrays.k, params.k.offset(q_tile.request, key, kv_head), Config::kHeadSize);
      fetch(call.arrays.v, params.v.offset(q_tile.request, key, kv_head), Config::kValueSize);
    }
  }

  static FUNC void schedule(Shared& shared, const AttentionCall& call) {
    // After a scan, the wait comes only where its results are read.
    if (Config::has_queues || !Config::has_mask) wait_for_previous_kernel();
    let_next_kernel_start();
    Config::has_queues ? schedule_from_queues(shared, call) : schedule_statically(shared, call);
  }

  static FUNC void schedule_from_queues(Shared& shared, const AttentionCall& call) {
    bool is_over = false;
    for (unsigned iteration = 0; !is_over; ++iteration) {
      shared.scheduler_pipeline.post(iteration, [&] {
        const AttentionWorkTile work_tile = Schedule(call).take_either();
        is_over = work_tile.is_end();
        return work_tile;
      });
    }
  }

  // With no queues, and so no launch before this one, every block goes through all query tiles and
  // keeps its share. Nothing is split, and the blocks are balanced only by their numbers of tiles.
  static FUNC void schedule_statically(Shared& shared, const AttentionCall& call) {
    call.prefetch_lengths(lane());
    call.prefetch_pages(blockIdx.x * kWarp + lane());
    const int kv_heads = call.params.kv_heads;
    AttentionWorkTile& own = shared.found[lane()];
    unsigned iteration = 0, earlier = 0;
    UNROLL_BY(1)
    for (int last = call.params.q_tiles - 1; last >= 0; last -= kWarp) {
      own = whole_q_tile<Config>(call, larger(last - lane(), 0), blockIdx.x == 0);
      const unsigned holders = __ballot_sync(kAllLanes, lane() <= last && !own.is_end());
      const unsigned rank = __popc(holders & (1u << lane()) - 1),
                     count = __popc(holders) * kv_heads;
      // The waves run forth and back over the blocks, so that a long tile is followed by a short
      // one.
      for (;; ++iteration) {
        const unsigned place = iteration % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
        const unsigned ticket = iteration * gridDim.x + place - earlier;
        if (ticket >= count) break;
        own.kv_head = ticket % kv_heads;
        const int holder = first_lane(holders >> lane() & 1 && rank == ticket / kv_heads);
        shared.scheduler_pipeline.post(iteration, [&] { return own; }, holder);
      }
      earlier += count;
    }
    shared.scheduler_pipeline.post(iteration, [] { return AttentionWorkTile{}; });
  }

  // It releases the scheduler pipeline only when its work tile is nearly loaded. If the block took
  // its next work tile sooner, it could take it away from an idle block.
  static FUNC void produce_k(Shared& shared, KeyLoader loader) {
    auto ring = pipeline_producer(shared.keys, shared.of_keys);
    for (unsigned iteration = 0;; ++iteration) {
      const AttentionWorkTile work_tile = shared.scheduler_pipeline.take(iteration);
      if (work_tile.is_end()) return;
      const auto release = [&] { shared.scheduler_pipeline.release(iteration); };
      work_tile.length() > 0 ? loader.load(ring, work_tile, release) : release();
    }
  }

  // Gathering takes all four warps, two for each of K and V. So the first two also do the work that
  // they would otherwise have to themselves.
  static FUNC void gather_keys(Shared& shared, KeyLoader loader, int warp) {
    static_assert(Config::has_queues, "a static scheduler needs a warp of its own");
    auto ring = pipeline_producer(shared.keys, shared.of_keys);
    auto queries = pipeline_producer(shared.queries, shared.of_queries);
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (unsigned iteration = 0;; ++iteration) {
      if (warp == kScheduler)
        shared.scheduler_pipeline.post(iteration,
                                       [&] { return Schedule(loader.call).take_either(); });
      const AttentionWorkTile work_tile = shared.scheduler_pipeline.take(iteration);
      shared.scheduler_pipeline.release(iteration);
      if (uniform(work_tile.is_end())) return;
      if (work_tile.length() == 0) continue;
      if (warp == kQueries) load_queries<Config>(queries, loader.call, work_tile);
      loader.load(ring, work_tile, [] {});
    }
  }

  static FUNC void produce_v(Shared& shared, ValueLoader loader) {
    auto ring = pipeline_producer(shared.values, shared.of_values);
    for_each_work_tile(shared.scheduler_pipeline, [&](const AttentionWorkTile& work_tile) {
      if (work_tile.length() > 0) loader.load(ring, work_tile, [] {});
    });
  }
};

}  // namespace glass
