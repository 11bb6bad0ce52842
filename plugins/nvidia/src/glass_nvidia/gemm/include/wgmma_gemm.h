// A dense GEMM, or a batch of them, on wgmma_gemm_mainloop.h.
#pragma once

#include "wgmma_gemm_mainloop.h"

namespace glass {

template <typename Config>
struct DenseWork : DefaultWork {
  using Arrays = Operands;
  using Params = GemmParams;
  // One warp cannot start the loads of a small tile as fast as they are used.
  CONST int kLoaders = Config::BN <= kBlockSize ? 2 : 1;

  const Arrays& operands;
  const Params& gemm;

  template <typename Take>
  FUNC void assign(TileScheduler& scheduler, Take take) const {
    const TileGrid<Config::BN> grid{{0, int(gemm.m)}, int(gemm.n), {0, int(gemm.k)}};
    scheduler.assign(
        int(gemm.batch.count), [&](int) { return grid.count(); },
        [&](int problem, int index) { take(grid.at(index, problem)); });
  }

  FUNC Output<Config> output(const GemmWorkTile& work_tile) const {
    return {gemm, operands, work_tile.problem};
  }
};

template <typename Config>
using WgmmaGemm = WgmmaGemmMainloop<Config, DenseWork<Config>>;

}  // namespace glass
