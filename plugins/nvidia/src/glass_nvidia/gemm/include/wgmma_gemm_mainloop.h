// The warp roles, the TMA loader and the mainloop that the wgmma GEMMs share.
//
// The policy `Work` is constructed from its `Arrays` and `Params`. Besides what it inherits from
// DefaultWork, it has assign(scheduler, take), which calls take(work_tile) for each of this block's
// work tiles, and output(work_tile).
#pragma once

#include "operand_tile.h"
#include "pipeline.h"
#include "scheduler_pipeline.h"
#include "staged_output.h"
#include "tile_scheduler.h"
#include "warp_specialization.h"

namespace glass {

struct DefaultWork {
  // Whether a work tile's range of k may start or end inside a K step.
  CONST bool kHasPartialK = false;
  // Whether small work tiles load two K steps per stage. `has_step` must then agree on both.
  CONST bool kDoublesSteps = false;
  // The warps that load. The other two or one have time to `clear`.
  CONST int kLoaders = 1;

  // Whether a K step is computed, and not masked.
  FUNC bool has_step(const GemmWorkTile&, int) const { return true; }
  // Writes the parts of the result that no work tile covers. `warps` warps share that.
  FUNC void clear(int warp, int warps) const {}
};

template <typename Config, typename Work>
struct WgmmaGemmMainloop {
  using Arrays = typename Work::Arrays;
  using Params = typename Work::Params;
  using Warps = WarpSpecialization<kBlockSize>;
  using A = OperandTile<Config::kAcrossA, kBlockSize>;
  using B = OperandTile<Config::kAcrossB, Config::BN>;
  // The width of a work tile that is not wide.
  CONST int kNarrow = smaller<int>(Config::BN, kBlockSize);
  enum Producer { kScheduler, kFirstLoader, kFirstCleaner = kFirstLoader + Work::kLoaders };

  struct Step {
    A a;
    B b;
  };

  struct Shared {
    Step steps[Config::kStages];
    typename StagedOutput<Config>::Stage outputs[Warps::kConsumerWarps];
    SchedulerPipeline<GemmWorkTile> scheduler_pipeline;
    PipelineBarriers<Config::kStages> of_steps;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& a, const ptx::TensorMap& b,
                       const Arrays& arrays, const Params& params) {
    const Work work{{}, arrays, params};
    const auto set_up = [&] {
      ptx::prefetch_tensormap(&a);
      ptx::prefetch_tensormap(&b);
      shared.scheduler_pipeline.initialise(Warps::kConsumerWarps + Work::kLoaders);
      shared.of_steps.initialise(Warps::kConsumerWarps);
    };
    const auto produce = [&](int warp) {
      constexpr int kCleaners = kWarpgroupWarps - kFirstCleaner;
      if (warp == kScheduler) return schedule(shared, work);
      if (warp < kFirstCleaner) return load(shared, work, a, b, warp - kFirstLoader);
      work.clear(blockIdx.x * kCleaners + warp - kFirstCleaner, gridDim.x * kCleaners);
    };
    Warps::run(set_up, produce, [&](int warp) { consume(shared, work, warp); });
  }

  // A work tile that would fill only half of a stage loads two K steps into each, to keep as many
  // bytes in flight. The second step takes the place of the rows and columns that it lacks.
  static FUNC bool has_double_steps(const GemmWorkTile& work_tile) {
    return Work::kDoublesSteps && Config::BN > kBlockSize && work_tile.rows <= kWgmmaM &&
           !work_tile.is_wide();
  }

  static FUNC int slots_of(const GemmWorkTile& work_tile) {
    return has_double_steps(work_tile) ? ceil_div(work_tile.steps, 2) : work_tile.steps;
  }

  static FUNC void schedule(Shared& shared, const Work& work) {
    unsigned iteration = 0;
    const auto send = [&](const GemmWorkTile& work_tile) {
      shared.scheduler_pipeline.post(iteration++, [&] { return work_tile; });
    };
    TileScheduler scheduler;
    work.assign(scheduler, send);
    send({});
  }

  static FUNC void load(Shared& shared, const Work& work, const ptx::TensorMap& a,
                        const ptx::TensorMap& b, int warp) {
    auto ring = pipeline_producer(shared.steps, shared.of_steps);
    for_each_work_tile(shared.scheduler_pipeline, [&](const GemmWorkTile& work_tile) {
      UNROLL_BY(1)
      for (int step = 0, missing = slots_of(work_tile); missing > 0;
           step += 1 + has_double_steps(work_tile)) {
        if (!work.has_step(work_tile, step)) continue;
        --missing;
        if (Work::kLoaders > 1 && !ring.has_turn(warp, Work::kLoaders)) continue;
        Step& slot = ring.acquire();
        if (ptx::elect())
          start_step(slot, ring.full(), a, b, work.output(work_tile).gemm, work_tile, step);
        __syncwarp();
      }
    });
  }

  // Called by one lane.
  static FUNC void start_step(Step& slot, ptx::uint64* landed, const ptx::TensorMap& a,
                              const ptx::TensorMap& b, const GemmParams& gemm,
                              const GemmWorkTile& work_tile, int step) {
    // An operand that the batch shares has one matrix in its map.
    const int a_matrix = gemm.a.batch[Config::kRank - 1] ? work_tile.problem : 0;
    const int b_matrix = gemm.b.batch[Config::kRank - 1] ? work_tile.problem : work_tile.expert;
    const bool is_double = has_double_steps(work_tile);
    const int rows = is_double ? kBlockSize : round_up(work_tile.rows, A::kBox);
    const int columns = is_double || work_tile.is_wide() ? Config::BN : kNarrow;
    ptx::mbarrier_arrive_expect_tx(landed, 2 * (rows + columns) * kStepK);
    UNROLL
    for (int place = 0; place < kBlockSize; place += A::kBox) {
      const int row = work_tile.row + (is_double ? 0 : place),
                k = work_tile.k_of(step + (is_double && place > 0));
      if (place < rows) slot.a.load_box(place, a, landed, a_matrix, row, k);
    }
    UNROLL
    for (int place = 0; place < Config::BN; place += B::kBox) {
      const int second = place / kBlockSize, k = work_tile.k_of(step + (is_double && second > 0));
      const int column =
          (is_double ? work_tile.columns[0] : work_tile.columns[second]) + place % kBlockSize;
      if (place < columns) slot.b.load_box(place, b, landed, b_matrix, column, k);
    }
  }

  static FUNC void consume(Shared& shared, const Work& work, int warp) {
    auto ring = pipeline_consumer(shared.steps, shared.of_steps);
    for_each_work_tile(shared.scheduler_pipeline, [&](const GemmWorkTile& work_tile) {
      if (!Work::kHasPartialK && warp / kWarpgroupWarps * kWgmmaM >= uniform(work_tile.rows)) {
        for (int step = uniform(slots_of(work_tile)); step > 0; --step) ring.skip();
      } else if (Config::BN > kBlockSize && uniform(work_tile.is_wide())) {
        multiply<Config::BN>(shared, work, work_tile, ring, warp);
      } else if (has_double_steps(work_tile)) {
        multiply<kNarrow, 2>(shared, work, work_tile, ring, warp);
      } else {
        multiply<kNarrow>(shared, work, work_tile, ring, warp);
      }
    });
  }

  // One step's wgmmas run while the next step is awaited and issued.
  template <int kN, int kStepsPerStage = 1>
  static FUNC void multiply(Shared& shared, const Work& work, const GemmWorkTile& work_tile,
                            PipelineConsumer<Step, Config::kStages>& ring, int warp) {
    const int steps = uniform(slots_of(work_tile)), first_row = warp / kWarpgroupWarps * kWgmmaM;
    const int top = warp * (kWgmmaM / kWarpgroupWarps);
    StagedOutput<Config>::template prefetch_terms<kN>(work.output(work_tile), work_tile, top);
    float accum[kN / 2] = {};
    UNROLL_BY(1)
    for (int step = 0; step < steps; ++step) {
      Step& slot = ring.take();
      if (Work::kHasPartialK) trim(slot, work_tile, step, warp);
      wgmma_fence(accum);
      UNROLL
      for (int deep = 0; deep < kStepsPerStage * kStepK; deep += kWgmmaK) {
        const int second = deep / kStepK, k = deep % kStepK;
        Wgmma<typename Config::In, kN>::run(accum, slot.a.at(first_row + second * kWgmmaM, k),
                                            slot.b.at(second * kBlockSize, k));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) ring.release(1);
    }
    wgmma_wait<0>();
    fence_operand(accum);
    if (steps > 0) ring.release();
    const StagedOutput<Config> output{work.output(work_tile), shared.outputs[warp]};
    output.store(accum, work_tile, top);
  }

  // Called by all consumers. Zeroes both operands outside the work tile's range of k, since either
  // may hold NaN there.
  static FUNC void trim(Step& slot, const GemmWorkTile& work_tile, int step, int warp) {
    constexpr int kThreads = Warps::kConsumerWarps * kWarp;
    const Span kept{work_tile.k_range.first - work_tile.k_of(step),
                    work_tile.k_range.end - work_tile.k_of(step)};
    if (uniform(kept.has(0) && kept.has(kStepK - 1))) return;
    slot.a.template clear_outside<kThreads>(kept, warp * kWarp + lane());
    slot.b.template clear_outside<kThreads>(kept, warp * kWarp + lane());
    ptx::fence_proxy_async();
    ptx::bar_sync<kThreads>(1);
  }
};

}  // namespace glass
