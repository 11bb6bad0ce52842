// Groups of rows, each times its own b, on wgmma_gemm_mainloop.h. A tile may load rows of the next
// group, but stores only its own.
#pragma once

#include "experts.h"
#include "wgmma_gemm_mainloop.h"

namespace glass {

template <typename Config>
struct GroupedWork : DefaultWork {
  using Arrays = KernelArrays;
  using Params = KernelParams;

  struct Plain {
    CONST bool kIsEncoded = false;
  };

  const Arrays& arrays;
  const Params& params;

  FUNC Groups groups() const { return expert_groups(arrays, params); }

  FUNC TileGrid<Config::BN> grid(int group) const {
    const Span rows{groups().start(group), groups().start(group + 1)};
    return {rows, int(params.gemm.n), {0, int(params.gemm.k)}};
  }

  template <typename Take>
  FUNC void assign(TileScheduler& scheduler, Take take) const {
    if (!are_offsets_valid(groups())) return;
    scheduler.assign(
        groups().count, [&](int group) { return grid(group).count(); },
        [&](int group, int index) { take(grid(group).at(index, 0, group)); });
  }

  FUNC Output<Config> output(const GemmWorkTile& work_tile) const {
    return {params.gemm, expert_operands<Plain>(arrays, params, work_tile.expert), 0};
  }

  FUNC void clear(int warp, int warps) const {
    clear_ungrouped(output({}), groups(), params.error, warp, warps);
  }
};

template <typename Config>
using WgmmaGrouped = WgmmaGemmMainloop<Config, GroupedWork<Config>>;

}  // namespace glass
