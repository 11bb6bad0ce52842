// Products that are too large for small_gemm.h to keep several blocks on a core. A block computes
// one panel of rows, with the whole of b.
#pragma once

#include "small_gemm.h"

namespace glass {

template <typename Config>
struct PanelGemm {
  // panels.py lists the fields of these generated structs. `gemm` has one panel.
  using Arrays = Operands;
  using Params = KernelParams;

  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& params) {
    const unsigned product = unsigned(worker.block) / Config::kPanels;
    // All panels have kM rows, so the last may start inside the one before it.
    const int first = unsigned(worker.block) % Config::kPanels * Config::kM;
    const int top = smaller(first, Config::kRows - Config::kM);
    operands.a += params.products.offset(product, params.a) + top * params.a.row;
    operands.b += params.products.offset(product, params.b);
    operands.c += params.products.offset(product, params.c) + top * params.c.row;
    operands.bias += top * params.gemm.bias.row;
    operands.out += params.products.offset(product, params.out) + top * params.out.row;
    worker.block = 0;
    SmallGemm<Config>::run_with(OwnOperands{}, worker, operands, params.gemm, first - top);
  }
};

}  // namespace glass
