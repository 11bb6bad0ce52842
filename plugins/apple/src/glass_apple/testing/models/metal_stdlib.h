// What our kernels use of Metal's standard library.
#pragma once

namespace metal {

inline float abs(float x) { return __builtin_fabsf(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
}  // namespace precise

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags) { emulator::barrier(); }

}  // namespace metal
