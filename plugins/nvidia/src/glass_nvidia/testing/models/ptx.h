// The instructions of include/ptx.h, modelled on the PTX ISA's description of each.
#pragma once

namespace ptx {

using uint16 = unsigned short;
using uint32 = unsigned int;

inline float f32_from_f16(uint16 bits) { return emulator::bit_cast<_Float16>(bits); }
inline uint16 f16_from_f32(float value) { return emulator::bit_cast<uint16>(_Float16(value)); }

inline uint16 bf16_from_f32(float value) {
  if (value != value) return 0x7fff;
  const uint32 kept = __float_as_uint(value) >> 16, dropped = __float_as_uint(value) & 0xffff;
  return kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}

template <bool kBfloat>
uint32 pair_from_f32(float low, float high) {
  const auto narrow = kBfloat ? bf16_from_f32 : f16_from_f32;
  return narrow(low) | uint32(narrow(high)) << 16;
}

inline uint32 f16x2_from_e4m3x2(uint16 codes) {
  auto widen = [](int code) -> uint32 {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float value = (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.0f;
    return (code & 0x7f) == 0x7f ? 0x7fff : f16_from_f32(code & 0x80 ? -value : value);
  };
  return widen(codes & 0xff) | widen(codes >> 8) << 16;
}

// A subnormal result is flushed.
inline float ex2_approx(float x) { return x < -126 ? 0 : exp2f(x); }

inline void require_shared(const void* pointer, int bytes) {
  if (reinterpret_cast<emulator::size_t>(pointer) % bytes)
    emulator::fail("misaligned shared address");
  if (!emulator::is_shared(pointer, bytes)) emulator::fail("out-of-bounds shared address");
}

template <int kBytes, bool kBypassL1>
void cp_async(void* to, const void* from, int source_bytes) {
  require_shared(to, kBytes);
  if (reinterpret_cast<emulator::size_t>(from) % kBytes)
    emulator::fail("misaligned global address");
  emulator::copy_begin(to, from, kBytes, source_bytes);
}

// Launches run one after the other.
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}

inline void cp_async_commit() { emulator::copy_commit(); }

template <int kPending>
void cp_async_wait() {
  emulator::copy_wait(kPending);
}

// Lanes 8q to 8q + 7 give the rows of matrix q. Lane l gets elements 2 (l % 4) and the next of
// row l / 4, or when transposed, of that column.
template <bool kTranspose>
__attribute__((noinline)) void ldmatrix_x4(uint32 (&to)[4], const void* line) {
  struct Row {
    uint16 at[8];
  };
  require_shared(line, sizeof(Row));
  const auto rows = emulator::exchange(*static_cast<const Row*>(line));
  const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
  for (int q = 0; q < 4; ++q) {
    auto element = [&](int i) {
      return kTranspose ? rows[8 * q + pair + i].at[group] : rows[8 * q + group].at[pair + i];
    };
    to[q] = element(0) | uint32(element(1)) << 16;
  }
}

// With g = lane / 4 and t = lane % 4, register i of A holds row g + 8 (i % 2) at k = 2t + 8 (i / 2)
// and the next; register i of B holds column g at k = 2t + 8i and the next; and sum i is at row
// g + 8 (i / 2), column 2t + i % 2.
template <bool kBfloat>
__attribute__((noinline)) void mma_m16n8k16(float* d, const uint32* a, const uint32* b) {
  struct Fragments {
    float a[4][2], b[2][2];
  } mine;
  auto widen = [](uint32 pair, int i) {
    const uint16 bits = pair >> 16 * i;
    return kBfloat ? __uint_as_float(uint32(bits) << 16) : f32_from_f16(bits);
  };
  for (int i = 0; i < 8; ++i) mine.a[i / 2][i % 2] = widen(a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) mine.b[i / 2][i % 2] = widen(b[i / 2], i % 2);
  const auto lanes = emulator::exchange(mine);
  for (int i = 0; i < 4; ++i) {
    const int row = emulator::lane() / 4 + i / 2 * 8, column = emulator::lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      d[i] += lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2][k % 2] *
              lanes[column * 4 + k % 8 / 2].b[k / 8][k % 2];
    }
  }
}

// A lane holds A at (g, t) and B at (t, g); sum i is at row g, column 2t + i.
__attribute__((noinline)) inline void mma_m8n8k4(double* d, double a, double b) {
  struct Fragments {
    double a, b;
  };
  const auto lanes = emulator::exchange(Fragments{a, b});
  for (int i = 0; i < 2; ++i) {
    const int row = emulator::lane() / 4, column = emulator::lane() % 4 * 2 + i;
    for (int k = 0; k < 4; ++k) d[i] = fma(lanes[row * 4 + k].a, lanes[column * 4 + k].b, d[i]);
  }
}

// Element i of A is at (g + 8 (i % 2), t + 4 (i / 2)), and of B at (t + 4i, g); the sums lie as
// those of m16n8k16.
__attribute__((noinline)) inline void mma_m16n8k8(double* d, const double* a, const double* b) {
  struct Fragments {
    double a[4], b[2];
  };
  const auto lanes = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; ++i) {
    const int row = emulator::lane() / 4 + i / 2 * 8, column = emulator::lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k) {
      d[i] = fma(lanes[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2],
                 lanes[column * 4 + k % 4].b[k / 4], d[i]);
    }
  }
}

}  // namespace ptx
