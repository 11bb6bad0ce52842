// Moves rows that may lie anywhere, such as the tokens of a paged cache, into a tile.
#pragma once

#include "float8.h"
#include "tile.h"

namespace glass {

// The offset of a row that is not to be read. The tile gets zeros.
CONST int64 kNoRow = -(int64(1) << 62);

// One vector on its way to shared memory, with the interface of Copy. Bytes are decoded.
template <typename From, typename To>
struct Transfer {
  using Words = Pack<unsigned, kVectorBytes / 4>;
  CONST int kPiece = kVectorBytes / sizeof(To);

  Words words;

  FUNC void begin(SHARED To*, GLOBAL const From* from, bool valid) THREAD {
    words = valid ? load_pack<Words>(reinterpret_cast<GLOBAL const unsigned*>(from)) : Words{};
  }

  FUNC void end(SHARED To* to) const THREAD {
    UNROLL
    for (int e = 0; e < kVectorBytes; e += kPiece)
      store_pack(to + e, Decoder<From, To>::run(&words.at[e / 4]));
  }
};

template <typename T>
struct Transfer<T, T> {
  Copy<Pack<T, kVectorBytes / sizeof(T)>> copy;

  FUNC void begin(SHARED T* to, GLOBAL const T* from, bool valid) THREAD {
    copy.begin(to, from, valid);
  }
  FUNC void end(SHARED T* to) const THREAD { copy.end(to); }
};

// How rows lie in memory: as aligned vectors, not so, or so if their elements prove neighbours.
enum class Rows { vectors, elements, unknown };

// Rows have kLength elements, and are padded with zeros to kWidth. Spec has T and kRows.
template <typename Spec, typename Matrix, int kHeight, int kLength, int kWidth, int kThreads>
struct RowLoader {
  using From = typename Spec::T;
  using To = typename Matrix::Element;
  CONST int kRun = kVectorBytes / sizeof(From);

  // The threads cover a patch, and repeat it down and along. It is as wide as the banks at most.
  CONST int kAcross = common_power_of_two(kWidth / kRun, 128 / int(kRun * sizeof(To)));
  CONST int kDown = kThreads / kAcross;
  CONST int kPatchesDown = (kHeight + kDown - 1) / kDown, kPatchesAlong = kWidth / kRun / kAcross;

  GLOBAL const From* source;
  int64 element_stride;
  Matrix tile;
  int member;
  Transfer<From, To> transfers[kPatchesDown][kPatchesAlong];

  FUNC RowLoader(int own_index, GLOBAL const void* array, int64 stride, Matrix into) THREAD
      : source(static_cast<GLOBAL const From*>(array)),
        element_stride(stride),
        tile(into),
        member(own_index) {}

  // `offsets` says where each row starts. Work between this and `end` hides the loads.
  FUNC void begin(SHARED const int64* offsets) THREAD {
    if (!moves_vectors()) return copy_elements(offsets);
    UNROLL
    for (int i = 0; i < kPatchesDown; ++i) {
      if (!takes_part(i)) continue;
      const int64 offset = offsets[row(i)];
      UNROLL
      for (int j = 0; j < kPatchesAlong; ++j) {
        const bool valid = offset > kNoRow && (kLength == kWidth || column(j) < kLength);
        transfers[i][j].begin(tile.at(row(i), column(j)), source + offset + column(j), valid);
      }
    }
  }

  FUNC void end() const THREAD {
    if (!moves_vectors()) return;
    UNROLL
    for (int i = 0; i < kPatchesDown; ++i) {
      if (!takes_part(i)) continue;
      UNROLL
      for (int j = 0; j < kPatchesAlong; ++j) transfers[i][j].end(tile.at(row(i), column(j)));
    }
  }

  FUNC void copy_elements(SHARED const int64* offsets) const THREAD {
    UNROLL_BY(4)
    for (unsigned e = member; e < kHeight * kWidth; e += kThreads) {
      const int64 offset = offsets[e / kWidth];
      const int along = e % kWidth;
      const bool valid = offset > kNoRow && along < kLength;
      *tile.at(e / kWidth, along) =
          static_cast<To>(valid ? read_real(source + offset + along * element_stride) : 0.0f);
    }
  }

  FUNC bool moves_vectors() const THREAD {
    return Spec::kRows == Rows::vectors || (Spec::kRows == Rows::unknown && element_stride == 1);
  }

  FUNC int row(int patch) const THREAD { return patch * kDown + member / kAcross; }
  FUNC int column(int patch) const THREAD { return (patch * kAcross + member % kAcross) * kRun; }
  FUNC bool takes_part(int patch) const THREAD {
    return kHeight % kDown == 0 || row(patch) < kHeight;
  }
};

}  // namespace glass
