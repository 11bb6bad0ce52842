// What the kit needs of CUDA. It includes no NVIDIA header, so NVRTC alone compiles it.
#pragma once

#include "ptx.h"

#define FUNC __device__ __forceinline__

#include "prelude_parts.h"

// NVRTC has no __builtin_offsetof.
#ifdef __CUDACC_RTC__
#define GLASS_OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)
#endif

namespace glass {

CONST int kWarp = 32;

struct HalfBits {
  static FUNC ptx::uint16 from(float value) { return ptx::f16_from_f32(value); }
  static FUNC float widen(ptx::uint16 bits) { return ptx::f32_from_f16(bits); }
};

using half = Narrow<HalfBits>;

#if __CUDA_ARCH__ >= 800
struct NativeBfloatBits : BfloatBits {
  static FUNC ptx::uint16 from(float value) { return ptx::bf16_from_f32(value); }
};

using bfloat = Narrow<NativeBfloatBits>;
#else
using bfloat = Narrow<BfloatBits>;
#endif

namespace math {
FUNC float fma(float x, float y, float z) { return ::fmaf(x, y, z); }
FUNC double fma(double x, double y, double z) { return ::fma(x, y, z); }
FUNC float exp(float x) { return ::expf(x); }
FUNC double exp(double x) { return ::exp(x); }
FUNC float exp2(float x) { return ptx::ex2_approx(x); }
FUNC float reciprocal(float x) { return ptx::rcp_approx(x); }
FUNC double reciprocal(double x) { return 1 / x; }
FUNC float abs(float x) { return ::fabsf(x); }
FUNC float min(float x, float y) { return ::fminf(x, y); }
FUNC float max(float x, float y) { return ::fmaxf(x, y); }
FUNC double erfc(double x) { return ::erfc(x); }
}  // namespace math

FUNC void barrier() { __syncthreads(); }
FUNC int compare_and_swap(int* at, int old, int value) { return atomicCAS(at, old, value); }
FUNC void prefetch(const void* address) { ptx::prefetch_l1(address); }
FUNC float shuffle(float value, int lane) { return __shfl_sync(~0u, value, lane); }

template <>
struct WordOf<1> {
  using Type = unsigned char;
};
template <>
struct WordOf<2> {
  using Type = ptx::uint16;
};
template <>
struct WordOf<4> {
  using Type = ptx::uint32;
};
template <>
struct WordOf<8> {
  using Type = uint2;
};
template <>
struct WordOf<16> {
  using Type = uint4;
};

// A copy from global to shared memory. It has arrived after end, copy_commit and copy_wait.
// If not `valid`, it reads nothing and writes zeros. kCached says that the bytes are wanted again
// on this SM, or that a sector's halves go to different places; past L1 that costs two reads.
template <typename Pack, bool kCached = false,
          bool kAsynchronous = (__CUDA_ARCH__ >= 800 && sizeof(Pack) >= 4)>
struct Copy : CopyThroughRegisters<Pack> {};

#if __CUDA_ARCH__ >= 800

template <typename Pack, bool kCached>
struct Copy<Pack, kCached, true> {
  CONST int kBytes = sizeof(Pack);

  FUNC void begin(void* to, const void* from, bool valid = true) {
    ptx::cp_async<kBytes, kBytes == 16 && !kCached>(to, from, valid ? kBytes : 0);
  }
  FUNC void end(void*) const {}
};

FUNC void copy_commit() { ptx::cp_async_commit(); }

// Waits for all of this thread's committed groups but the latest kPending.
template <int kPending>
FUNC void copy_wait() {
  ptx::cp_async_wait<kPending>();
}

#else

FUNC void copy_commit() {}

template <int kPending>
FUNC void copy_wait() {}

#endif

// Programmatic dependent launch. A launch that `starts_early` may begin once every block of the
// previous kernel has allowed it, and must wait before it touches what that kernel writes.
#if __CUDA_ARCH__ >= 900
FUNC void let_next_kernel_start() { ptx::griddepcontrol_launch_dependents(); }
FUNC void wait_for_previous_kernel() { ptx::griddepcontrol_wait(); }
#else
FUNC void let_next_kernel_start() {}
FUNC void wait_for_previous_kernel() {}
#endif

}  // namespace glass
