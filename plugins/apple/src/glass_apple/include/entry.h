// The function that launch.metal.in calls for a kit kernel. A long launch has several rows of
// threadgroups, and the last may be too long. With numbers that are all zero it does nothing.
#pragma once

#include "basics.h"

namespace glass {

template <typename Kernel, typename Config>
struct Entry {
  template <typename... Pointers>
  static FUNC void enter(GLOBAL const int64* numbers, uint3 group, int index, SHARED char* shared,
                         Pointers... arrays) {
    using Params = typename Kernel::Params;
    const int64 block = int64(group.y) * Config::kBlocksPerRow + group.x;
    const int64 blocks = numbers[sizeof(Params) / sizeof(int64)];
    if (block >= blocks) return;
    const Params params = *reinterpret_cast<GLOBAL const Params*>(numbers);
    Kernel::run(Worker{block, index, shared}, typename Kernel::Arrays{arrays...}, params);
  }

  // The arrays come first, and only a last parameter can be a pack. So they go to the back.
  template <typename T, typename U, typename... Rest>
  static FUNC void enter(GLOBAL T* first, GLOBAL U* second, Rest... rest) {
    enter(second, rest..., first);
  }
};

}  // namespace glass

#define GLASS_ENTRY(name, Kernel, Config)                      \
  template <typename... Arguments>                             \
  FUNC void name(Arguments... arguments) {                     \
    glass::Entry<Kernel<Config>, Config>::enter(arguments...); \
  }
