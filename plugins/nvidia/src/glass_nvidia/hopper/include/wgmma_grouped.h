// Groups of rows, each times its own b, on wgmma_product.h. A tile may load rows of the next group,
// but stores only its own.
#pragma once

#include "experts.h"
#include "wgmma_product.h"

namespace glass {

template <typename Config>
struct GroupedWork : PlainWork {
  using Arrays = ExpertArrays<Config>;
  using Params = ExpertParams<Config>;

  const Arrays& arrays;
  const Params& params;

  FUNC Groups groups() const { return params.groups(arrays); }

  FUNC TileGrid<Config::BN> grid(int group) const {
    const Span rows{groups().start(group), groups().start(group + 1)};
    return {rows, int(params.product.n), {0, int(params.product.k)}};
  }

  template <typename Take>
  FUNC void deal(Dealer& dealer, Take take) const {
    dealer.deal(
        groups().count, [&](int group) { return grid(group).count(); },
        [&](int group, int index) { take(grid(group).at(index, 0, group)); });
  }

  FUNC Output<Config> output(const ProductJob& job) const {
    return {params.product, params.operands(arrays, job.expert), 0};
  }

  // The rows before the first group, and those after the last.
  FUNC void clear(int warp, int warps) const {
    clear_rows(grid(-1).rows, warp, warps);
    clear_rows(grid(groups().count).rows, warp, warps);
  }

  FUNC void clear_rows(Span rows, int warp, int warps) const {
    constexpr int kRows = 2;
    for (int row = rows.first + warp * kRows; row < rows.end; row += warps * kRows)
      glass::clear(output({}), row, smaller(rows.end - row, kRows), 0, int(params.product.n));
  }
};

template <typename Config>
using WgmmaGrouped = WgmmaProduct<Config, GroupedWork<Config>>;

}  // namespace glass
