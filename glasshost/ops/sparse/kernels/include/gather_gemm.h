// A batch of GEMMs, each of which picks its operands by index.
#pragma once

#include "pool.h"
#include "tile_gemm.h"

namespace glass {

template <typename Config>
struct GatherGemm {
  // candidates.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    THREAD const GemmParams& gemm = params.gemm;
    const TileGemm<Config> tile(worker, gemm);
    const int a = params.a.of(arrays.a_index, gemm.batch, tile.problem);
    const int b = params.b.of(arrays.b_index, gemm.batch, tile.problem);
    Operands operands = arrays.operands;
    if (a < 0 || b < 0) {
      const bool is_bad = smaller(a, b) == kOutOfRange;
      if (is_bad && worker.index == 0) params.error.set(a == kOutOfRange ? kBadAIndex : kBadBIndex);
      return tile.fill(is_bad ? not_a_number() : 0, operands, EvenRows{gemm.out.row});
    }

    operands.a += params.a.pool.batch.offset(a, params.a.pool.matrices);
    params.b.pool.template pick_b<typename Config::B>(operands, b);
    typename Config::Mma mma(worker.index);
    tile.multiply(mma, operands, 0, gemm.k);
    tile.store(mma, operands);
  }
};

}  // namespace glass
