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
    const float k_scale = params.k_scale.at(arrays.k_scale, 0, params.k_factor);
    const float v_scale = params.v_scale.at(arrays.v_scale, 0, params.v_factor);

    // All loads come before the first store, which the compiler must assume could alias them.
    const int run = first + thread;
    const Runs keys(arrays.k, params.k, params.heads, params.head_size, token, run);
    const Runs values(arrays.v, params.v, Config::has_values ? params.heads : 0, params.value_size,
                      token, run);
    keys.store(arrays.k_cache, params.k_cache, page, place,
               params.error.checked_scale(k_scale, kBadKeyScale));
    values.store(arrays.v_cache, params.v_cache, page, place,
                 params.error.checked_scale(v_scale, kBadValueScale));
  }

  // One thread's part of a token's keys, or of its values.
  struct Runs {
    int count, heads[kRuns], elements[kRuns];
    Given given[kRuns];

    FUNC Runs(GLOBAL const typename Config::In* from, THREAD const HeadStrides& strides,
              int head_count, int size, int64 token, int first) THREAD : count(head_count) {
      UNROLL
      for (int i = 0; i < kRuns; ++i) {
        const unsigned item = unsigned(first + i * Config::kThreads) * kRun;
        heads[i] = item / size;
        elements[i] = item % size;
        if (has(i))
          given[i] = load_pack<Given>(from + strides.offset(0, token, heads[i], elements[i]));
      }
    }

    FUNC bool has(int i) const THREAD { return unsigned(heads[i]) < unsigned(count); }

    FUNC void store(GLOBAL typename Config::Cache* cache, THREAD const HeadStrides& strides,
                    int page, int place, float scale) const THREAD {
      UNROLL
      for (int i = 0; i < kRuns; ++i) {
        if (has(i))
          store_pack(cache + strides.offset(page, place, heads[i], elements[i]),
                     divided(given[i], scale));
      }
    }
  };

  static FUNC Stored divided(Given given, float scale) {
    Stored stored;
    UNROLL
    for (int e = 0; e < kRun; ++e) set_real(stored.at[e], static_cast<float>(given.at[e]) / scale);
    return stored;
  }
};

}  // namespace glass
