// A block stays on its core, and works through jobs. Its first four warps are producers, each with
// a task of its own. The others are consumers, in groups of four that multiply 64 rows each.
#pragma once

#include "warp.h"
#include "wgmma.h"

namespace glass {

template <int kRows>
struct Roles {
  CONST int kGroups = kRows / kWgmmaM, kConsumerWarps = kGroups * kGroupWarps;
  // The producers give up their registers, and the core's 65,536 go to the sums.
  CONST int kProducerRegisters = kGroups == 2 ? 40 : 32;
  CONST int kConsumerRegisters = (65536 / kGroupThreads - kProducerRegisters) / kGroups / 8 * 8;

  // One thread runs `set_up` first. The others get a producer's number, or a consumer warp's.
  template <typename SetUp, typename Produce, typename Consume>
  static FUNC void run(SetUp set_up, Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
      set_up();
      ptx::fence_proxy_async();
    }
    barrier();
    const int warp = uniform(threadIdx.x / kWarp);
    if (warp < kGroupWarps) {
      ptx::setmaxnreg_dec<kProducerRegisters>();
      produce(warp);
    } else {
      ptx::setmaxnreg_inc<kConsumerRegisters>();
      consume(warp - kGroupWarps);
    }
  }
};

}  // namespace glass
