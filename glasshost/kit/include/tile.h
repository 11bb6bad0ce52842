// A matrix in shared memory.
#pragma once

#include "basics.h"

namespace glass {

// Its lines (rows, or columns if kColumnMajor) start kPitch elements apart, each at a multiple
// of kVector elements. So a vector that starts inside a line never reaches the next.
//
// With kSwizzled, each line's vectors are permuted so that one place in eight neighbouring lines
// falls in eight different groups of banks. Unlike padding, that costs no space.
template <typename T, int kPitch, int kVectorSize, bool kIsColumnMajor, bool kSwizzled = false>
struct Tile {
  using Element = T;
  CONST int kVector = kVectorSize;
  CONST bool kColumnMajor = kIsColumnMajor;
  CONST int kPermuted = kPitch < 8 * kVector ? kPitch / kVector : 8;
  static_assert(!kSwizzled || (kPitch & (kPitch - 1)) == 0, "the permutation is an exclusive or");

  SHARED T* data;

  FUNC SHARED T* at(int row, int column) const THREAD {
    return kColumnMajor ? in_line(column, row) : in_line(row, column);
  }

  // The same, a step further on. In this form a constant step folds into the instruction.
  FUNC SHARED T* at(int row, int column, int down, int across) const THREAD {
    const int lines = kColumnMajor ? across : down, along = kColumnMajor ? down : across;
    // The permutation repeats every eight lines, and every kPermuted vectors.
    const int odd_lines = kSwizzled ? lines & 7 : 0;
    const int odd_along = kSwizzled ? along & (kPermuted * kVector - 1) : 0;
    return in_line((kColumnMajor ? column : row) + odd_lines,
                   (kColumnMajor ? row : column) + odd_along) +
           ((lines - odd_lines) * kPitch + (along - odd_along));
  }

  FUNC SHARED T* in_line(unsigned line, unsigned along) const THREAD {
    return data + line * kPitch +
           (kSwizzled ? along ^ (line * kPermuted / 8 % kPermuted * kVector) : along);
  }

  // kSize elements along the line, from (row, column) on.
  template <int kSize>
  FUNC Pack<T, kSize> pack(int row, int column) const THREAD {
    static_assert(kVector % kSize == 0, "the pack would be misaligned");
    return load_pack<Pack<T, kSize>>(at(row, column));
  }

  template <int kSize>
  FUNC void store(int row, int column, Pack<T, kSize> values) const THREAD {
    static_assert(kVector % kSize == 0, "the pack would be misaligned");
    store_pack(at(row, column), values);
  }

  FUNC Tile<T, kPitch, kVector, !kColumnMajor, kSwizzled> transposed() const THREAD {
    return {data};
  }
};

}  // namespace glass
