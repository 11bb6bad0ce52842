// NVIDIA's matrix instructions, as the atoms of the kit's block_mma.h.
#pragma once

#include "prelude.h"

#if __CUDA_ARCH__ >= 800

namespace glass {

// 16 x 16 x 16 as two m16n8k16, so that each operand is one ldmatrix.
template <bool kBfloat>
struct Mma16 {
  using Sum = float;
  CONST int kM = 16, kN = 16, kK = 16, kSums = 8, kRun = 2;
  CONST int kLaneRows = 2, kRowPeers = 1 | 2;

  struct Fragment {
    ptx::uint32 quarters[4];
  };
  using A = Fragment;
  using B = Fragment;

  // Lanes 8q to 8q + 7 point at the lines of quarter q. The two operands order them differently.
  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
    return load(tile, row, k, lane / 8 % 2 * 8, lane / 16 * 8, lane % 8);
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    return load(tile, column, k, lane / 16 * 8, lane / 8 % 2 * 8, lane % 8);
  }

  template <typename Source>
  static FUNC Fragment load(Source tile, int index, int k, int own_index, int own_k, int line) {
    static_assert(Source::kVector == 8, "ldmatrix reads lines of 16 aligned bytes");
    (Source::kColumnMajor ? own_k : own_index) += line;
    Fragment fragment;
    ptx::ldmatrix_x4<Source::kColumnMajor>(fragment.quarters, tile.at(own_index, own_k, index, k));
    return fragment;
  }

  static FUNC A to_a(const float* accum, int k, int) {
    const float* atom = accum + k / kN * kSums;
    A a;
    UNROLL
    for (int q = 0; q < 4; ++q)
      a.quarters[q] = ptx::pair_from_f32<kBfloat>(atom[2 * q], atom[2 * q + 1]);
    return a;
  }

  static FUNC void mma(float* accum, const A& a, const B& b) {
    ptx::mma_m16n8k16<kBfloat>(accum, a.quarters, b.quarters);
    ptx::mma_m16n8k16<kBfloat>(accum + 4, a.quarters, b.quarters + 2);
  }

  static FUNC int row(int lane, int e) { return lane / 4 + e / 2 % 2 * 8; }
  static FUNC int column(int lane, int e) { return lane % 4 * 2 + e % 2 + e / 4 * 8; }
};

using MmaHalf = Mma16<false>;
using MmaBfloat = Mma16<true>;

struct MmaDouble {
  using Sum = double;
  using A = double;
  using B = double;
  CONST int kM = 8, kN = 8, kK = 4, kSums = 2, kRun = 2;

  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
    return *tile.at(row + lane / 4, k + lane % 4);
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    return load_a(tile, column, k, lane);
  }

  static FUNC void mma(double* accum, A a, B b) { ptx::mma_m8n8k4(accum, a, b); }
  static FUNC int row(int lane, int) { return lane / 4; }
  static FUNC int column(int lane, int e) { return lane % 4 * 2 + e; }
};

#if __CUDA_ARCH__ >= 900

// Hopper's full-rate float64 instruction. It also serves float32 tiles, widened as they are read:
// its peak is that of the float32 units, and it leaves the loads and the issue slots free.
template <typename T>
struct MmaWide {
  using Sum = double;
  CONST int kM = 16, kN = 8, kK = 8, kSums = 4, kRun = 2;

  struct A {
    T at[4];
  };
  struct B {
    T at[2];
  };

  template <typename Source>
  static FUNC A load_a(Source tile, int row, int k, int lane) {
    const B upper = load_b(tile, row, k, lane), lower = load_b(tile, row + 8, k, lane);
    return {{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}};
  }

  template <typename Source>
  static FUNC B load_b(Source tile, int column, int k, int lane) {
    return {
        {*tile.at(column + lane / 4, k + lane % 4), *tile.at(column + lane / 4, k + lane % 4 + 4)}};
  }

  static FUNC void mma(double* accum, const A& a, const B& b) {
    const double left[] = {a.at[0], a.at[1], a.at[2], a.at[3]}, right[] = {b.at[0], b.at[1]};
    ptx::mma_m16n8k8(accum, left, right);
  }
  static FUNC int row(int lane, int e) { return lane / 4 + e / 2 * 8; }
  static FUNC int column(int lane, int e) { return lane % 4 * 2 + e % 2; }
};

#endif

}  // namespace glass

#include "float_atoms.h"
#include "mx_atoms.h"

#endif
