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
  // Few blocks fit on a core, so it idles while they load. A block shortens that wait for one that
  // starts a little later, by bringing its operands into the device's cache.
  CONST int kAhead = 4, kCacheLineBytes = 128;

  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& params) {
    const unsigned product = unsigned(worker.block) / Config::kPanels;
    // All panels have kM rows, so the last may start inside the one before it.
    const int first = unsigned(worker.block) % Config::kPanels * Config::kM;
    const int top = smaller(first, Config::kRows - Config::kM);
    if (Config::kPrefetches && product + kAhead < params.products.count) {
      const Operands later = operands_of(operands, params, product + kAhead);
      prefetch_share(worker, later.a, Config::kRows * Config::kK);
      prefetch_share(worker, later.b, Config::kK * Config::kN);
    }
    operands = operands_of(operands, params, product, top);
    worker.block = 0;
    SmallGemm<Config>::run_with(OwnOperands{}, worker, operands, params.gemm, first - top);
  }

  // The blocks of one product share the work.
  template <typename T>
  static FUNC void prefetch_share(Worker worker, GLOBAL const T* matrix, int size) {
    constexpr int kLine = kCacheLineBytes / sizeof(T),
                  kThreads = Config::kPanels * Config::kThreads;
    const int own = unsigned(worker.block) % Config::kPanels * Config::kThreads + worker.index;
    for (int i = own * kLine; i < size; i += kThreads * kLine) prefetch(matrix + i);
  }
};

}  // namespace glass
