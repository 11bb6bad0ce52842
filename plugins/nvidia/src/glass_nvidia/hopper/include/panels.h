// A tile of 16-bit elements in shared memory, as TMA writes it and wgmma reads it.
#pragma once

#include "basics.h"
#include "wgmma.h"

namespace glass {

CONST int kPanelWidth = 64, kVectorElements = kVectorBytes / 2;

// Panels of 64 columns follow each other. In each, a row's eight vectors are permuted by the
// 128-byte swizzle, which repeats every eight rows.
template <int kRows, int kColumns>
struct alignas(1024) Panels {
  CONST int kPanels = kColumns / kPanelWidth, kRowVectors = kPanelWidth / kVectorElements;
  static_assert(kRows % 8 == 0 && kColumns % kPanelWidth == 0, "whole swizzles");

  uint4 vectors[kPanels][kRows][kRowVectors];

  FUNC uint4* at(unsigned row, unsigned column) {
    return &vectors[column / kPanelWidth][row][column / kVectorElements % kRowVectors ^ row % 8];
  }

  // By TMA, the box of `map` whose corner is (x, y, z, w), to here from (row, column) on. What lies
  // outside the array arrives as zeros, and is not read.
  FUNC void load_box(int row, int column, const ptx::TensorMap& map, ptx::uint64* landed, int x,
                     int y, int z, int w = 0) {
    ptx::cp_async_bulk_tensor(vectors[column / kPanelWidth][row], &map, landed, x, y, z, w);
  }

  // The operand that starts at `row` and the column k.
  FUNC Descriptor<false> along(int row, int k) const {
    const int vector = (k / kPanelWidth * kRows + row) * kRowVectors;
    return {describe(vector + k % kPanelWidth / kVectorElements)};
  }

  // The operand that starts at `column` and the row k.
  FUNC Descriptor<true> across(int column, int k) const {
    return {describe((column / kPanelWidth * kRows + k) * kRowVectors)};
  }

  // The start, the step from panel to panel, the step over eight rows, and the swizzle.
  FUNC ptx::uint64 describe(int vector) const {
    const ptx::uint32 low =
        ptx::shared_address(this) / kVectorBytes + vector + (kRows * kRowVectors << 16);
    return low | ptx::uint64(8 * kRowVectors) << 32 | ptx::uint64(1) << 62;
  }
};

}  // namespace glass
