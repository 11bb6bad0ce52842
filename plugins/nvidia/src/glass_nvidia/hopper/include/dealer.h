// The persistent tile scheduler of the products. Every block counts through the same jobs and keeps
// its own, so it needs no scratch and no launch before it.
#pragma once

#include "basics.h"
#include "warp.h"

namespace glass {

// For a whole warp. Jobs go out along the blocks and then back, so that if the short ones come
// last, those blocks that have had short ones get what is left over.
struct Dealer {
  int64 dealt = 0, next = blockIdx.x;
  bool goes_back = false;

  // The jobs lie in bins, of which bin i has count(i). Calls take(bin, index) for this block's.
  // It leaves out the first `skipped`, and deals no more than `most`.
  template <typename Count, typename Take>
  FUNC void deal(int bins, Count count, Take take, int skipped = 0, int64 most = int64(1) << 62) {
    const int64 limit = dealt + most;
    int64 counted = dealt - skipped;
    for (int first = 0; first < bins && counted < limit; first += kWarp) {
      const int own = first + lane() < bins ? count(first + lane()) : 0;
      const int64 end = counted + sum_up_to_own_lane<int64>(own);
      for (int holder; (holder = first_lane(next < smaller(end, limit))) >= 0; advance())
        take(first + holder, __shfl_sync(kAllLanes, int(next - (end - own)), holder));
      counted = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
    dealt = smaller(larger(counted, dealt), limit);
  }

  // The blocks that have had one job fewer than the others.
  FUNC int left_in_round() const { return (gridDim.x - unsigned(dealt) % gridDim.x) % gridDim.x; }

  FUNC void advance() {
    next += 2 * (goes_back ? blockIdx.x : gridDim.x - 1 - blockIdx.x) + 1;
    goes_back = !goes_back;
  }
};

}  // namespace glass
