// The HIP entry point of a kit kernel. A grid's row holds fewer than 2^32 threads, so a long
// launch has several rows, and the last may be too long.
#pragma once

#include "basics.h"

#define GLASS_ENTRY(name, Kernel, Config)                                                          \
  GLASS_KERNEL(Config::kThreads)                                                                   \
  name(const Kernel<Config>::Arrays arrays, const Kernel<Config>::Params params,                   \
       glass::int64 blocks) {                                                                      \
    const glass::int64 block =                                                                     \
        glass::int64(amdgcn::block_y()) * Config::kBlocksPerRow + amdgcn::block_x();               \
    if (block >= blocks) return;                                                                   \
    Kernel<Config>::run(glass::Worker{block, amdgcn::thread_x(), amdgcn::shared_memory()}, arrays, \
                        params);                                                                   \
  }
