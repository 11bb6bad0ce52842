// Turns the scores Q @ K into logits: scaled, capped, biased and masked, in that order.
#pragma once

#include "softmax.h"

namespace glass {

// The Taylor series is used near zero, where the exponential form loses precision.
FUNC float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float series = math::fma(x * square, math::fma(square, 2.0f / 15, -1.0f / 3), x);
  const float far = math::fma(-2.0f, math::reciprocal(math::exp2(x * (2 * kLog2E)) + 1), 1.0f);
  return square < 0.01f ? series : far;
}

// What a mask adds to a logit.
template <typename T>
FUNC float bias_of(T entry) {
  return static_cast<float>(entry);
}

FUNC float bias_of(bool entry) { return entry ? 0.0f : minus_infinity(); }

template <typename Config>
struct Logits {
  using Scores = typename OnlineSoftmax<Config>::Scores;
  CONST int kRows = Scores::kRows;
  CONST float kUnit = SoftmaxFinalize<Config>::kUnit;

  THREAD const AttentionCall& call;
  THREAD const QueryTile& q_tile;
  int kv_head;
  float scale;
  GLOBAL const Masking* tile_map;

  FUNC Logits(THREAD const AttentionCall& whole, THREAD const QueryTile& rows, int head) THREAD
      : call(whole),
        q_tile(rows),
        kv_head(head),
        scale(whole.k_scale() * whole.params.scale),
        tile_map(Config::is_mask_scanned ? whole.summary_of(rows, Config::BM).tile_map()
                                         : nullptr) {}

  FUNC bool is_marked(int first_key, Masking masking) const THREAD {
    return Config::is_mask_scanned && tile_map[unsigned(first_key) / Config::BN] == masking;
  }

  // Whether every row sees every key of the tile, and no mask changes their logits.
  FUNC bool is_inside(int first_key) const THREAD {
    if (Config::has_mask) return is_marked(first_key, Masking::clear);
    return q_tile.common.has(first_key) && q_tile.common.has(first_key + Config::BN - 1);
  }

  // On the diagonal and at the edge of padding, `visible_keys` says all that the mask would.
  FUNC bool needs_mask(int first_key) const THREAD {
    if (!Config::is_mask_scanned) return Config::has_mask;
    return !is_marked(first_key, Masking::causal) &&
           (larger(first_key, q_tile.seen.first) < q_tile.common.first ||
            smaller(first_key + Config::BN, q_tile.seen.end) > q_tile.common.end);
  }

  // The keys that a row sees in a tile, unless the tile `needs_mask`.
  FUNC Span visible_keys(int row, int first_key) const THREAD {
    const int position = q_tile.lag + call.query(q_tile, kv_head, row).token;
    Span keys = call.keys_seen(position, q_tile.seen.end);
    if (Config::is_mask_scanned) keys.first = larger(keys.first, q_tile.seen.first);
    if (is_marked(first_key, Masking::causal)) keys.end = smaller(keys.end, position + 1);
    return keys;
  }

  // Where it reads a mask, it sets any `is_seen` for each key of the tile that some row sees.
  FUNC void make(THREAD Scores& scores, int first_key, THREAD bool (&sees)[kRows],
                 SHARED int* is_seen = nullptr) const THREAD {
    const float cap = call.params.softcap;
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      sees[i] = true;
      UNROLL
      for (int j = 0; j < Scores::kColumns; ++j) {
        THREAD float& x = scores.at(i, j);
        x = Config::has_softcap ? hyperbolic_tangent(x * scale * (1 / cap)) * cap * kUnit
                                : x * (scale * kUnit);
      }
    }
    if (is_inside(first_key) && !Config::has_alibi) return;
    UNROLL
    for (int i = 0; i < kRows; ++i) sees[i] = bias_and_mask(scores, i, first_key, is_seen);
  }

  FUNC bool bias_and_mask(THREAD Scores& scores, int i, int first_key, SHARED int* is_seen) const
      THREAD {
    THREAD const AttentionParams& params = call.params;
    const Query query = call.query(q_tile, kv_head, scores.row(i));
    const int position = q_tile.lag + query.token;
    const Span visible = visible_keys(scores.row(i), first_key);
    const float slope =
        Config::has_alibi ? params.alibi_slopes.at(call.arrays.alibi_slopes, query.head, 0) * kUnit
                          : 0;
    const int own_key = first_key + scores.column(0);
    GLOBAL const typename Config::Mask* mask =
        static_cast<GLOBAL const typename Config::Mask*>(call.arrays.mask) +
        params.mask.offset(q_tile.request, query.token, query.head,
                           Config::has_mask ? call.first_key(q_tile.request) + own_key : 0);
    const int64 step = Config::has_dense_mask_rows ? 1 : params.mask.element;
    const bool reads_mask = needs_mask(first_key);

    const unsigned count = visible.first < visible.end ? visible.end - visible.first : 0;
    bool sees_any = !Config::has_mask &&
                    larger(visible.first, first_key) < smaller(visible.end, first_key + Config::BN);
    UNROLL
    for (int j = 0; j < Scores::kColumns; ++j) {
      const int along = scores.column(j) - scores.column(0);
      THREAD float& x = scores.at(i, j);
      bool sees = unsigned(own_key - visible.first + along) < count;
      if (Config::has_alibi) x = math::fma(slope, float(own_key + along - position), x);
      if (Config::has_mask) {
        const float bias = sees && reads_mask ? bias_of(mask[along * step]) : 0;
        x += bias;
        sees &= bias != minus_infinity();
        if (sees && is_seen) is_seen[scores.column(j)] = 1;
        sees_any |= sees;
      }
      if (!sees) x = minus_infinity();
    }
    return sees_any;
  }
};

}  // namespace glass
