// Tall products with two tiny sides, such as points times a rotation. Groups of rows are the
// problems of small_gemm.h. A block keeps to one product, so that all its rows share one b.
#pragma once

#include "one_product.h"

namespace glass {

template <typename Config>
struct TallGemm {
  // tall.py lists the fields of these generated structs. `gemm` has the groups of one product.
  using Arrays = Operands;
  using Params = KernelParams;

  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& params) {
    // A launch has fewer than 2^31 blocks, and a division in 32 bits is much the cheaper.
    const unsigned each = unsigned(params.blocks_each), product = unsigned(worker.block) / each;
    operands = operands_of(operands, params, product);
    worker.block -= product * each;
    SmallGemm<Config>::run(worker, operands, params.gemm);
  }
};

}  // namespace glass
