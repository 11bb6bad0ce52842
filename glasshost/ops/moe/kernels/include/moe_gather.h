// Copies the tokens into the order of moe_sort.h. A block has one place.
#pragma once

#include "token_row.h"

namespace glass {

template <typename Config>
struct MoeGather {
  // launches.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int token = static_cast<GLOBAL const int*>(arrays.tokens)[worker.block];
    copy_token<Config>(worker, arrays, params, token, worker.block);
  }
};

}  // namespace glass
