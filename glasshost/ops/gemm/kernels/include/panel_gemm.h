// Products that are too large for small_gemm.h to keep several blocks on a core. A block computes
// one panel of rows, with the whole of b.
#pragma once

#include "one_product.h"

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
    operands = operands_of(operands, params, product, top);
    worker.block = 0;
    SmallGemm<Config>::run_with(OwnOperands{}, worker, operands, params.gemm, first - top);
  }
};

}  // namespace glass
