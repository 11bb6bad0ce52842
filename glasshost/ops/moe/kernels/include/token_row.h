// A block's copy of one token of x to a row of scratch.
#pragma once

#include "basics.h"

namespace glass {

template <typename Config>
FUNC void copy_token(Worker worker, KernelArrays arrays, THREAD const KernelParams& params,
                     int64 token, int64 place) {
  using In = typename Config::In;
  GLOBAL const In* from = arrays.x + token * params.x.row;
  GLOBAL In* to = static_cast<GLOBAL In*>(arrays.rows) + place * params.hidden;
  UNROLL_BY(4)
  for (int64 i = worker.index * Config::kRun; i < params.hidden;
       i += Config::kThreads * Config::kRun)
    copy_pack<Pack<In, Config::kRun>>(to + i, from + i * params.x.column);
}

}  // namespace glass
