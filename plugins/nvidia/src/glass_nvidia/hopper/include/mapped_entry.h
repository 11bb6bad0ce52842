// The entry point of a kernel that takes two tensor maps. Its shared memory is its `Shared`.
#pragma once

#include "basics.h"
#include "hopper_ptx.h"

namespace glass {

template <typename Kernel>
struct Arguments {
  typename Kernel::Arrays arrays;
  typename Kernel::Params params;
};

}  // namespace glass

#define GLASS_ENTRY(name, Kernel, Config)                                                  \
  static_assert(sizeof(Kernel<Config>::Shared) <= Config::kSharedBytes, "too little");     \
  extern "C" __global__ void __launch_bounds__(Config::kThreads,                           \
                                               glass::larger(Config::kResident, 1))        \
      name(const __grid_constant__ ptx::TensorMap first,                                   \
           const __grid_constant__ ptx::TensorMap second,                                  \
           const __grid_constant__ glass::Arguments<Kernel<Config>> given) {               \
    extern __shared__ __align__(1024) char shared[];                                       \
    Kernel<Config>::run(*reinterpret_cast<Kernel<Config>::Shared*>(shared), first, second, \
                        given.arrays, given.params);                                       \
  }
