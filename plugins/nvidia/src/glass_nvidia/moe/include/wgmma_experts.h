// Either product of a mixture of experts. The weights are wgmma's `a`, and the rows its `b`, whose
// width can follow the number of rows that an expert has.
//
// The first product gathers its rows from x by cp.async, and all else comes by TMA. Only the rows
// of the second product depend on the first, so it starts to load weights while that ends.
#pragma once

#include "expert_output.h"
#include "operand_tile.h"
#include "pipeline.h"
#include "scheduler_pipeline.h"
#include "warp_specialization.h"

namespace glass {

template <typename Config>
struct WgmmaExperts {
  // wgmma.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;
  using In = typename Config::In;
  using Output = ExpertOutput<Config>;
  CONST int BM = Config::BM, kWarpgroups = Config::kWarpgroups, kRowLoaders = 2;
  using Warps = WarpSpecialization<kWarpgroups * kWgmmaM, 72>;
  using Grid = ExpertGrid<BM, kWarpgroups * Output::kWarpgroupColumns>;
  enum Producer { kScheduler, kRelay, kFirstRowLoader };
  // The height of a TMA box of rows.
  CONST int kBoxRows = 16;

  struct Step {
    OperandTile<Config::kAcross, kWgmmaM> weights[kWarpgroups][2];
    SwizzledTile<BM, kStepK> rows;
  };
  using Ring = PipelineProducer<Step, Config::kStages>;

  struct Shared {
    Step steps[Config::kStages];
    SchedulerPipeline<ExpertTile> scheduler_pipeline;
    PipelineBarriers<Config::kStages> of_steps;
    // For each stage: its gathered rows have landed.
    ptx::uint64 gathered[Config::kStages];
    // By place, if the block ranks the pairs itself.
    int tokens[kWarp];
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& weights, const ptx::TensorMap& rows,
                       const Arrays& arrays, const Params& params) {
    const auto set_up = [&] {
      ptx::prefetch_tensormap(&weights);
      if (!Config::is_first) ptx::prefetch_tensormap(&rows);
      const int loaders = Config::is_first ? kRowLoaders + 1 : 1;
      shared.scheduler_pipeline.initialise(Warps::kConsumerWarps + loaders);
      // A stage is full once its weights and its rows have arrived.
      shared.of_steps.initialise(Warps::kConsumerWarps, 2);
      for (auto& barrier : shared.gathered) ptx::mbarrier_init(&barrier, kRowLoaders * kWarp);
    };
    const auto produce = [&](int warp) {
      wait_for_routing();
      if (warp == kScheduler) return schedule(shared, weights, arrays, params);
      if constexpr (Config::is_first) {
        if (warp == kRelay) return relay(shared, params);
        gather_rows(shared, arrays, params, (warp - kFirstRowLoader) * kWarp + lane());
      } else if (warp == kFirstRowLoader) {
        load_rows(shared, rows, params);
      }
    };
    Warps::run(set_up, produce, [&](int warp) {
      wait_for_routing();
      consume(shared, arrays, params, warp);
    });
  }

  // The second product starts only once the first has seen all earlier kernels end.
  static FUNC void wait_for_routing() {
    if (Config::is_first) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  static FUNC int steps_of(const Params& params) { return ceil_div(params.depth, kStepK); }

  // This warp also loads the weights.
  static FUNC void schedule(Shared& shared, const ptx::TensorMap& weights, const Arrays& arrays,
                            const Params& params) {
    Ring ring{shared.steps, shared.of_steps};
    unsigned iteration = 0;
    const auto send = [&](const ExpertTile& tile) {
      shared.scheduler_pipeline.post(iteration++, [&] { return tile; });
      load_weights(ring, weights, params, uniform(tile.expert), uniform(tile.column));
    };
    if constexpr (Config::is_sorted) {
      assign_sorted<Grid>(arrays.offsets, int(params.ids.experts), params.columns, send);
    } else {
      const RankedPair own(params.ids, arrays.ids);
      shared.tokens[own.place] = params.ids.token_of(lane());
      if (Config::is_first && blockIdx.x == 0 && lane() < params.ids.pairs)
        arrays.places[lane()] = own.place;
      own.assign<Grid>(params.columns, send);
    }
    shared.scheduler_pipeline.post(iteration, [] { return ExpertTile{}; });
  }

  static FUNC void load_weights(Ring& ring, const ptx::TensorMap& map, const Params& params,
                                int expert, int left) {
    UNROLL_BY(1)
    for (int k = 0; k < params.depth; k += kStepK) {
      Step& slot = ring.acquire();
      if (ptx::elect()) {
        ptx::mbarrier_arrive_expect_tx(ring.full(), sizeof(slot.weights));
        UNROLL
        for (int box = 0; box < 2 * kWarpgroups; ++box) {
          const int column = left + (Output::kIsGated ? box / 2 : box) * kWgmmaM;
          slot.weights[box / 2][box % 2].tile.load_box(
              0, 0, map, ring.full(), Config::kAcross ? column : k, Config::kAcross ? k : column,
              Output::kIsGated ? box % 2 : 0, expert);
        }
      }
      __syncwarp();
    }
  }

  // The second product's. Rows past the tile's last reach only sums that are not stored.
  static FUNC void load_rows(Shared& shared, const ptx::TensorMap& map, const Params& params) {
    Ring ring{shared.steps, shared.of_steps};
    wait_for_previous_kernel();
    for_each_work_tile(shared.scheduler_pipeline, [&](const ExpertTile& tile) {
      const int rows = round_up(uniform(tile.rows), kBoxRows), place = uniform(tile.place);
      UNROLL_BY(1)
      for (int k = 0; k < params.depth; k += kStepK) {
        Step& slot = ring.acquire();
        if (ptx::elect()) {
          ptx::mbarrier_arrive_expect_tx(ring.full(), rows * kStepK * sizeof(In));
          UNROLL
          for (int top = 0; top < BM; top += kBoxRows) {
            if (top < rows) slot.rows.load_box(top, 0, map, ring.full(), k, place + top, 0);
          }
        }
        __syncwarp();
      }
    });
  }

  // The first product's. Rows past the tile's last are left as they were.
  static FUNC void gather_rows(Shared& shared, const Arrays& arrays, const Params& params,
                               unsigned thread_id) {
    constexpr int kAcross = kStepK / kVectorElements, kDown = kRowLoaders * kWarp / kAcross;
    static_assert(kDown == 8, "a thread's rows must all have the same swizzle");
    const int own_row = thread_id / kAcross, own_k = thread_id % kAcross * kVectorElements;
    const int* tokens = Config::is_sorted ? arrays.tokens : shared.tokens;
    Ring ring{shared.steps, shared.of_steps};
    for_each_work_tile(shared.scheduler_pipeline, [&](const ExpertTile& tile) {
      unsigned own_tokens[BM / kDown];
      UNROLL
      for (int i = 0; i < BM / kDown; ++i)
        own_tokens[i] = tokens[tile.place + smaller(own_row + i * kDown, tile.rows - 1)];
      UNROLL_BY(1)
      for (int k = own_k, step = steps_of(params); step > 0; k += kStepK, --step) {
        const uint4* first = ring.acquire().rows.at(own_row, own_k);
        const bool exists = k < params.depth;
        unsigned to = ptx::shared_address(first), row_bytes = params.row_bytes;
        const char* from = static_cast<const char*>(arrays.x) + (exists ? k * sizeof(In) : 0);
        // Or the compiler would work these out again for each row, and the warp would fall behind.
        asm volatile("" : "+r"(to), "+r"(row_bytes), "+l"(from));
        UNROLL
        for (int i = 0; i < BM / kDown; ++i) {
          const char* row = from + ptx::uint64(own_tokens[i]) * row_bytes;
          if (i * kDown < tile.rows - own_row)
            ptx::cp_async<kVectorBytes, true>(
                __cvta_shared_to_generic(to + i * kDown * kAcross * kVectorBytes), row,
                exists ? kVectorBytes : 0);
        }
        ptx::cp_async_mbarrier_arrive(shared.gathered + ring.stage());
      }
    });
    copy_commit();
    copy_wait<0>();
  }

  // wgmma sees what cp.async wrote only after a proxy fence. This warp issues it for each stage.
  static FUNC void relay(Shared& shared, const Params& params) {
    unsigned iteration = 0;
    for_each_work_tile(shared.scheduler_pipeline, [&](const ExpertTile&) {
      UNROLL_BY(1)
      for (int step = steps_of(params); step > 0; --step, ++iteration) {
        const int stage = iteration % Config::kStages;
        ptx::mbarrier_wait(shared.gathered + stage, iteration / Config::kStages & 1);
        ptx::fence_proxy_async();
        arrive_as_warp(shared.of_steps.full + stage);
      }
    });
  }

  static FUNC void consume(Shared& shared, const Arrays& arrays, const Params& params, int warp) {
    auto ring = pipeline_consumer(shared.steps, shared.of_steps);
    for_each_work_tile(shared.scheduler_pipeline, [&](const ExpertTile& tile) {
      const Output output(arrays, params, tile, warp);
      multiply_narrowest<16, 32, 64, 96, 112, 128, 144, 160>(uniform(tile.rows), ring, output,
                                                             warp);
    });
  }

  template <int kN, int... kWider>
  static FUNC void multiply_narrowest(int rows, PipelineConsumer<Step, Config::kStages>& ring,
                                      const Output& output, int warp) {
    if constexpr (kN < BM) {
      if (rows > kN) return multiply_narrowest<kWider...>(rows, ring, output, warp);
    }
    multiply<kN>(ring, output, warp);
  }

  // One step's wgmmas run while the next step is awaited and issued.
  template <int kN>
  static FUNC void multiply(PipelineConsumer<Step, Config::kStages>& ring, const Output& output,
                            int warp) {
    float accum[2][kN / 2] = {};
    UNROLL_BY(1)
    for (int step = 0; step < steps_of(output.params); ++step) {
      const Step& slot = ring.take();
      fence_operand(accum[0]);
      wgmma_fence(accum[1]);
      UNROLL
      for (int i = 0; i < 2 * kStepK / kWgmmaK; ++i) {
        const int part = i % 2, k = i / 2 * kWgmmaK;
        Wgmma<In, kN>::run(accum[part], slot.weights[warp / kWarpgroupWarps][part].at(0, k),
                           slot.rows.along(0, k));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) ring.release(1);
    }
    wgmma_wait<0>();
    fence_operand(accum[0]);
    fence_operand(accum[1]);
    ring.release();
    output.store(accum);
  }
};

}  // namespace glass
