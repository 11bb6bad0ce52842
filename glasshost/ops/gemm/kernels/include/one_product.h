// For kernels whose blocks each work within one product of a batch.
#pragma once

#include "small_gemm.h"

namespace glass {

// The operands of that product, from row `top` on. tall.py's `products_fields` has the strides.
FUNC Operands operands_of(Operands all, THREAD const KernelParams& params, unsigned product,
                          int top = 0) {
  all.a += params.products.offset(product, params.a) + top * params.a.row;
  all.b += params.products.offset(product, params.b);
  all.c += params.products.offset(product, params.c) + top * params.c.row;
  all.bias += top * params.gemm.bias.row;
  all.out += params.products.offset(product, params.out) + top * params.out.row;
  return all;
}

}  // namespace glass
