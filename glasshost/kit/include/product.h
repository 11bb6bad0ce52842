// What every GEMM kernel is told at run time. product.py packs it.
#pragma once

#include "basics.h"

namespace glass {

// In elements; 0 where an operand is broadcast.
template <int kRank>
struct Strides {
  int64 row, column;
  int64 batch[kRank];
};

template <int kRank>
struct Batch {
  int64 count;
  int64 sizes[kRank];

  // Where the matrix of one problem starts.
  FUNC int64 offset(int64 problem, THREAD const Strides<kRank>& strides) const THREAD {
    int64 elements = 0;
    UNROLL
    for (int axis = kRank - 1; axis > 0; --axis) {
      elements += problem % sizes[axis] * strides.batch[axis];
      problem /= sizes[axis];
    }
    return elements + problem * strides.batch[0];
  }
};

template <typename Real>
struct Scalars {
  Real alpha, beta, low, high;
};

template <typename Config>
struct Product {
  Scalars<typename Config::Real> scalars;
  Batch<Config::kRank> batch;
  int64 m, n, k;
  // An MX operand's are those of its codes, as they are stored.
  Strides<Config::kRank> a, b, a_scales, b_scales, c, bias, out;
};

// `c` and `bias` must not be read unless the configuration uses them. `out` may be `c`.
template <typename Config>
struct Operands {
  GLOBAL const typename Config::StoredA* a;
  GLOBAL const typename Config::StoredB* b;
  GLOBAL const Byte* a_scales;
  GLOBAL const Byte* b_scales;
  GLOBAL const typename Config::C* c;
  GLOBAL const typename Config::Bias* bias;
  GLOBAL typename Config::Out* out;
};

}  // namespace glass
