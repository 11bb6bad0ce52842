// moe_sum.h, on the sums as expert_output.h stores them.
#pragma once

#include "moe_sum.h"

namespace glass {

// Each 128 columns are in the order of the warps and lanes that computed them.
struct AccumulatorOrder {
  template <typename Out>
  static FUNC void store(Out* row, int64 stride, int64 first, int64 columns,
                         const Pack<Out, 4>& values) {
    const int own = first % 128 / 4;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64 column = first / 128 * 128 + i / 2 * 64 + own / 8 * 16 + i % 2 * 8 + own % 8;
      if (column < columns) row[column * stride] = values.at[i];
    }
  }
};

template <typename Config>
using AccumulatorSum = MoeSum<Config, AccumulatorOrder>;

}  // namespace glass
