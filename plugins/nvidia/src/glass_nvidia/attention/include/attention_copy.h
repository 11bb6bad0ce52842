// Copies long prefills' FP8 keys and values to scratch, in 16 bits and in pages that TMA can read.
//
// Otherwise each query tile would gather and widen them again, on the cores that run the softmax.
// A bad page becomes NaN keys and zero values, as in attention_loaders.h.
#pragma once

#include "cache_copy.h"
#include "float8.h"
#include "warp.h"

namespace glass {

template <typename Config>
struct AttentionCopy {
  // cache_copy.py lists the fields of the first. The kernel's output is the copy's block table.
  using Arrays = CopyArrays;
  using Params = AttentionParams;
  using Copied = CacheCopy<Config>;
  using From = typename Config::From;
  using To = typename Config::To;
  CONST int kRun = kVectorBytes / sizeof(To), kPageSize = Copied::kPageSize;
  using Vector = Pack<To, kRun>;
  // A team of threads copies one key, and each has so many loads in flight.
  CONST int kKeys = Config::kKeysPerBlock, kTeam = Config::kThreads / kKeys, kBatch = 4;

  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    let_next_kernel_start();
    copy_key({arrays.call, params}, arrays, blockIdx.x * kKeys + worker.index / kTeam);
    // This runs beside the schedule, and the next kernel waits only for this one.
    if (blockIdx.x == 0) wait_for_previous_kernel();
  }

  // `slot` counts through all pages of the copy.
  static FUNC void copy_key(const AttentionCall& call, const Arrays& arrays, int slot) {
    const Params& params = call.params;
    call.prefetch_lengths(threadIdx.x);
    const int page = slot / kPageSize;
    const Group request = call.request_of_token(page * kPageSize / Copied::keys_per_token(params));
    const int kv_len = call.kv_len(request);
    if (!Copied::has(params, request.items, kv_len)) return;
    const int key = slot - Copied::first_page(params, request.items) * kPageSize;
    if (key >= kv_len) return;
    if (key % kPageSize == 0 && threadIdx.x == 0) {
      const int64 width = ceil_div(params.most_keys, kPageSize);
      static_cast<int*>(call.arrays.output)[request.index * width + key / kPageSize] = page;
    }
    const int first_position = kv_len - (request.items.end - request.items.first);
    if (key < call.keys_seen(first_position, kv_len).first) return;

    const int entry = params.by_page_size.quotient(key), token = key - entry * params.page_size;
    const Index from = params.block_table.at(call.arrays.block_table, request.index, entry);
    const bool is_valid = from.is_below(params.pages);
    if (!is_valid) params.error.set(kBadPage);
    const auto source = [&](const void* array, const HeadStrides& strides) {
      return is_valid ? static_cast<const From*>(array) + strides.offset(from.low, token, 0)
                      : nullptr;
    };
    copy_heads<Config::kHeadSize>(arrays.keys, slot, source(call.arrays.k, params.k), params.k.head,
                                  params.kv_heads, ~0u);
    copy_heads<Config::kValueSize>(arrays.values, slot, source(call.arrays.v, params.v),
                                   params.v.head, params.kv_heads, 0);
  }

  // With no source, it writes `filler`.
  template <int kSize>
  static FUNC void copy_heads(void* copy, int slot, const From* from, int64 head_stride, int heads,
                              unsigned filler) {
    using Words = Pack<unsigned, kRun / 4>;
    constexpr unsigned kVectors = kSize / kRun;
    const unsigned count = heads * kVectors;
    Vector* to = static_cast<Vector*>(copy) + int64(slot) * count;
    UNROLL_BY(1)
    for (unsigned first = threadIdx.x % kTeam; first < count; first += kBatch * kTeam) {
      Words words[kBatch] = {};
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const unsigned own = first + i * kTeam;
        if (from && own < count)
          words[i] = load_pack<Words>(from + own / kVectors * head_stride + own % kVectors * kRun);
      }
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const unsigned own = first + i * kTeam;
        const Vector vector = from ? Decoder<From, To>::run(words[i].at)
                                   : bit_cast<Vector>(uint4{filler, filler, filler, filler});
        if (own < count) write_pack(to + own, vector);
      }
    }
  }
};

}  // namespace glass
