// The roles of the warps in a persistent block. The first warpgroup's four warps are producers,
// each with its own task. The other warpgroups are consumers, and multiply 64 rows each.
#pragma once

#include "warp.h"
#include "wgmma.h"

namespace glass {

template <int kRows, int kProducerRegisters = kRows == 2 * kWgmmaM ? 40 : 32, int kResident = 1>
struct WarpSpecialization {
  CONST int kWarpgroups = kRows / kWgmmaM, kConsumerWarps = kWarpgroups * kWarpgroupWarps;
  // The producers give up registers, so that most of the SM's 65,536 can hold accumulators.
  // A single consumer on an SM has enough anyway.
  CONST int kStartRegisters = 65536 / kResident / (kWarpgroups + 1) / kWarpgroupThreads / 8 * 8;
  CONST int kConsumerRegisters =
      ((kWarpgroups + 1) * kStartRegisters - kProducerRegisters) / kWarpgroups / 8 * 8;

  // One thread runs `set_up` first. `produce` and `consume` get the warp's index within its role.
  template <typename SetUp, typename Produce, typename Consume>
  static FUNC void run(SetUp set_up, Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
      set_up();
      ptx::fence_proxy_async();
    }
    barrier();
    const int warp = uniform(threadIdx.x / kWarp);
    if (warp < kWarpgroupWarps) {
      if constexpr (kWarpgroups * kResident > 1) ptx::setmaxnreg_dec<kProducerRegisters>();
      produce(warp);
    } else {
      if constexpr (kWarpgroups * kResident > 1) ptx::setmaxnreg_inc<kConsumerRegisters>();
      consume(warp - kWarpgroupWarps);
    }
  }
};

}  // namespace glass
