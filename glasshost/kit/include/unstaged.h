// An operand of a block of small problems that stays in global memory. It has Stage's interface.
//
// Where neighbouring threads use neighbouring elements anyway, staging would only add work.
#pragma once

#include "batch.h"

namespace glass {

// It has Tile's interface. With a kVector over 1, the elements of a line are adjacent.
template <typename T, int kVectorSize, bool kIsColumnMajor, typename Pointer>
struct GlobalTile {
  using Element = T;
  CONST int kVector = kVectorSize;
  CONST bool kColumnMajor = kIsColumnMajor;

  Pointer data;
  int64 line_stride, element_stride;

  FUNC Pointer at(int row, int column) const THREAD {
    const int line = kColumnMajor ? column : row, along = kColumnMajor ? row : column;
    return data + line * line_stride + along * element_stride;
  }

  template <int kSize>
  FUNC Pack<T, kSize> pack(int row, int column) const THREAD {
    return load_pack<Pack<T, kSize>>(at(row, column));
  }

  template <int kSize>
  FUNC void store(int row, int column, Pack<T, kSize> values) const THREAD {
    store_pack(at(row, column), values);
  }

  FUNC GlobalTile<T, kVector, !kColumnMajor, Pointer> transposed() const THREAD {
    return {data, line_stride, element_stride};
  }
};

// stage.py describes Spec's members.
template <typename Spec, int kRank, int kProblems>
struct Unstaged {
  using T = typename Spec::T;

  THREAD const Batch<kRank>& batch;
  THREAD const Strides<kRank>& strides;
  int64 first;

  FUNC Unstaged(Worker worker, THREAD const Batch<kRank>& whole,
                THREAD const Strides<kRank>& own_strides, int64 = 0) THREAD : batch(whole),
                                                                              strides(own_strides) {
    first = worker.block * kProblems;
  }

  template <typename Pointer>
  FUNC GlobalTile<T, Spec::kVector, Spec::kColumnMajor, Pointer> matrix(int problem,
                                                                        Pointer array) const
      THREAD {
    const int64 line = Spec::kColumnMajor ? strides.column : strides.row;
    const int64 element = Spec::kColumnMajor ? strides.row : strides.column;
    return {array + batch.offset(first + problem, strides), line, Spec::kIsDense ? 1 : element};
  }

  FUNC void fetch(GLOBAL const T*) const THREAD {}
  FUNC void fetch_leftover(GLOBAL const T*) const THREAD {}
  FUNC void flush(GLOBAL T*, int) const THREAD {}

  template <int kDepth, int kPadded, bool kAlongLines>
  FUNC void clear_padding() const THREAD {
    static_assert(kDepth == kPadded, "only shared memory can be padded");
  }
};

}  // namespace glass
