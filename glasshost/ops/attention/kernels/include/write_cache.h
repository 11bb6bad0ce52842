// Stores new keys and values in a paged cache. A slot that is out of range is reported and skipped.
#pragma once

#include "distinct.h"
#include "error_flag.h"
#include "float8.h"

namespace glass {

template <typename Config>
struct WriteCache {
  // write_cache.py generates these.
  using Arrays = WriteCacheArrays;
  using Params = WriteCacheParams;
  CONST int kItems = Config::kItems, kRun = Config::kRun, kRuns = Config::kRuns;
  using Given = Pack<typename Config::In, kRun>;
  using Stored = Pack<typename Config::Cache, kRun>;

  // The first blocks look for a slot that two tokens share, while the others store.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    if (worker.block >= params.checking_blocks) {
      store(worker.block - params.checking_blocks, worker.index, arrays, params);
    } else if (!Distinct<Config::kThreads, kItems>::holds(worker, params.slots, arrays.slots,
                                                          params.tokens, params.shares)) {
      params.error.set(kBadSlot);
    }
  }

  // A block takes kRuns x kThreads runs of one token.
  static FUNC void store(int64 block, int thread, Arrays arrays, THREAD const Params& params) {
    const int64 token = block / params.blocks_per_token;
    const int first = int(block % params.blocks_per_token) * kRuns * Config::kThreads;
    const Index slot = params.slots.at(arrays.slots, token);
    if (!slot.is_below(params.capacity)) {
      if (thread == 0 && !slot.is_padding(params.slots.words)) params.error.set(kBadSlot);
      return;
    }
    const int page = slot.low / params.page_size, place = slot.low % params.page_size;
    float k_scale = params.k_scale.at(arrays.k_scale, 0, params.k_factor);
    float v_scale = params.v_scale.at(arrays.v_scale, 0, params.v_factor);

    // All loads come before the first store, which the compiler must assume could alias them.
    int heads[kRuns], elements[kRuns];
    Given k[kRuns], v[kRuns];
    UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const unsigned item = unsigned(first + i * Config::kThreads + thread) * kRun;
      heads[i] = item / params.head_size;
      elements[i] = item % params.head_size;
      if (heads[i] >= params.heads) continue;
      k[i] = load_pack<Given>(arrays.k + params.k.offset(0, token, heads[i], elements[i]));
      v[i] = load_pack<Given>(arrays.v + params.v.offset(0, token, heads[i], elements[i]));
    }
    k_scale = params.error.checked_scale(k_scale, kBadKeyScale);
    v_scale = params.error.checked_scale(v_scale, kBadValueScale);
    UNROLL
    for (int i = 0; i < kRuns; ++i) {
      if (heads[i] >= params.heads) continue;
      store_pack(arrays.k_cache + params.k_cache.offset(page, place, heads[i], elements[i]),
                 divided(k[i], k_scale));
      store_pack(arrays.v_cache + params.v_cache.offset(page, place, heads[i], elements[i]),
                 divided(v[i], v_scale));
    }
  }

  static FUNC Stored divided(Given given, float scale) {
    Stored stored;
    UNROLL
    for (int e = 0; e < kRun; ++e) set_real(stored.at[e], static_cast<float>(given.at[e]) / scale);
    return stored;
  }
};

}  // namespace glass
