// One operand's tile for one K step of a GEMM, in shared memory.
#pragma once

#include "gemm_work_tile.h"
#include "swizzled_tile.h"
#include "warp.h"

namespace glass {

// kTileMN rows of a, or columns of b. It is MN-major if kAcross, and otherwise K-major.
template <bool kAcross, int kTileMN>
struct OperandTile {
  // The side of a square TMA box, which suits either layout.
  CONST int kBox = kSwizzleWidth;

  Either<kAcross, SwizzledTile<kStepK, kTileMN>, SwizzledTile<kTileMN, kStepK>> tile;

  // Loads the box at (first, k) of that matrix to (place, deep) in this tile.
  FUNC void load_box(int place, const ptx::TensorMap& map, ptx::uint64* landed, int matrix,
                     int first, int k, int deep = 0) {
    if (kAcross) return tile.load_box(deep, place, map, landed, first, k, matrix);
    tile.load_box(place, deep, map, landed, k, first, matrix);
  }

  // Called by a warp. Loads the 16 x 16 elements at (place, k), as a wgmma's `a` in registers.
  FUNC void load_fragment(ptx::uint32 (&fragment)[4], int place, int k) {
    place += lane() / 8 % 2 * 8, k += lane() / 16 * 8;
    const int line = lane() % 8;
    ptx::ldmatrix_x4<kAcross>(fragment,
                              kAcross ? tile.at(k + line, place) : tile.at(place + line, k));
  }

  // Called by kThreads threads. Zeroes every k, counted within the step, that is outside `kept`.
  template <int kThreads>
  FUNC void clear_outside(Span kept, unsigned thread_id) {
    constexpr int kLineVectors = (kAcross ? kTileMN : kStepK) / kVectorElements;
    const int along = thread_id % kLineVectors * kVectorElements;
    if (!kAcross && kept.has(along) && kept.has(along + kVectorElements - 1)) return;
    UNROLL_BY(4)
    for (int line = thread_id / kLineVectors; line < (kAcross ? kStepK : kTileMN);
         line += kThreads / kLineVectors) {
      uint4& vector = *tile.at(line, along);
      if (kAcross) {
        if (!kept.has(line)) vector = {};
      } else {
        const auto pair = [&](int k) {
          return kept.has(k) * 0xffffu + kept.has(k + 1) * 0xffff0000u;
        };
        vector = {vector.x & pair(along), vector.y & pair(along + 2), vector.z & pair(along + 4),
                  vector.w & pair(along + 6)};
      }
    }
  }

  FUNC auto at(int place, int k) const {
    if constexpr (kAcross) {
      return tile.across(place, k);
    } else {
      return tile.along(place, k);
    }
  }
};

}  // namespace glass
