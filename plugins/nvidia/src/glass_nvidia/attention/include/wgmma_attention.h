// Warp-specialized attention with wgmma and TMA, for prefill and for prefill mixed with decodes.
#pragma once

#include "attention_consumer.h"
#include "attention_loaders.h"
#include "pipeline.h"
#include "row_loader.h"  // For the enum Rows, which the configuration names.
#include "scheduler_pipeline.h"
#include "warp_specialization.h"

namespace glass {

template <typename Config>
struct WgmmaAttention {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Warps = WarpSpecialization<Config::BM>;
  using KeyLoader = PageLoader<Config, Config::kWidth>;
  using ValueLoader = PageLoader<Config, Config::kValueWidth>;
  enum Producer { kScheduler, kQueries, kKeys, kValues };

  struct Shared {
    SwizzledTile<Config::BM, Config::kWidth> queries[Config::kQueryStages];
    typename KeyLoader::Tile keys[Config::kStages];
    typename ValueLoader::Tile values[Config::kStages];
    SchedulerPipeline<AttentionWorkTile> scheduler_pipeline;
    PipelineBarriers<Config::kQueryStages> of_queries;
    PipelineBarriers<Config::kStages> of_keys, of_values;
    // The mbarrier for a tile of V that its loader must clean before the consumers may read it.
    ptx::uint64 unclean;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& k, const ptx::TensorMap& v,
                       const Arrays& arrays, const Params& params) {
    const AttentionCall call{arrays, params};
    const auto set_up = [&] {
      ptx::prefetch_tensormap(&k);
      ptx::prefetch_tensormap(&v);
      shared.scheduler_pipeline.initialise(Warps::kConsumerWarps + kWarpgroupWarps - 1);
      shared.of_queries.initialise(Warps::kConsumerWarps);
      shared.of_keys.initialise(Warps::kConsumerWarps);
      shared.of_values.initialise(Warps::kConsumerWarps);
      ptx::mbarrier_init(&shared.unclean, 1);
    };
    const auto produce = [&](int warp) {
      if (warp == kScheduler) return schedule(shared, call);
      if (warp == kQueries) return produce_q(shared, call);
      if (warp == kKeys) return produce_k(shared, KeyLoader{call, k});
      produce_v(shared, ValueLoader{call, v});
    };
    Warps::run(set_up, produce, [&](int warp) {
      AttentionConsumer<Config> consumer{
          call,
          {warp, pipeline_consumer(shared.queries, shared.of_queries),
           pipeline_consumer(shared.keys, shared.of_keys),
           pipeline_consumer(shared.values, shared.of_values)}};
      for_each_work_tile(shared.scheduler_pipeline,
                         [&](const AttentionWorkTile& work_tile) { consumer.run(work_tile); });
    });
  }

  // The blocks divide between the two queues in proportion to their work. A block moves to the
  // other queue when its own is empty.
  static FUNC void schedule(Shared& shared, const AttentionCall& call) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Schedule queues(call);
    // Multiples of the golden ratio spread the blocks that prefer thin work evenly over the SMs.
    const bool prefers_thin = blockIdx.x * 0x9e3779b9u * 0x1p-32f < queues.header->thin_share;
    bool is_thin = prefers_thin, is_over = false;
    for (unsigned iteration = 0; !is_over; ++iteration) {
      shared.scheduler_pipeline.post(iteration, [&] {
        AttentionWorkTile work_tile = queues.take(is_thin);
        if (work_tile.is_end() && is_thin == prefers_thin)
          work_tile = queues.take(is_thin = !is_thin);
        is_over = work_tile.is_end();
        return work_tile;
      });
    }
  }

  static FUNC void produce_q(Shared& shared, const AttentionCall& call) {
    auto ring = pipeline_producer(shared.queries, shared.of_queries);
    for_each_work_tile(shared.scheduler_pipeline, [&](const AttentionWorkTile& work_tile) {
      if (work_tile.length() == 0) return;
      load_queries<Config>(call, work_tile, ring.acquire());
      arrive_as_warp(ring.full());
    });
  }

  // It releases the scheduler pipeline only when its work tile is nearly loaded. If the block took
  // its next work tile sooner, it could take it away from an idle block.
  static FUNC void produce_k(Shared& shared, KeyLoader loader) {
    auto ring = pipeline_producer(shared.keys, shared.of_keys);
    for (unsigned iteration = 0;; ++iteration) {
      const AttentionWorkTile work_tile = shared.scheduler_pipeline.take(iteration);
      if (work_tile.is_end()) return;
      if (work_tile.length() == 0) shared.scheduler_pipeline.release();
      auto next = loader.look_up(work_tile, work_tile.tiles.first);
      for (int tile = work_tile.tiles.first; tile < work_tile.tiles.end; ++tile) {
        if (tile == work_tile.tiles.end - 1) shared.scheduler_pipeline.release();
        const auto box = next;
        next = loader.look_up(work_tile, tile + 1);
        auto& slot = ring.acquire();
        loader.start(slot, box, work_tile.kv_head, ring.full());
      }
    }
  }

  static FUNC void produce_v(Shared& shared, ValueLoader loader) {
    auto ring = pipeline_producer(shared.values, shared.of_values);
    unsigned cleaned = 0;
    for_each_work_tile(shared.scheduler_pipeline, [&](const AttentionWorkTile& work_tile) {
      const SeenKeys<Config> seen_keys(loader.call, work_tile.q_tile);
      auto next = loader.look_up(work_tile, work_tile.tiles.first);
      int next_seen = seen_keys.of(work_tile.tiles.first);
      for (int tile = work_tile.tiles.first; tile < work_tile.tiles.end; ++tile) {
        const auto box = next;
        const int seen = next_seen;
        next = loader.look_up(work_tile, tile + 1);
        next_seen = seen_keys.of(tile + 1);
        const bool has_bad_page = __any_sync(kAllLanes, loader.is_bad(box));
        const bool is_unclean =
            has_bad_page | (Config::has_mask ? seen_keys.lack_any(seen)
                                             : loader.has_unused_slots(work_tile, tile));
        auto& slot = ring.acquire();
        loader.start(slot, box, work_tile.kv_head, is_unclean ? &shared.unclean : ring.full());
        if (!is_unclean) continue;
        ptx::mbarrier_wait(&shared.unclean, cleaned++ % 2);
        ValueLoader::clear_unused_slots(slot, [&](int key) {
          return Config::has_mask ? seen_keys.has(seen, key)
                                  : work_tile.counted.has(tile * Config::BN + key);
        });
        if (has_bad_page) loader.report_bad_page(slot);
        ptx::fence_proxy_async();
        arrive_as_warp(ring.full());
      }
    });
  }
};

}  // namespace glass
