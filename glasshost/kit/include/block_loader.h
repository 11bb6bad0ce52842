// Moves one operand of a large product into shared memory, a tile at a time along k.
#pragma once

#include "tile.h"

namespace glass {

// The operand is indexed (index, k): a as it is, b transposed. A tile is kSide x kDepth.
// Spec has T; kColumnMajor, if memory runs along the index; and kRun, the elements in one copy,
// which divides every line's length and start. What lies past a checked edge reads as zero.
template <typename Spec, int kSide, int kDepth, int kThreads, bool kCheckSide, bool kCheckDepth>
struct BlockLoader {
  using T = typename Spec::T;
  CONST int kLines = Spec::kColumnMajor ? kDepth : kSide;
  CONST int kLength = Spec::kColumnMajor ? kSide : kDepth;
  CONST int kBytes = kSide * kDepth * sizeof(T);
  using Matrix = Tile<T, kLength, kVectorBytes / sizeof(T), Spec::kColumnMajor, Spec::kSwizzled>;

  // The threads cover a patch of the tile, and repeat it down and along.
  CONST int kAcross = kLength / Spec::kRun < kThreads ? kLength / Spec::kRun : kThreads;
  CONST int kDown = kThreads / kAcross;
  CONST int kPatchesAlong = kLength / Spec::kRun / kAcross;
  CONST int kCopies = (kLines + kDown - 1) / kDown * kPatchesAlong;
  static_assert(kThreads % kAcross == 0 && kLength % (kAcross * Spec::kRun) == 0, "ragged patches");

  GLOBAL const T* source;
  int64 line_stride, element_stride;
  int depth_left, side_left, first_line, first_along;
  Copy<Pack<T, Spec::kRun>> copies[kCopies];

  // `corner` is the first tile's; `side` and `depth` are how far the operand reaches from there.
  FUNC BlockLoader(int member, GLOBAL const T* corner, int64 side_stride, int64 depth_stride,
                   int64 side, int depth) THREAD
      : line_stride(Spec::kColumnMajor ? depth_stride : side_stride),
        element_stride(Spec::kRun > 1       ? 1
                       : Spec::kColumnMajor ? side_stride
                                            : depth_stride),
        depth_left(depth),
        side_left(int(smaller<int64>(side, kSide))),
        first_line(member / kAcross),
        first_along(member % kAcross * Spec::kRun) {
    source = corner + first_line * line_stride + first_along * element_stride;
  }

  // Starts on the next tile. Work between this and `end` hides the loads.
  // Past the last tile it reads nothing, which saves the main loop a branch.
  FUNC void begin(Matrix tile) THREAD {
    UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (!takes_part(i)) continue;
      const int line = first_line + down(i), along = first_along + across(i);
      const int index = Spec::kColumnMajor ? along : line, k = Spec::kColumnMajor ? line : along;
      const bool valid = (kCheckDepth ? k : 0) < depth_left && (!kCheckSide || index < side_left);
      copies[i].begin(tile.in_line(line, along),
                      source + down(i) * line_stride + across(i) * element_stride, valid);
    }
    source += kDepth * (Spec::kColumnMajor ? line_stride : element_stride);
    depth_left -= kDepth;
  }

  FUNC void end(Matrix tile) const THREAD {
    UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (takes_part(i)) copies[i].end(tile.in_line(first_line + down(i), first_along + across(i)));
    }
  }

  static FUNC int down(int copy) { return copy / kPatchesAlong * kDown; }
  static FUNC int across(int copy) { return copy % kPatchesAlong * kAcross * Spec::kRun; }

  // A small tile has fewer runs than the block has threads.
  FUNC bool takes_part(int copy) const THREAD {
    return kLines % kDown == 0 || first_line + down(copy) < kLines;
  }
};

}  // namespace glass
