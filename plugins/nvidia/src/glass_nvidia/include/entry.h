// The CUDA entry point of a kit kernel.
#pragma once

#include "basics.h"

// Left to itself, the compiler spills on Ampere and Ada to fit one more block on a core.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
#define GLASS_LAUNCH_BOUNDS(threads) __launch_bounds__(threads, 1)
#else
#define GLASS_LAUNCH_BOUNDS(threads) __launch_bounds__(threads)
#endif

#define GLASS_ENTRY(name, Kernel, Config)                                              \
  extern "C" __global__ void GLASS_LAUNCH_BOUNDS(Config::kThreads)                     \
      name(const Kernel<Config>::Arrays arrays, const Kernel<Config>::Params params) { \
    extern __shared__ __align__(16) char shared[];                                     \
    const int index = threadIdx.x;                                                     \
    __builtin_assume(0 <= index && index < Config::kThreads);                          \
    Kernel<Config>::run(glass::Worker{blockIdx.x, index, shared}, arrays, params);     \
  }
