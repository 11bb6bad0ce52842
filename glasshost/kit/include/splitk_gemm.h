// Partial sums of a deep product: each block takes one stretch of k. splitk_sum.h adds them.
#pragma once

#include "tile_product.h"

namespace glass {

template <typename Config>
struct SplitkGemm {
  using Arrays = Operands<Config>;

  // `out` is the partial sums: one whole matrix for each split of each problem.
  struct Params {
    Product<Config> product;
    int64 splits, stretch;
  };

  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& params) {
    THREAD const Product<Config>& product = params.product;
    let_next_kernel_start();
    TileProduct<Config> tile(worker, product);
    operands.out += tile.problem * product.m * product.n;
    const int64 first = tile.problem % int(params.splits) * params.stretch;
    tile.problem /= int(params.splits);

    typename Config::Mma mma(worker.index);
    tile.multiply(mma, operands, first, smaller(params.stretch, product.k - first));
    tile.store(mma, operands);
  }
};

}  // namespace glass
