// How the lanes of a simdgroup share a matrix, in simdgroup_matrix and in NAX alike.
//
// Apple does not specify it. This is the layout that MLX relies on, and a first use tests it.
#pragma once

#include "basics.h"

namespace glass {

// A lane holds runs of kRun neighbours in a row. They lie in kRows / 8 rows, 8 apart; and that
// pattern, which is 4 runs wide, repeats to the right.
template <int kRows, int kRun>
struct LaneLayout {
  static FUNC int row(int lane, int e) {
    return lane / 16 * 4 + lane / 2 % 4 + e / kRun % (kRows / 8) * 8;
  }

  static FUNC int column(int lane, int e) {
    return (lane / 8 % 2 * 2 + lane % 2 + e / kRun / (kRows / 8) * 4) * kRun + e % kRun;
  }

  // A lane's share of the matrix whose corner is (top, left).
  template <typename T, int kCount, typename Source>
  static FUNC Pack<T, kCount> load(Source tile, int top, int left, int lane) {
    Pack<T, kCount> share;
    UNROLL
    for (int e = 0; e < kCount; ++e) {
      share.at[e] = static_cast<T>(*tile.at(top + row(lane, e), left + column(lane, e)));
    }
    return share;
  }
};

}  // namespace glass
