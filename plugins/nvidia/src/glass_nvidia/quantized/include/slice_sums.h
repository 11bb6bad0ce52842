// Adds the sums of two warps that have each taken half of the K steps of the same columns.
#pragma once

#include "warp.h"

namespace glass {

template <int kCount, int kSlices>
struct SliceSums {};

// In shared memory. The sums pass through it a few at a time, so that it takes no stage's room.
template <int kCount>
struct SliceSums<kCount, 2> {
  CONST int kAtOnce = common_power_of_two(kCount, 8);

  Pack<float, 4> sums[kAtOnce / 4][kWarp];

  // Leaves the total with slice 0. `name` is that of a barrier which only these two warps use.
  FUNC void add_up(float (&accum)[kCount], int slice, int name) {
    UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      ptx::bar_sync<2 * kWarp>(name);
      if (slice == 1) {
        UNROLL
        for (int i = 0; i < kAtOnce; i += 4) {
          const float* own = accum + first + i;
          store_pack(&sums[i / 4][lane()], Pack<float, 4>{{own[0], own[1], own[2], own[3]}});
        }
      }
      ptx::bar_sync<2 * kWarp>(name);
      UNROLL
      for (int i = 0; i < kAtOnce; ++i) accum[first + i] += sums[i / 4][lane()].at[i % 4];
    }
  }
};

}  // namespace glass
