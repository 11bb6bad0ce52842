// CUDA's built-ins, for the emulator.
#pragma once

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // Blocks run one at a time.
#define __builtin_assume(condition) ((condition) ? void() : emulator::fail("a false assumption"))

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern "C" {
float fmaf(float, float, float);
double fma(double, double, double);
float fabsf(float);
float fminf(float, float);
float fmaxf(float, float);
float exp2f(float);
double erfc(double);
float sqrtf(float), floorf(float), expf(float), logf(float), sinf(float), cosf(float), tanf(float),
    asinf(float), acosf(float), tanhf(float), atan2f(float, float), powf(float, float);
double fabs(double), sqrt(double), floor(double), exp(double), log(double), sin(double),
    cos(double), tan(double), asin(double), acos(double), tanh(double), atan2(double, double),
    pow(double, double);
}

// As far off as the hardware's may be.
inline float rsqrtf(float x) { return (1 + 0x1p-23f) / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline void __syncthreads() { emulator::barrier(); }
[[noreturn]] inline void __trap() { emulator::fail("the kernel trapped"); }
inline void __syncwarp() { emulator::exchange(0); }

inline int atomicCAS(int* at, int old, int value) {
  return __sync_val_compare_and_swap(at, old, value);
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::exchange(value)[lane];
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return emulator::exchange(value)[emulator::lane() ^ mask];
}

// Each hex digit of the selector picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }
inline int __double2hiint(double value) { return emulator::bit_cast<long long>(value) >> 32; }

inline double __hiloint2double(unsigned high, unsigned low) {
  return emulator::bit_cast<double>(static_cast<unsigned long long>(high) << 32 | low);
}
