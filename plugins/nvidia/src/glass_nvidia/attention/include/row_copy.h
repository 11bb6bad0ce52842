// A warp's copies of rows that may lie anywhere into a swizzled tile, with cp.async.
//
// A lone warp issues an instruction only every few cycles, so their number sets its speed. Each
// lane works out where one row is, as a 32-bit count of vectors, and all else is constant.
#pragma once

#include "swizzled_tile.h"
#include "vectors.h"
#include "warp.h"

namespace glass {

// The place of a row that is not to be read. The tile gets zeros.
CONST int kNoVector = -0x7fffffff - 1;

// Rows have kSize elements of From, and are padded with zeros to kWidth.
template <typename From, int kSize, int kWidth>
struct RowCopy {
  CONST int kRun = kVectorBytes / sizeof(From), kShift = sizeof(From) == 1 ? 4 : 3;
  // The warp covers a patch that is one panel wide, and repeats down and across.
  CONST int kAcross = kSwizzleWidth / kRun, kDown = kWarp / kAcross;

  // Which of 32 rows this lane works out. It is one that its neighbours in a patch copy.
  static FUNC int own_row() { return lane() % kAcross * kDown + lane() / kAcross; }

  static FUNC int vector_of(const HeadStrides& strides, int outer, int token, int head) {
    return outer * int(strides.outer >> kShift) + token * int(strides.token >> kShift) +
           head * int(strides.head >> kShift);
  }

  // Starts 32 rows from `top` on, which is a multiple of 8.
  template <bool kMayLack, typename Tile>
  static FUNC void start(Tile& tile, int top, const void* array, int own_vector) {
    const uint4* from = static_cast<const uint4*>(array) + lane() % kAcross;
    UNROLL
    for (int down = 0; down < kWarp; down += kDown) {
      const int vector = __shfl_sync(kAllLanes, own_vector, down / kDown, kAcross);
      UNROLL
      for (int left = 0; left < kWidth; left += kSwizzleWidth) {
        const bool exists = (!kMayLack || vector != kNoVector) &&
                            (left + kSwizzleWidth <= kSize || left + column() < kSize);
        ptx::cp_async<kVectorBytes, true>(place(tile, top, down, left), from + vector + left / kRun,
                                          exists ? kVectorBytes : 0);
      }
    }
  }

  // This lane's vector of a patch. Sixteen FP8 codes wait in the first of the two that they become.
  template <typename Tile>
  static FUNC uint4* place(Tile& tile, int top, int down, int left, int vector = 0) {
    constexpr int kPanelVectors = sizeof(tile.vectors[0]) / kVectorBytes;
    return tile.at(lane() / kAcross + down % 8, column() + vector * kVectorElements) +
           (left / kSwizzleWidth * kPanelVectors + (top + down / 8 * 8) * Tile::kRowVectors);
  }

  static FUNC int column() { return lane() % kAcross * kRun; }
};

}  // namespace glass
