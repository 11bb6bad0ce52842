// The functions that generated kernels call. It includes nothing, since it also goes into users'
// own source.
#ifndef GLASS_ELEMENTARY_H
#define GLASS_ELEMENTARY_H

namespace glass {
namespace elementary {

#define GLASS_UNARY(name)                                                 \
  __device__ __forceinline__ float name(float x) { return ::name##f(x); } \
  __device__ __forceinline__ double name(double x) { return ::name(x); }
#define GLASS_BINARY(name)                                                            \
  __device__ __forceinline__ float name(float x, float y) { return ::name##f(x, y); } \
  __device__ __forceinline__ double name(double x, double y) { return ::name(x, y); }

GLASS_UNARY(sqrt)
GLASS_UNARY(floor)
GLASS_UNARY(exp)
GLASS_UNARY(log)
GLASS_UNARY(sin)
GLASS_UNARY(cos)
GLASS_UNARY(tan)
GLASS_UNARY(asin)
GLASS_UNARY(acos)
GLASS_UNARY(tanh)
GLASS_BINARY(atan2)
GLASS_BINARY(pow)

#undef GLASS_UNARY
#undef GLASS_BINARY

__device__ __forceinline__ float abs(float x) { return ::fabsf(x); }
__device__ __forceinline__ double abs(double x) { return ::fabs(x); }
__device__ __forceinline__ float fma(float x, float y, float z) { return ::fmaf(x, y, z); }
__device__ __forceinline__ double fma(double x, double y, double z) { return ::fma(x, y, z); }

// Correctly rounded, if it and its reciprocal are normal numbers. A division takes the same steps,
// but its branch for other numbers keeps the compiler from overlapping what is round it.
__device__ __forceinline__ float reciprocal(float x) {
#ifdef __CUDACC__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fma(estimate, fma(-x, estimate, 1.0f), estimate);
#else
  return 1 / x;
#endif
}
__device__ __forceinline__ double reciprocal(double x) { return 1 / x; }

// Of a normal number, within two units of the last place. rsqrtf would add steps for subnormals.
__device__ __forceinline__ float rsqrt(float x) {
#ifdef __CUDACC__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return ::rsqrtf(x);
#endif
}
__device__ __forceinline__ double rsqrt(double x) { return ::rsqrt(x); }

// ptxas places arithmetic itself, so nothing here could make it compute a value by this point.
__device__ __forceinline__ void settle(double) {}

// The 32 bits that hold the sign and the exponent. The second argument only gives the type.
__device__ __forceinline__ int high_bits(float x) { return __float_as_uint(x); }
__device__ __forceinline__ int high_bits(double x) { return __double2hiint(x); }
__device__ __forceinline__ float with_high_bits(int bits, float) { return __uint_as_float(bits); }
__device__ __forceinline__ double with_high_bits(int bits, double) {
  return __hiloint2double(bits, 0);
}

__device__ __forceinline__ int shuffle_xor(int value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// For a block of one warp. Unlike the block's barrier it costs no instruction, and no wait.
__device__ __forceinline__ void warp_barrier() { __syncwarp(); }

}  // namespace elementary
}  // namespace glass

#endif
