// Stores new keys and values in a paged cache. A slot that is out of range is skipped.
#pragma once

#include "float8.h"
#include "vectors.h"

namespace glass {

template <typename Config>
struct WriteCache {
  struct Arrays {
    GLOBAL const typename Config::In* k;
    GLOBAL const typename Config::In* v;
    GLOBAL const void* slots;
    GLOBAL const void* k_scale;
    GLOBAL const void* v_scale;
    GLOBAL typename Config::Cache* k_cache;
    GLOBAL typename Config::Cache* v_cache;
  };

  struct Params {
    float k_factor, v_factor;
    int heads, head_size, page_size, capacity;
    int64 blocks_per_token;
    HeadStrides k, v, k_cache, v_cache;
    Indices slots;
    Reals k_scale, v_scale;
  };

  CONST int kItems = Config::kItems;

  // A block takes kItems x kThreads elements of one token.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const int64 token = worker.block / params.blocks_per_token;
    const int first = int(worker.block % params.blocks_per_token) * kItems * Config::kThreads;
    const Index slot = params.slots.at(arrays.slots, token);
    if (!slot.is_below(params.capacity)) return;
    const int page = slot.low / params.page_size, place = slot.low % params.page_size;
    const float k_scale = params.k_scale.at(arrays.k_scale, 0, params.k_factor);
    const float v_scale = params.v_scale.at(arrays.v_scale, 0, params.v_factor);

    // All loads come before the first store, which for all the compiler knows could alias them.
    int heads[kItems], elements[kItems];
    float k[kItems], v[kItems];
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      const unsigned item = first + i * Config::kThreads + worker.index;
      heads[i] = item / params.head_size;
      elements[i] = item % params.head_size;
      if (heads[i] >= params.heads) continue;
      k[i] = read_real(arrays.k + params.k.offset(0, token, heads[i], elements[i]));
      v[i] = read_real(arrays.v + params.v.offset(0, token, heads[i], elements[i]));
    }
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (heads[i] >= params.heads) continue;
      write_real(arrays.k_cache + params.k_cache.offset(page, place, heads[i], elements[i]),
                 k[i] / k_scale);
      write_real(arrays.v_cache + params.v_cache.offset(page, place, heads[i], elements[i]),
                 v[i] / v_scale);
    }
  }
};

}  // namespace glass
