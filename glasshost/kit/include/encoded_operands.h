// A product's encoded operands, from the generated Operands and GemmParams. Those have the fields
// for zero points, biases, a factor and blocks only on a side that is encoded.
#pragma once

#include "batch.h"
#include "encoded.h"

namespace glass {

// One product's matrix of some array, whose lines are its rows or its columns.
template <typename T, bool kByRows, int kRank>
FUNC Lines<T> lines_of(GLOBAL const void* array, THREAD const Strides<kRank>& its,
                       THREAD const Batch<kRank>& batch, int64 problem) {
  return {static_cast<GLOBAL const T*>(array) + batch.offset(problem, its),
          kByRows ? its.row : its.column, kByRows ? its.column : its.row};
}

// Its lines are a's rows.
template <typename Spec, typename Arrays, typename Params>
FUNC Encoded<Spec> encoded_a(Arrays x, THREAD const Params& gemm, int64 problem) {
  using Its = Scaling<Spec>;
  return {
      lines_of<typename Spec::T, true>(x.a, gemm.a, gemm.batch, problem),
      {lines_of<typename Its::Scale, true>(x.a_scales, gemm.a_scales, gemm.batch, problem),
       lines_of<typename Its::Zero, true>(x.a_zeros, gemm.a_zeros, gemm.batch, problem),
       lines_of<typename Its::Bias, true>(x.a_biases, gemm.a_biases, gemm.batch, problem),
       lines_of<float, true>(x.a_factor, gemm.a_factor, gemm.batch, problem).corner, gemm.a_blocks},
      gemm.k,
      0};
}

// Its lines are b's columns.
template <typename Spec, typename Arrays, typename Params>
FUNC Encoded<Spec> encoded_b(Arrays x, THREAD const Params& gemm, int64 problem) {
  using Its = Scaling<Spec>;
  return {lines_of<typename Spec::T, false>(x.b, gemm.b, gemm.batch, problem),
          {lines_of<typename Its::Scale, false>(x.b_scales, gemm.b_scales, gemm.batch, problem),
           lines_of<typename Its::Zero, false>(x.b_zeros, gemm.b_zeros, gemm.batch, problem),
           lines_of<typename Its::Bias, false>(x.b_biases, gemm.b_biases, gemm.batch, problem),
           lines_of<float, false>(x.b_factor, gemm.b_factor, gemm.batch, problem).corner,
           gemm.b_blocks},
          gemm.k,
          0};
}

}  // namespace glass
