// Many small GEMMs per block, each of which picks its operands by index.
#pragma once

#include "error_flag.h"
#include "pool.h"
#include "small_gemm.h"

namespace glass {

template <typename Config>
struct SmallGatherGemm {
  // small.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;

  // See small_gemm.h's OwnOperands. A problem that has no matrix reads the pool's first.
  struct Picks {
    GLOBAL const void* a_index;
    GLOBAL const void* b_index;
    THREAD const Params& params;

    FUNC int a(int64 problem) const THREAD {
      return params.a.of(a_index, params.gemm.batch, problem);
    }
    FUNC int b(int64 problem) const THREAD {
      return params.b.of(b_index, params.gemm.batch, problem);
    }

    FUNC int64 a_offset(int64 problem) const THREAD {
      if (a(problem) == kOutOfRange) params.error.set(kBadAIndex);
      return params.a.pool.batch.offset(larger(a(problem), 0), params.a.pool.matrices);
    }

    FUNC int64 b_offset(int64 problem) const THREAD {
      if (b(problem) == kOutOfRange && a(problem) != kOutOfRange) params.error.set(kBadBIndex);
      return params.b.pool.batch.offset(larger(b(problem), 0), params.b.pool.matrices);
    }

    FUNC int64 bias_offset(int64 problem) const THREAD {
      return params.b.pool.batch.offset(larger(b(problem), 0), params.b.pool.bias);
    }

    FUNC Filling filling(int64 problem) const THREAD {
      const int least = smaller(a(problem), b(problem));
      return {least < 0, least == kOutOfRange ? not_a_number() : 0};
    }
  };

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const Picks picks{arrays.a_index, arrays.b_index, params};
    SmallGemm<Config>::run_with(picks, worker, arrays.operands, params.gemm);
  }
};

}  // namespace glass
