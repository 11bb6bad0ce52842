// A tile of 16-bit elements in shared memory, as TMA writes it and wgmma reads it.
#pragma once

#include "basics.h"
#include "wgmma.h"

namespace glass {

CONST int kSwizzleWidth = 64, kVectorElements = kVectorBytes / 2;

// The tile is stored as consecutive panels of 64 columns. In each, a row's eight vectors are
// permuted by the 128-byte swizzle, which repeats every eight rows.
template <int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  CONST int kPanels = kColumns / kSwizzleWidth, kRowVectors = kSwizzleWidth / kVectorElements;
  static_assert(kRows % 8 == 0 && kColumns % kSwizzleWidth == 0, "whole swizzles");

  uint4 vectors[kPanels][kRows][kRowVectors];

  FUNC uint4* at(unsigned row, unsigned column) {
    return &vectors[column / kSwizzleWidth][row][column / kVectorElements % kRowVectors ^ row % 8];
  }

  // Loads the TMA box whose corner is (x, y, z, w) to (row, column) of this tile. Elements outside
  // the array are not read, and arrive as zeros.
  FUNC void load_box(int row, int column, const ptx::TensorMap& map, ptx::uint64* landed, int x,
                     int y, int z, int w = 0) {
    ptx::cp_async_bulk_tensor(vectors[column / kSwizzleWidth][row], &map, landed, x, y, z, w);
  }

  // The descriptor of a K-major operand that starts at (row, k).
  FUNC Descriptor<false> along(int row, int k) const {
    const int vector = (k / kSwizzleWidth * kRows + row) * kRowVectors;
    return {describe(vector + k % kSwizzleWidth / kVectorElements)};
  }

  // The descriptor of an MN-major operand that starts at (k, column). The PTX manual does not
  // describe a column inside a panel. It works as a k inside one does, and the suite checks it.
  FUNC Descriptor<true> across(int column, int k) const {
    const int vector = (column / kSwizzleWidth * kRows + k) * kRowVectors;
    return {describe(vector + column % kSwizzleWidth / kVectorElements)};
  }

  // A wgmma descriptor: the address, the stride between panels, the stride between groups of eight
  // rows, and the swizzle mode.
  FUNC ptx::uint64 describe(int vector) const {
    const ptx::uint32 low =
        ptx::shared_address(this) / kVectorBytes + vector + (kRows * kRowVectors << 16);
    return low | ptx::uint64(8 * kRowVectors) << 32 | ptx::uint64(1) << 62;
  }
};

}  // namespace glass
