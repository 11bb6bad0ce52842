// Moves one operand of a large product into shared memory, a tile at a time along k.
#pragma once

#include "tile.h"

namespace glass {

// The operand is indexed (index, k): a as it is, b transposed. A tile is kSide x kDepth.
// Spec has T; kColumnMajor, if memory runs along the index; and kRun, the elements in one copy,
// which divides every line's length and start. What lies past a checked edge reads as zero.
// With kGathered its lines may lie anywhere, and `gather` must say where.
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
  int64 line_offsets[Spec::kGathered ? kCopies / kPatchesAlong : 1];
  Copy<Pack<T, Spec::kRun>> copies[kCopies];

  // `side` and `depth` are how far the operand reaches from the first tile's corner. Only the
  // loaders of mx_loader.h take scales.
  FUNC BlockLoader(int member, Lines<T> lines, Lines<Byte>, int64 side, int depth) THREAD
      : line_stride(Spec::kColumnMajor ? lines.depth_stride : lines.side_stride),
        element_stride(Spec::kRun > 1       ? 1
                       : Spec::kColumnMajor ? lines.side_stride
                                            : lines.depth_stride),
        depth_left(depth),
        side_left(int(smaller<int64>(side, kSide))),
        first_line(member / kAcross),
        first_along(member % kAcross * Spec::kRun) {
    source = lines.corner + first_line * line_stride + first_along * element_stride;
  }

  // The tile's first line is row `first` of `rows`. The loader must have a side stride of 0.
  template <typename Rows>
  FUNC void gather(Rows rows, int64 first) THREAD {
    UNROLL
    for (int i = 0; i < (Spec::kGathered ? kCopies : 0); i += kPatchesAlong)
      line_offsets[i / kPatchesAlong] =
          rows.offset(first + smaller(first_line + down(i), side_left - 1));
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
      const int64 to_line =
          Spec::kGathered ? line_offsets[i / kPatchesAlong] : down(i) * line_stride;
      copies[i].begin(tile.in_line(line, along), source + to_line + across(i) * element_stride,
                      valid);
    }
    skip(1);
  }

  FUNC void skip(int tiles) THREAD {
    source += tiles * kDepth * (Spec::kColumnMajor ? line_stride : element_stride);
    depth_left -= tiles * kDepth;
  }

  // Fills the tile's first kCount of k at once, from any k: `places.k_at` gives each, or -1.
  template <int kCount, typename Places>
  FUNC void pick(int member, Matrix tile, Places places) const THREAD {
    GLOBAL const T* corner = source - first_line * line_stride - first_along * element_stride;
    UNROLL_BY(4)
    for (unsigned e = member; e < kSide * kCount; e += kThreads) {
      const int index = e / kCount, k = places.k_at(e % kCount);
      const int64 offset = Spec::kColumnMajor ? k * line_stride + index * element_stride
                                              : index * line_stride + k * element_stride;
      *tile.at(index, e % kCount) = k >= 0 && index < side_left ? corner[offset] : T{};
    }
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
