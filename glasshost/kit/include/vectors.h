// Small operands whose type is a run-time argument, so that another type compiles no new kernel.
#pragma once

#include "basics.h"

namespace glass {

// An int32 or int64 as two raw words. Loading one needs no arithmetic, so the load can be issued
// long before its use without stalling.
struct Index {
  int low, high;

  FUNC bool is_below(int limit) const THREAD {
    return high == 0 && unsigned(low) < unsigned(limit);
  }

  FUNC bool is_at_most(int limit) const THREAD {
    return high == 0 && unsigned(low) <= unsigned(limit);
  }

  // Whether it is -1, which marks padding.
  FUNC bool is_padding(int64 words) const THREAD { return low == -1 && high == 1 - words; }
};

// An array of int32 or int64, which has 1 or 2 `words` per element. The strides count 32-bit words.
struct Indices {
  int64 words, row_stride, column_stride;

  FUNC GLOBAL const int* entry(GLOBAL const void* array, int64 row, int64 column = 0) const THREAD {
    return static_cast<GLOBAL const int*>(array) + row * row_stride + column * column_stride;
  }

  FUNC Index at(GLOBAL const void* array, int64 row, int64 column = 0) const THREAD {
    GLOBAL const int* own = entry(array, row, column);
    return {own[0], words == 2 ? own[1] : 0};
  }
};

struct Reals {
  enum Type { absent, float32, float16, bfloat16 };

  int64 type, stride;

  FUNC float at(GLOBAL const void* array, int64 index, float if_absent) const THREAD {
    if (type == absent) return if_absent;
    const int64 offset = index * stride;
    if (type == float32) return static_cast<GLOBAL const float*>(array)[offset];
    if (type == float16) return static_cast<float>(static_cast<GLOBAL const half*>(array)[offset]);
    return static_cast<float>(static_cast<GLOBAL const bfloat*>(array)[offset]);
  }
};

// Divides a number below 2^30 by a multiplication, since a GPU has no instruction that divides.
struct Divisor {
  int multiplier, shift;

  FUNC int quotient(int x) const THREAD { return int(int64(x) * multiplier >> shift); }
};

// In elements. `outer` steps from page to page, or from request to request.
struct HeadStrides {
  int64 outer, token, head, element;

  FUNC int64 offset(int64 outer_index, int64 token_index, int64 head_index,
                    int64 element_index = 0) const THREAD {
    return outer_index * outer + token_index * token + head_index * head + element_index * element;
  }
};

}  // namespace glass
