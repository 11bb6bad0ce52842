// What our kernels use of Metal's standard library.
#pragma once

namespace metal {

inline float abs(float x) { return __builtin_fabsf(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fmin(float x, float y) { return __builtin_fminf(x, y); }
inline float fmax(float x, float y) { return __builtin_fmaxf(x, y); }

inline float simd_shuffle(float value, ushort lane) { return emulator::exchange(value)[lane]; }

namespace precise {
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float exp(float x) { return __builtin_expf(x); }
}  // namespace precise

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags) { emulator::barrier(); }

}  // namespace metal
