// The online softmax. Each row keeps its largest logit so far, row_max. Its row_sum and its
// accumulators are relative to that.
#pragma once

#include "attention_call.h"
#include "block_mma.h"
#include "simt_atom.h"

namespace glass {

CONST float kLog2E = 1.44269504088896340736f, kLowest = -3.40282346638528859812e38f;

FUNC float minus_infinity() { return bit_cast<float>(0xff800000u); }

// Normalizes a finished row. Its row_max is minus infinity only if all its keys are masked.
template <typename Config>
struct SoftmaxFinalize {
  // Logits are kept in base 2, unless a mask may add the lowest float, which would overflow there.
  CONST float kUnit = AttentionParams::has_additive_mask ? 1 : kLog2E;

  static FUNC float exp_diff(float logit, float row_max) {
    return math::exp2((logit - math::max(row_max, kLowest)) * (kLog2E / kUnit));
  }

  // A fully masked row gives zeros. Any other is multiplied by `factor`.
  bool fully_masked;
  float factor;
  // The softmax's denominator, relative to its largest logit.
  float largest, denominator;

  FUNC SoftmaxFinalize(THREAD const AttentionCall& call, int head, float row_max, float row_sum)
      THREAD : fully_masked(row_max == minus_infinity()) {
    THREAD const AttentionParams& params = call.params;
    const float sink =
        params.has_sinks ? params.sinks.at(call.arrays.sinks, head, 0) * kUnit : minus_infinity();
    largest = math::max(row_max, sink);
    const float rescale_by = params.has_sinks ? exp_diff(row_max, largest) : 1;
    const float scale = call.result_scale();
    denominator =
        params.has_sinks ? math::fma(row_sum, rescale_by, exp_diff(sink, largest)) : row_sum;
    factor = rescale_by / denominator * scale;
    if (scale != scale) denominator = scale;
  }

  FUNC float result(float sum) const THREAD { return fully_masked ? 0 : sum * factor; }
};

// A BlockMma whose accumulators are indexed (i, j): a lane's i-th row, and its j-th column in it.
template <typename Atom, int kHeight, int kWidth, int kAtomsM, int kWarpsN>
struct RowWiseMma {
  using Mma = BlockMma<Atom, kHeight, kWidth, kAtomsM, kWidth / Atom::kN / kWarpsN>;
  CONST int kRun = Atom::kRun;
  CONST int kRows = kAtomsM * Atom::kLaneRows, kColumns = Mma::kRuns * kRun / kRows;
  static_assert(kWidth % (Atom::kN * kWarpsN) == 0, "warps take whole atoms");

  Mma mma;

  FUNC explicit RowWiseMma(int thread_id) THREAD : mma(thread_id) {}

  static FUNC int run(int i, int j) {
    return (i / Atom::kLaneRows * kColumns + j) / kRun * Atom::kLaneRows + i % Atom::kLaneRows;
  }

  FUNC THREAD float& at(int i, int j) THREAD { return mma.accum[run(i, j) * kRun + j % kRun]; }
  FUNC int row(int i) const THREAD { return mma.row(run(i, 0)); }
  FUNC int column(int j) const THREAD { return mma.column(run(0, j)) + j % kRun; }
};

// Each warp has kAtomsM atoms of rows. kWarpsD warps have the same rows: each computes all their
// scores, and a share of the result's columns. Or else there is one warp's worth of rows, and
// kWarpsK warps each take a share of every tile's keys, with a softmax of its own.
template <typename Config>
struct OnlineSoftmax {
  using Atom = typename Config::ValueAtom;
  using Scores = RowWiseMma<typename Config::ScoreAtom, Config::BM, Config::BN, Config::kAtomsM,
                            Config::kWarpsK>;
  using Accum = RowWiseMma<Atom, Config::BM, Config::kValueWidth, Config::kAtomsM, Config::kWarpsD>;
  CONST int kRows = Accum::kRows, kSteps = Config::BN / Config::kWarpsK / Atom::kK;
  // Where the MMA flushes subnormal operands, P is scaled up by this. Otherwise the many small
  // probabilities of a long request would be lost.
  CONST float kLift = Config::flushes_subnormals ? 1 << 15 : 1;
  static_assert(Accum::Mma::kThreads * Config::kWarpsK == Config::kThreads,
                "every warp has its place");

  struct Probs {
    typename Atom::A at[kSteps][Config::kAtomsM];
  };

  Accum accum;
  // Until `finish`, a lane's row_sum covers only its own columns.
  float row_max[kRows], row_sum[kRows];

  FUNC explicit OnlineSoftmax(int thread_id) THREAD : accum(thread_id), row_sum{} {
    UNROLL
    for (int i = 0; i < kRows; ++i) row_max[i] = minus_infinity();
  }

  static FUNC Scores new_scores(int thread_id) {
    return Scores(thread_id / kWarp / Config::kWarpsD * kWarp + thread_id % kWarp);
  }

  // Updates the statistics with one tile of logits, and gives P. `sees` says whether a row has an
  // unmasked logit. It is enough that one lane of the row reports one.
  FUNC void update(THREAD Scores& logits, THREAD const bool (&sees)[kRows], THREAD Probs& probs)
      THREAD {
    UNROLL
    for (int i = 0; i < kRows; ++i) rescale(i, exponentiate(logits, i, sees[i]));
    narrow(logits, probs);
  }

  // Raises a row's maximum to cover its logits, and returns the factor that rescales its
  // accumulators.
  FUNC float raise_row_max(THREAD Scores& logits, int i, bool sees) THREAD {
    float new_max = math::max(row_max[i], sees ? kLowest : minus_infinity());
    UNROLL
    for (int j = 0; j < Scores::kColumns; ++j) new_max = math::max(new_max, logits.at(i, j));
    UNROLL
    for (int bit = 1; bit < kWarp; bit *= 2) {
      if (Atom::kRowPeers & bit)
        new_max = math::max(new_max, shuffle(new_max, accum.mma.lane ^ bit));
    }
    const float rescale_by = SoftmaxFinalize<Config>::exp_diff(row_max[i], new_max);
    row_max[i] = new_max;
    row_sum[i] *= rescale_by;
    return rescale_by;
  }

  // The same, and it turns the row's logits into P in place.
  FUNC float exponentiate(THREAD Scores& logits, int i, bool sees) THREAD {
    const float rescale_by = raise_row_max(logits, i, sees);
    UNROLL
    for (int j = 0; j < Scores::kColumns; ++j)
      row_sum[i] += logits.at(i, j) =
          SoftmaxFinalize<Config>::exp_diff(logits.at(i, j), row_max[i]);
    UNROLL
    for (int j = 0; j < Scores::kColumns; ++j) logits.at(i, j) *= kLift;
    return rescale_by;
  }

  FUNC void rescale(int i, float rescale_by) THREAD {
    UNROLL
    for (int j = 0; j < Accum::kColumns; ++j) accum.at(i, j) *= rescale_by;
  }

  // Rounds P to the type of the MMA's operands.
  FUNC void narrow(THREAD Scores& wide, THREAD Probs& probs) const THREAD {
    UNROLL
    for (int e = 0; e < kSteps * Config::kAtomsM; ++e) {
      const int step = e % kSteps, atom = e / kSteps;
      probs.at[step][atom] = Config::ScoreAtom::to_a(&wide.at(atom * Atom::kLaneRows, 0),
                                                     step * Atom::kK, accum.mma.lane);
    }
  }

  // Accumulates P @ V. `values` is indexed (key, element).
  template <typename Matrix>
  FUNC void add(THREAD const Probs& probs, Matrix values, int thread_id) THREAD {
    const int first_key = Config::kWarpsK > 1 ? new_scores(thread_id).mma.first_column : 0;
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      typename Accum::Mma::Fragments fragments;
      UNROLL
      for (int i = 0; i < Config::kAtomsM; ++i) fragments.a[i] = probs.at[step][i];
      accum.mma.load_b(fragments, values.transposed(), first_key + step * Atom::kK);
      accum.mma.multiply(fragments);
    }
  }

  // After `finish`, adds the other key warps' results to the first's, in order. Their own rows lie
  // past the tile's end, so they store nothing.
  FUNC void add_key_warps(Worker worker) THREAD {
    using Quad = Pack<float, 4>;
    constexpr int kQuads = kRows * Accum::kColumns / 4, kThreads = Config::kThreads;
    SHARED float* maxima = worker.shared_at<float>(0);
    SHARED float* sums = maxima + kRows * kThreads;
    SHARED float* quads = sums + kRows * kThreads;
    const int lane = accum.mma.lane;
    barrier();
    UNROLL
    for (int i = 0; i < kRows; ++i) maxima[i * kThreads + worker.index] = row_max[i];
    barrier();
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float own = row_max[i];
      UNROLL
      for (int other = 0; other < kThreads; other += kWarp)
        row_max[i] = math::max(row_max[i], maxima[i * kThreads + other + lane]);
      const float rescale_by = SoftmaxFinalize<Config>::exp_diff(own, row_max[i]);
      rescale(i, rescale_by);
      sums[i * kThreads + worker.index] = row_sum[i] *= rescale_by;
    }
    UNROLL
    for (int q = 0; q < kQuads; ++q) {
      THREAD const float* own = accum.mma.accum + 4 * q;
      if (worker.index >= kWarp)
        store_pack(quads + 4 * (q * kThreads + worker.index),
                   Quad{{own[0], own[1], own[2], own[3]}});
    }
    barrier();
    UNROLL_BY(1)
    for (int other = kWarp + lane; worker.index < kWarp && other < kThreads; other += kWarp) {
      UNROLL
      for (int i = 0; i < kRows; ++i) row_sum[i] += sums[i * kThreads + other];
      UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const Quad its = load_pack<Quad>(quads + 4 * (q * kThreads + other));
        UNROLL
        for (int e = 0; e < 4; ++e) accum.mma.accum[4 * q + e] += its.at[e];
      }
    }
    barrier();
  }

  // Every row's result will be NaN, even one that has seen no key.
  FUNC void set_to_nan() THREAD {
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      row_max[i] = 0;
      row_sum[i] = not_a_number();
    }
  }

  FUNC void finish() THREAD {
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      UNROLL
      for (int bit = 1; bit < kWarp; bit *= 2) {
        if (Atom::kRowPeers & bit) row_sum[i] += shuffle(row_sum[i], accum.mma.lane ^ bit);
      }
      UNROLL
      for (int j = 0; j < Accum::kColumns; ++j) accum.at(i, j) *= 1 / kLift;
    }
  }
};

}  // namespace glass
