// The pipeline through which a block's scheduler warp passes work tiles to its other warps.
#pragma once

#include "warp.h"

namespace glass {

// The scheduler posts a work tile once every reader has released the one kSlots before. Every lane
// reads it, so every lane arrives. A work tile that `is_end` tells the readers to exit.
template <typename WorkTile, int kSlots = 1>
struct SchedulerPipeline {
  WorkTile work_tiles[kSlots];
  ptx::uint64 full[kSlots], empty[kSlots];

  FUNC void initialise(int reading_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(full + slot, kWarp);
      ptx::mbarrier_init(empty + slot, reading_warps * kWarp);
    }
  }

  // `iteration` counts the work tiles before this one. `make` is called only once the stage is
  // free, and the result of lane `holder` is posted.
  template <typename Make>
  FUNC void post(unsigned iteration, Make make, int holder = 0) {
    ptx::mbarrier_wait(empty + iteration % kSlots, ~(iteration / kSlots) & 1);
    const WorkTile next = make();
    if (lane() == holder) work_tiles[iteration % kSlots] = next;
    ptx::mbarrier_arrive(full + iteration % kSlots);
  }

  FUNC WorkTile take(unsigned iteration) {
    ptx::mbarrier_wait(full + iteration % kSlots, iteration / kSlots & 1);
    return work_tiles[iteration % kSlots];
  }

  FUNC void release(unsigned iteration) { ptx::mbarrier_arrive(empty + iteration % kSlots); }
};

template <typename WorkTile, int kSlots, typename Work>
FUNC void for_each_work_tile(SchedulerPipeline<WorkTile, kSlots>& scheduler_pipeline, Work work) {
  for (unsigned iteration = 0;; ++iteration) {
    const WorkTile work_tile = scheduler_pipeline.take(iteration);
    scheduler_pipeline.release(iteration);
    if (uniform(work_tile.is_end())) return;
    work(work_tile);
    // Without this the compiler treats the loop as divergent, and gives wgmma no uniform registers.
    __syncwarp();
  }
}

}  // namespace glass
