// The last step of split attention: partial results are added in their order, and rounded once.
#pragma once

#include "attention_segments.h"
#include "softmax.h"

namespace glass {

template <typename Config>
struct AttentionCombine {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Out = typename Config::Out;
  using Quad = Pack<float, 4>;
  // The partial results that a thread has in flight.
  CONST int kBatch = Config::kBatch;

  struct Combined {
    float peak, total;
    Quad sums;

    FUNC void add(GLOBAL const float* record, int64 stride, int column, int count) THREAD {
      Pack<float, 2> heads[kBatch];
      Quad parts[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        heads[i] = i < count ? load_pack<Pack<float, 2>>(record + i * stride)
                             : Pack<float, 2>{{minus_infinity(), 0}};
        parts[i] = i < count ? load_pack<Quad>(record + i * stride + 4 + column) : Quad{};
      }
      float top = peak;
      UNROLL
      for (int i = 0; i < kBatch; ++i) top = math::max(top, heads[i].at[0]);
      const float decay = Weighing<Config>::weight(peak, top);
      peak = top;
      total *= decay;
      UNROLL
      for (int e = 0; e < 4; ++e) sums.at[e] *= decay;
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float weight = Weighing<Config>::weight(heads[i].at[0], top);
        total = math::fma(weight, heads[i].at[1], total);
        UNROLL
        for (int e = 0; e < 4; ++e) sums.at[e] = math::fma(weight, parts[i].at[e], sums.at[e]);
      }
    }
  };

  // A thread takes four neighbouring elements of the result.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const AttentionCall call{arrays, params};
    const int quads = ceil_div(params.head_size, 4), heads = params.kv_heads * params.group;
    const int64 item = worker.block * Config::kThreads + worker.index;
    const int column = int(item % quads) * 4, head = int(item / quads % heads);
    const int token = int(item / quads / heads);
    if (token >= params.tokens) return;

    const Segments segments(call);
    const int request = call.find_request(token, 0), start = call.start(request);
    const int row = token * params.group + head % params.group, kv_head = head / params.group;
    const Span own = segments.of(call.first_strip(request, Config::BM) +
                                 (row - start * params.group) / Config::BM);

    GLOBAL const float* partials = static_cast<GLOBAL const float*>(arrays.partials);
    Combined combined{minus_infinity(), 0, {}};
    UNROLL_BY(1)
    for (int segment = own.first; segment < own.end; segment += kBatch) {
      combined.add(partials + segments.record(segment, Config::BM, row, kv_head),
                   segments.record(1, Config::BM, 0, 0), column, own.end - segment);
    }

    const Weighing<Config> weighing(call, head, combined.peak, combined.total);
    GLOBAL Out* out = static_cast<GLOBAL Out*>(arrays.output) +
                      call.offset(params.out, request, start, {token - start, head});
    UNROLL
    for (int e = 0; e < 4; ++e) {
      if (column + e < params.head_size)
        out[(column + e) * params.out.element] =
            static_cast<Out>(weighing.result(combined.sums.at[e]));
    }
  }
};

}  // namespace glass
