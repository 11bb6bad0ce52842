// The kit is written in the C++14 that CUDA, HIP and Metal share: no inheritance, lambdas or
// standard library; an address space on every pointer and reference; THREAD after every member
// function. A vendor's prelude.h supplies the rest.
#pragma once

#include "prelude.h"

namespace glass {

using Byte = unsigned char;

// The widest load or store.
CONST int kVectorBytes = 16;

// Neighbouring elements that move together, by the prelude's load_pack, store_pack and Copy.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  CONST int kSize = kCount;

  T at[kSize];
};

template <typename Pack, typename T>
FUNC Pack filled_pack(T value) {
  Pack pack;
  UNROLL
  for (int i = 0; i < Pack::kSize; ++i) pack.at[i] = value;
  return pack;
}

template <typename T>
FUNC constexpr T smaller(T x, T y) {
  return y < x ? y : x;
}

template <typename T>
FUNC constexpr T larger(T x, T y) {
  return x < y ? y : x;
}

template <typename T>
FUNC constexpr T ceil_div(T x, T y) {
  return (x + y - 1) / y;
}

template <typename T>
FUNC constexpr T round_up(T x, T multiple) {
  return ceil_div(x, multiple) * multiple;
}

// The largest power of two that divides both.
FUNC constexpr int common_power_of_two(int x, int y) { return (x | y) & -(x | y); }

template <bool kFirst, typename First, typename Second>
struct Chosen {
  using Type = First;
};
template <typename First, typename Second>
struct Chosen<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, typename First, typename Second>
using Either = typename Chosen<kFirst, First, Second>::Type;

// Chooses between overloads, of which only one need compile.
template <bool kValue>
struct Flag {};

template <typename First, typename Second>
struct Same {
  CONST bool kValue = false;
};
template <typename T>
struct Same<T, T> {
  CONST bool kValue = true;
};

// A prelude defines this if its compiler lacks the builtin.
#ifndef GLASS_OFFSET_OF
#define GLASS_OFFSET_OF(Struct, field) __builtin_offsetof(Struct, field)
#endif

// The generated source asserts this of every field that the host packs. See structs.py.
#define GLASS_CHECK_FIELD(Struct, field, offset, bytes)                                      \
  static_assert(GLASS_OFFSET_OF(Struct, field) == offset && sizeof(Struct().field) == bytes, \
                "the host packs " #field " at another offset or size")

// A matrix in device memory, indexed (line, k). A line is a row of a, or a column of b.
template <typename T>
struct Lines {
  GLOBAL const T* corner;
  int64 mn_stride, k_stride;

  FUNC GLOBAL const T* at(int64 line, int64 k) const THREAD {
    return corner + line * mn_stride + k * k_stride;
  }

  FUNC Lines from(int64 line, int64 k = 0) const THREAD {
    return {at(line, k), mn_stride, k_stride};
  }
};

// The block's index, the thread's index within it, and the block's shared memory.
struct Worker {
  int64 block;
  int index;
  SHARED char* shared;

  template <typename T>
  FUNC SHARED T* shared_at(int bytes) const THREAD {
    return reinterpret_cast<SHARED T*>(shared + bytes);
  }
};

}  // namespace glass
