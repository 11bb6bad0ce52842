// Metal's keywords and built-in types, for clang on the host. Each address space but `thread` is
// a distinct one, so a pointer cannot pass from one to another.
#pragma once

#include "emulator.h"

#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread

// Macros, since Metal reserves these words too.
#define half _Float16
#define bfloat __bf16

using ushort = unsigned short;
using uint = unsigned;
using int8_t = signed char;
using int64_t = long;
using float16_t = half;
using bfloat16_t = bfloat;

struct uint3 {
  uint x, y, z;
};

struct alignas(16) uint4 {
  uint x, y, z, w;
};

template <typename To, typename From>
To as_type(From value) {
  return emulator::bit_cast<To>(value);
}

// clang calls this to narrow a float, and older runtime libraries lack it. The bits go back in a
// float's register, which is a bfloat's too: the optimiser would make a bfloat by calling this.
extern "C" __attribute__((used)) inline float __truncsfbf2(float value) {
  const uint wide = emulator::bit_cast<uint>(value);
  const uint bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  return emulator::bit_cast<float>(bits);
}

// Metal copies a struct out of any address space, and C++ only out of the default one.
template <typename T>
T copy_of(const device void* from) {
  T value;
  __builtin_memcpy(&value, (const void*)from, sizeof(T));
  return value;
}

#include "metal_stdlib.h"

using namespace metal;
