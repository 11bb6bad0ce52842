// Joins two parts' results, each weighted by its share of the softmax's denominator.
#pragma once

#include "elementary.h"
#include "vectors.h"

namespace glass {

template <typename Config>
struct MergeAttention {
  // merge.py generates these.
  using Arrays = MergeArrays;
  using Params = MergeParams;
  CONST int kRun = Config::kRun;
  using Given = Pack<typename Config::In, kRun>;

  // A team of threads within one block takes a head of one token.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const int member = worker.index % params.team;
    const unsigned wanted =
        unsigned(worker.block) * (Config::kThreads / params.team) + worker.index / params.team;
    const unsigned row = smaller(wanted, unsigned(params.rows - 1));
    const unsigned heads = params.heads, tokens = params.tokens;
    const unsigned outer = row / heads / tokens, token = row / heads % tokens, head = row % heads;
    const float a_lse = or_empty(arrays.a_lse[params.a_lse.offset(outer, token, head)]);
    const float b_lse = or_empty(arrays.b_lse[params.b_lse.offset(outer, token, head)]);
    barrier();  // The result may take the place of a_lse.
    if (wanted != row) return;

    const bool has_a = a_lse != empty(), has_b = b_lse != empty();
    const float largest = has_a || has_b ? math::max(a_lse, b_lse) : 0;
    const float a_share = math::exp(a_lse - largest), b_share = math::exp(b_lse - largest);
    const float total = a_share + b_share, a_weight = a_share / total, b_weight = b_share / total;
    if (member == 0)
      arrays.lse[params.lse.offset(outer, token, head)] = largest + elementary::log(total);
    for (int column = member * kRun; column < params.size; column += params.team * kRun) {
      const Given a = load_pack<Given>(arrays.a + params.a.offset(outer, token, head, column));
      const Given b = load_pack<Given>(arrays.b + params.b.offset(outer, token, head, column));
      Pack<typename Config::Out, kRun> results;
      UNROLL
      for (int e = 0; e < kRun; ++e) {
        const float of_a = has_a ? static_cast<float>(a.at[e]) * a_weight : 0;
        const float sum = has_b ? math::fma(static_cast<float>(b.at[e]), b_weight, of_a) : of_a;
        results.at[e] = static_cast<typename Config::Out>(sum);
      }
      store_pack(arrays.out + params.out.offset(outer, token, head, column), results);
    }
  }

  static FUNC float empty() { return bit_cast<float>(0xff800000u); }

  // FlashAttention-2 marks an empty part with plus infinity.
  static FUNC float or_empty(float lse) { return lse == -empty() ? empty() : lse; }
};

}  // namespace glass
