// The function that launch.metal.in calls for a kit kernel. A long launch has several rows of
// threadgroups, and the last may be too long. With numbers that are all zero it does nothing.
#pragma once

#include "product.h"

namespace glass {

template <typename Kernel, typename Config>
FUNC void enter(Operands<Config> operands, GLOBAL const int64* numbers, uint3 group, int index,
                SHARED char* shared) {
  using Params = typename Kernel::Params;
  const int64 block = int64(group.y) * Config::kBlocksPerRow + group.x;
  const int64 blocks = numbers[sizeof(Params) / sizeof(int64)];
  if (block >= blocks) return;
  const Params params = *reinterpret_cast<GLOBAL const Params*>(numbers);
  Kernel::run(Worker{block, index, shared}, operands, params);
}

}  // namespace glass

#define GLASS_ENTRY(name, Kernel, Config)                                                      \
  FUNC void name(GLOBAL const Config::In* a, GLOBAL const Config::In* b,                       \
                 GLOBAL const Config::C* c, GLOBAL const Config::Bias* bias,                   \
                 GLOBAL Config::Out* out, GLOBAL const glass::int64* numbers, uint3 group,     \
                 int index, SHARED char* shared) {                                             \
    glass::enter<Kernel<Config>, Config>({a, b, c, bias, out}, numbers, group, index, shared); \
  }
