// Every AMD-specific built-in and attribute that we use. The emulator replaces this one file with
// a model, so keep logic out of it.
#pragma once

#define FUNC __attribute__((device, always_inline)) inline
#define GLASS_KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void

// AMD's device library, which hiprtc links in. The compiler has no instruction for these.
extern "C" {
__attribute__((device)) double __ocml_erfc_f64(double);
__attribute__((device)) double __ocml_exp_f64(double);
}

// Defines `name` as a call of that library's function of the same name.
#define GLASS_DEVICE_LIBRARY(Real, name, suffix, parameters, arguments)        \
  extern "C" __attribute__((device)) Real __ocml_##name##_##suffix parameters; \
  FUNC Real name parameters { return __ocml_##name##_##suffix arguments; }

namespace amdgcn {

template <typename T, int kSize>
using Vector = T __attribute__((ext_vector_type(kSize)));

FUNC int thread_x() { return __builtin_amdgcn_workitem_id_x(); }
FUNC unsigned block_x() { return __builtin_amdgcn_workgroup_id_x(); }
FUNC unsigned block_y() { return __builtin_amdgcn_workgroup_id_y(); }

FUNC char* shared_memory() {
  extern __attribute__((shared, aligned(16))) char dynamic_shared[];
  return dynamic_shared;
}

// s_barrier alone orders no memory.
FUNC void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The value of the lane whose number is `address` / 4.
FUNC int ds_bpermute(int address, int value) {
  return __builtin_amdgcn_ds_bpermute(address, value);
}

// A subnormal result is flushed.
FUNC float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FUNC float rsq(float x) { return __builtin_amdgcn_rsqf(x); }
FUNC double erfc(double x) { return __ocml_erfc_f64(x); }
FUNC double exp(double x) { return __ocml_exp_f64(x); }

// A matrix instruction's operand or sums, moved between an array and a vector of registers.
template <typename To>
FUNC To gather(const void* from) {
  To registers;
  __builtin_memcpy(&registers, from, sizeof(To));
  return registers;
}

template <typename From>
FUNC void scatter(float* to, From registers) {
  __builtin_memcpy(to, &registers, sizeof(From));
}

#if defined(__gfx90a__) || defined(__gfx942__)

template <bool kBfloat>
FUNC void mfma_16x16x16(float* d, const void* a, const void* b) {
  const auto c = gather<Vector<float, 4>>(d);
  if constexpr (kBfloat) {
    using Operand = Vector<short, 4>;
    scatter(d, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(gather<Operand>(a), gather<Operand>(b), c,
                                                         0, 0, 0));
  } else {
    using Operand = Vector<_Float16, 4>;
    scatter(d, __builtin_amdgcn_mfma_f32_16x16x16f16(gather<Operand>(a), gather<Operand>(b), c, 0,
                                                     0, 0));
  }
}

#if defined(__gfx942__)
// Both operands are E4M3 FNUZ.
FUNC void mfma_16x16x32_fp8(float* d, const void* a, const void* b) {
  scatter(d, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(gather<long>(a), gather<long>(b),
                                                        gather<Vector<float, 4>>(d), 0, 0, 0));
}
#endif

#elif defined(__gfx950__)

template <bool kBfloat>
FUNC void mfma_16x16x32(float* d, const void* a, const void* b) {
  const auto c = gather<Vector<float, 4>>(d);
  if constexpr (kBfloat) {
    using Operand = Vector<__bf16, 8>;
    scatter(d, __builtin_amdgcn_mfma_f32_16x16x32_bf16(gather<Operand>(a), gather<Operand>(b), c, 0,
                                                       0, 0));
  } else {
    using Operand = Vector<_Float16, 8>;
    scatter(d, __builtin_amdgcn_mfma_f32_16x16x32_f16(gather<Operand>(a), gather<Operand>(b), c, 0,
                                                      0, 0));
  }
}

// Each operand has its format's number, and its scale in the lowest byte, which the zeros select.
template <int kFormatA, int kFormatB>
FUNC void mfma_scale_16x16x128(float* d, const void* a, const void* b, int a_scale, int b_scale) {
  using Operand = Vector<int, 8>;
  scatter(d, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
                 gather<Operand>(a), gather<Operand>(b), gather<Vector<float, 4>>(d), kFormatA,
                 kFormatB, 0, a_scale, 0, b_scale));
}

#elif defined(__gfx1250__)

// The other arguments would negate an operand, or hint that it is reused.
template <bool kBfloat>
FUNC void wmma_16x16x32(float* d, const void* a, const void* b) {
  const auto c = gather<Vector<float, 8>>(d);
  if constexpr (kBfloat) {
    using Operand = Vector<__bf16, 16>;
    scatter(d, __builtin_amdgcn_wmma_f32_16x16x32_bf16(false, gather<Operand>(a), false,
                                                       gather<Operand>(b), 0, c, false, false));
  } else {
    using Operand = Vector<_Float16, 16>;
    scatter(d, __builtin_amdgcn_wmma_f32_16x16x32_f16(false, gather<Operand>(a), false,
                                                      gather<Operand>(b), 0, c, false, false));
  }
}

// Both operands are OCP E4M3.
FUNC void wmma_16x16x64_fp8(float* d, const void* a, const void* b) {
  using Operand = Vector<int, 8>;
  scatter(d, __builtin_amdgcn_wmma_f32_16x16x64_fp8_fp8(gather<Operand>(a), gather<Operand>(b), 0,
                                                        gather<Vector<float, 8>>(d), false, false));
}

#endif

// It makes the compiler compute a value by this point, at no cost.
template <typename T>
FUNC void settle(T& x) {
  asm volatile("" : "+v"(x));
}

}  // namespace amdgcn
