// What the kit needs of Metal. MLX puts its own utility header in front of this one.
#pragma once

#include <metal_stdlib>

// The kit spells out each fused multiply-add, so that no two kernels contract differently.
#pragma METAL fp contract(off)

#define FUNC inline __attribute__((always_inline))
#define CONST static constant constexpr
#define GLOBAL device
#define SHARED threadgroup
#define THREAD thread
#define GLASS_PRAGMA(text) _Pragma(#text)
#define UNROLL GLASS_PRAGMA(clang loop unroll(full))
#define UNROLL_BY(count) GLASS_PRAGMA(clang loop unroll_count(count))

namespace glass {

using int64 = long;

CONST int kWarp = 32;

template <typename To, typename From>
FUNC To bit_cast(From value) {
  return as_type<To>(value);
}

namespace math {

FUNC float fma(float x, float y, float z) { return metal::fma(x, y, z); }
FUNC float exp(float x) { return metal::precise::exp(x); }
FUNC float exp2(float x) { return metal::precise::exp2(x); }
FUNC float reciprocal(float x) { return 1 / x; }
FUNC float abs(float x) { return metal::abs(x); }
FUNC float min(float x, float y) { return metal::fmin(x, y); }
FUNC float max(float x, float y) { return metal::fmax(x, y); }

}  // namespace math

FUNC void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
FUNC float shuffle(float value, int lane) { return metal::simd_shuffle(value, ushort(lane)); }

// Packs move element by element, for the compiler to join. A lazy array may turn out to start at
// any element of its buffer, so no wider alignment can be promised.
template <typename Pack, typename Pointer>
FUNC Pack load_pack(Pointer from) {
  Pack pack;
  UNROLL
  for (int i = 0; i < Pack::kSize; ++i) pack.at[i] = from[i];
  return pack;
}

template <typename Pack, typename Pointer>
FUNC void store_pack(Pointer to, THREAD const Pack& pack) {
  UNROLL
  for (int i = 0; i < Pack::kSize; ++i) to[i] = pack.at[i];
}

template <typename Pack, typename To, typename From>
FUNC void copy_pack(To to, From from) {
  store_pack(to, load_pack<Pack>(from));
}

// A copy from device to threadgroup memory goes through registers: `begin` loads and `end` stores.
// If not `valid`, it reads nothing and writes zeros.
template <typename Pack, bool kCached = false>
struct Copy {
  Pack pack;

  template <typename T>
  FUNC void begin(SHARED T*, GLOBAL const T* from, bool valid = true) THREAD {
    pack = valid ? load_pack<Pack>(from) : Pack{};
  }

  template <typename T>
  FUNC void end(SHARED T* to) const THREAD {
    store_pack(to, pack);
  }
};

FUNC void copy_commit() {}

template <int kPending>
FUNC void copy_wait() {}

// A kernel of MLX's can write only to its result.
FUNC void store_to_host(int64, int) {}

// Hints that have no effect here.
FUNC void prefetch(GLOBAL const void*) {}
FUNC void let_next_kernel_start() {}
FUNC void wait_for_previous_kernel() {}

}  // namespace glass
