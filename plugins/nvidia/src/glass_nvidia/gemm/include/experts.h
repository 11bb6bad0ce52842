// Helpers for a GEMM whose groups of rows each have their own b. experts.py lists the fields that
// it adds to the generated KernelArrays and KernelParams.
#pragma once

#include "groups.h"

namespace glass {

FUNC Groups expert_groups(const KernelArrays& arrays, const KernelParams& params) {
  return {arrays.offsets, params.offsets, int(params.experts), int(params.gemm.m), 1};
}

// Moves the scales and the bias to one expert's. Its b is reached through the tensor map.
FUNC Operands expert_operands(const KernelArrays& arrays, const KernelParams& params, int expert) {
  Operands own = arrays.operands;
  own.b_scales += expert * params.scales_stride;
  own.bias += expert * params.bias_stride;
  return own;
}

}  // namespace glass
