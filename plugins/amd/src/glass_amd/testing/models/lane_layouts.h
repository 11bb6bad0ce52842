// Where each matrix instruction keeps its elements. Element e of a lane's A is at (index, k), and
// of its B at (k, index); its sum r is at (row, column).
#pragma once

namespace amdgcn {

struct Mfma16x16x16 {
  static constexpr int kLanes = 64, kDepth = 16, kElements = 4, kSums = 4;
  static constexpr int index(int lane) { return lane % 16; }
  static constexpr int k(int lane, int e) { return 4 * (lane / 16) + e; }
  static constexpr int row(int lane, int r) { return 4 * (lane / 16) + r; }
  static constexpr int column(int lane) { return lane % 16; }
};

struct Mfma16x16x32 : Mfma16x16x16 {
  static constexpr int kDepth = 32, kElements = 8;
  static constexpr int k(int lane, int e) { return 8 * (lane / 16) + e; }
};

// The scaled instruction, as AMD's rocjitsu has it. Each operand's layout follows its own format.
struct Mfma16x16x128Fp8 : Mfma16x16x16 {
  static constexpr int kDepth = 128, kElements = 32;
  static constexpr int k(int lane, int e) { return 64 * (e / 16) + 16 * (lane / 16) + e % 16; }
  static constexpr int scale_lane(int index, int block) { return 16 * block + index; }
};

struct Mfma16x16x128Fp4 : Mfma16x16x128Fp8 {
  static constexpr int k(int lane, int e) { return 32 * (lane / 16) + e; }
};

struct Wmma16x16x32 : Mfma16x16x16 {
  static constexpr int kLanes = 32, kDepth = 32, kElements = 16, kSums = 8;
  static constexpr int k(int lane, int e) { return 16 * (e / 8) + 8 * (lane / 16) + e % 8; }
  static constexpr int row(int lane, int r) { return 8 * (lane / 16) + r; }
};

// Any order along k gives the same product, so only the lanes' indices and the sums count here.
struct Wmma16x16x64Fp8 : Wmma16x16x32 {
  static constexpr int kDepth = 64, kElements = 32;
};

}  // namespace amdgcn
