// A large product with its epilogue: one tile of the result for each block. This is only wiring.
#pragma once

#include "block_mma.h"
#include "epilogue.h"
#include "main_loop.h"
#include "plain_mma.h"

namespace glass {

template <typename Config>
struct FusedGemm {
  using Arrays = Operands<Config>;
  using Params = Product<Config>;
  using Mma = typename Config::Mma;
  using LoaderA = BlockLoader<typename Config::A, Config::BM, Config::BK, Config::kThreads,
                              !Config::align_M, !Config::align_K>;
  using LoaderB = BlockLoader<typename Config::B, Config::BN, Config::BK, Config::kThreads,
                              !Config::align_N, !Config::align_K>;
  static_assert(Mma::kThreads == Config::kThreads, "every thread multiplies");

  // Blocks go down this many tile rows before moving right, so that they share a and b in L2.
  CONST int kBand = 8;

  static FUNC void run(Worker worker, Arrays operands, THREAD const Params& product) {
    const int tile_rows = int(ceil_div<int64>(product.m, Config::BM));
    const int tile_columns = int(ceil_div<int64>(product.n, Config::BN));
    const int block = int(worker.block);
    const int problem = Config::has_batch ? block / (tile_rows * tile_columns) : 0;
    const int tile = block - problem * tile_rows * tile_columns;
    const int top = tile / tile_columns / kBand * kBand;
    const int height = smaller(int(kBand), tile_rows - top);
    const int in_band = tile - top * tile_columns;
    const int64 row = int64(top + in_band % height) * Config::BM;
    const int64 column = int64(in_band / height) * Config::BN;

    LoaderA a(worker.index,
              operands.a + product.batch.offset(problem, product.a) + row * product.a.row,
              product.a.row, product.a.column, product.m - row, int(product.k));
    LoaderB b(worker.index,
              operands.b + product.batch.offset(problem, product.b) + column * product.b.column,
              product.b.column, product.b.row, product.n - column, int(product.k));
    Mma mma(worker.index);
    const MainLoop<Config::kStages, Config::BK, LoaderA, LoaderB> loop{worker};
    loop.run(a, b, mma, int(ceil_div<int64>(product.k, Config::BK)));

    const Output<Config> output(product, operands, problem);
    output.template store<Config::kOutRun, !Config::align_M, !Config::align_N>(mma, row, column);
  }
};

}  // namespace glass
