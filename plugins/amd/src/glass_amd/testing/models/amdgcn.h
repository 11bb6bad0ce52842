// include/amdgcn.h, modelled. The tests compare its lane layouts with Triton's.
#pragma once

#include "lane_layouts.h"

#define FUNC inline
#define GLASS_KERNEL(threads) extern "C" void

extern "C" {
float erfcf(float);
double erfc(double);
double exp(double);
}

namespace amdgcn {

template <typename T, int kSize>
struct alignas(sizeof(T) * kSize) Vector {
  T at[kSize];
};

inline int thread_x() { return emulator::thread_index.x; }
inline unsigned block_x() { return emulator::block_index.x; }
inline unsigned block_y() { return emulator::block_index.y; }
using emulator::barrier;
using emulator::shared_memory;

inline int ds_bpermute(int address, int value) { return emulator::exchange(value)[address / 4]; }

inline float exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float erfc(float x) { return ::erfcf(x); }
inline double erfc(double x) { return ::erfc(x); }
inline double exp(double x) { return ::exp(x); }

// D += A B. A's rows and B's columns lie alike, at Layout::index.
template <typename Layout, bool kBfloat>
__attribute__((noinline)) void multiply(float* d, const void* a, const void* b) {
  struct Operands {
    float a[Layout::kElements], b[Layout::kElements];
  } mine;
  auto widen = [](const void* operand, int e) -> float {
    const unsigned short bits = static_cast<const unsigned short*>(operand)[e];
    return kBfloat ? emulator::bit_cast<float>(unsigned(bits) << 16)
                   : emulator::bit_cast<_Float16>(bits);
  };
  for (int e = 0; e < Layout::kElements; ++e) mine.a[e] = widen(a, e), mine.b[e] = widen(b, e);
  const auto lanes = emulator::exchange(mine);

  // Lanes 16 apart hold the same index, so one pass over them visits every k.
  static_assert(Layout::index(16) == 0 &&
                Layout::kLanes / 16 * Layout::kElements == Layout::kDepth);
  for (int r = 0; r < Layout::kSums; ++r) {
    float left[Layout::kDepth], right[Layout::kDepth];
    for (int group = 0; group < Layout::kLanes; group += 16) {
      const int row_lane = group + Layout::row(emulator::lane(), r);
      const int column_lane = group + Layout::column(emulator::lane());
      for (int e = 0; e < Layout::kElements; ++e) {
        left[Layout::k(row_lane, e)] = lanes[row_lane].a[e];
        right[Layout::k(column_lane, e)] = lanes[column_lane].b[e];
      }
    }
    for (int k = 0; k < Layout::kDepth; ++k) d[r] += left[k] * right[k];
  }
}

template <bool kBfloat>
void mfma_16x16x16(float* d, const void* a, const void* b) {
  multiply<Mfma16x16x16, kBfloat>(d, a, b);
}

template <bool kBfloat>
void mfma_16x16x32(float* d, const void* a, const void* b) {
  multiply<Mfma16x16x32, kBfloat>(d, a, b);
}

template <bool kBfloat>
void wmma_16x16x32(float* d, const void* a, const void* b) {
  multiply<Wmma16x16x32, kBfloat>(d, a, b);
}

}  // namespace amdgcn
