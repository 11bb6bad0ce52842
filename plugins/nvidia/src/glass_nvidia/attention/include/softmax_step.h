// One KV tile's step of the online softmax, in as few instructions as its scores allow.
#pragma once

#include "logits.h"
#include "warp.h"

namespace glass {

template <typename Config>
struct SoftmaxStep {
  using Softmax = OnlineSoftmax<Config>;
  CONST int BN = Config::BN, kRows = Softmax::kRows, kColumns = Softmax::Scores::kColumns;
  // row_max need only be near the row's largest logit, since a P of up to 2^8 fits either 16-bit
  // type. So after the first tile it is seldom updated, and the accumulators are seldom rescaled.
  CONST float kToBase2 = kLog2E / Logits<Config>::kUnit, kHeadroom = 8 / kToBase2;
  // row_max is a rounded logit, and the fast path subtracts it from unrounded ones. Above this
  // magnitude the difference would show, so the slow path is taken.
  CONST float kLargestRowMax = 1024;

  // Whether the accumulators must be rescaled before the next P @ V, and by what.
  struct Rescaling {
    bool is_needed;
    float by[kRows];
  };

  // P is two to the power of a score times `factor`, plus its row's offset.
  struct Exponent {
    float factor, offsets[kRows];
  };

  Softmax& softmax;
  const Logits<Config>& logits;
  typename Softmax::Scores& scores;

  // Turns the scores into P in place. kIsFirst says that the accumulators are still empty.
  template <bool kIsFirst>
  FUNC void run(int tile, Rescaling& rescaling) {
    bool sees[kRows] = {true, true};
    const float factor = hide_and_bias(tile, sees);
    rescaling.is_needed = !kIsFirst && !__all_sync(kAllLanes, stays_near_row_max(factor));
    if (kIsFirst || rescaling.is_needed) {
      update_row_max(factor, sees, rescaling.by);
    } else {
      exponentiate(from_row_max(factor), {0, kColumns});
    }
  }

  // For a caller with no P @ V in flight, which then calls `exponentiate` a few columns at a time.
  // It rescales the accumulators itself.
  FUNC Exponent prepare(int tile) {
    bool sees[kRows] = {true, true};
    const float factor = hide_and_bias(tile, sees);
    if (__all_sync(kAllLanes, stays_near_row_max(factor))) return from_row_max(factor);
    UNROLL
    for (int e = 0; e < kRows * kColumns; ++e) scores.mma.accum[e] *= factor;
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      softmax.rescale(i, softmax.raise_row_max(scores, i, sees[i]));
      UNROLL
      for (int j = 0; j < kColumns; ++j) scores.at(i, j) -= math::max(softmax.row_max[i], kLowest);
    }
    return {kToBase2, {}};
  }

  // Returns what the scores must still be multiplied by to be logits. If they need only scaling,
  // the scale is folded into the exponent's multiply-add.
  FUNC float hide_and_bias(int tile, bool (&sees)[kRows]) {
    const bool is_inside = logits.is_inside(tile * BN);
    const bool are_raw = !Config::has_softcap && !Config::has_alibi && logits.scale > 0 &&
                         (is_inside || !logits.needs_mask(tile * BN));
    const float factor = are_raw ? logits.scale * logits.kUnit : 1;
    if (!are_raw) {
      logits.make(scores, tile * BN, sees);
    } else if (!is_inside) {
      UNROLL
      for (int i = 0; i < kRows; ++i)
        sees[i] = hide_outside(i, logits.visible_keys(scores.row(i), tile * BN), tile * BN);
    }
    return factor;
  }

  // Hides the scores of a row's keys outside a range, and says whether this lane has any inside.
  // With a bit for each, it takes one instruction for a score.
  FUNC bool hide_outside(int i, Span keys, int first_key) {
    // A lane has two neighbouring columns in every eight.
    const auto bits_before = [&](int key) {
      const int columns = larger(key - first_key - scores.column(0), 0);
      return __funnelshift_lc(~0u, 0, columns / 8 * 2 + smaller(columns % 8, 2));
    };
    const unsigned bits = bits_before(smaller(keys.end, first_key + BN)) & ~bits_before(keys.first);
    UNROLL
    for (int j = 0; j < kColumns; ++j) {
      if (!(bits >> j & 1)) scores.at(i, j) = minus_infinity();
    }
    return bits;
  }

  // Whether every logit is within kHeadroom of row_max. False for a row that has no row_max yet.
  FUNC bool stays_near_row_max(float factor) {
    bool stays = true;
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      float maxima[] = {scores.at(i, 0), scores.at(i, 1)};
      UNROLL
      for (int j = 2; j < kColumns; ++j) maxima[j % 2] = math::max(maxima[j % 2], scores.at(i, j));
      stays &=
          math::fma(math::max(maxima[0], maxima[1]), factor, -softmax.row_max[i]) <= kHeadroom &&
          math::abs(softmax.row_max[i]) < kLargestRowMax;
    }
    return stays;
  }

  FUNC Exponent from_row_max(float factor) const {
    return {factor * kToBase2, {-softmax.row_max[0] * kToBase2, -softmax.row_max[1] * kToBase2}};
  }

  // Of some of this lane's columns.
  FUNC void exponentiate(const Exponent& exponent, Span columns) {
    UNROLL
    for (int e = kRows * columns.first; e < kRows * columns.end; ++e) {
      const int i = e % kRows;
      float& x = scores.at(i, e / kRows);
      softmax.row_sum[i] += x = math::exp2(math::fma(x, exponent.factor, exponent.offsets[i]));
    }
  }

  FUNC void update_row_max(float factor, const bool (&sees)[kRows], float (&rescale_by)[kRows]) {
    UNROLL
    for (int e = 0; e < kRows * kColumns; ++e) scores.mma.accum[e] *= factor;
    UNROLL
    for (int i = 0; i < kRows; ++i) rescale_by[i] = softmax.exponentiate(scores, i, sees[i]);
  }
};

}  // namespace glass
