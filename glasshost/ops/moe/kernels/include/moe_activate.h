// Applies the gate to the first product's sums, and rounds them to the type of x.
#pragma once

#include "expert_gate.h"

namespace glass {

template <typename Config>
struct MoeActivate {
  // launches.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;
  using In = typename Config::In;
  using Real = typename Config::Real;
  CONST int kRun = Config::kRun;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const unsigned block = unsigned(worker.block), across = unsigned(params.blocks_across);
    const int64 row = block / across, width = params.intermediate;
    const int64 column = (int64(block % across) * Config::kThreads + worker.index) * kRun;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (column >= width) return;

    GLOBAL const Real* from = static_cast<GLOBAL const Real*>(arrays.sums) +
                              row * width * (Config::has_gate ? 2 : 1) +
                              column * (Config::is_interleaved ? 2 : 1);
    const int64 apart = Config::is_interleaved ? int64(kRun) : Config::has_gate ? width : int64(0);
    const Pack<Real, kRun> sums[2] = {load_pack<Pack<Real, kRun>>(from),
                                      load_pack<Pack<Real, kRun>>(from + apart)};
    Pack<In, kRun> hidden;
    UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int gate = Config::is_interleaved ? 2 * i : i;
      const int up = Config::is_interleaved ? gate + 1 : kRun + i;
      hidden.at[i] = static_cast<In>(hidden_activation<Config>(
          sums[gate / kRun].at[gate % kRun], sums[up / kRun].at[up % kRun], params.scalars));
    }
    store_pack(static_cast<GLOBAL In*>(arrays.rows) + row * width + column, hidden);
  }
};

}  // namespace glass
