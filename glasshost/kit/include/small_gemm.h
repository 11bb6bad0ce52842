// Many small GEMMs per block: stage them together, multiply in registers, store together.
#pragma once

#include "block_mma.h"
#include "epilogue.h"
#include "simt_mma.h"
#include "stage.h"
#include "unstaged.h"

namespace glass {

// What takes the place of a problem's whole result, if anything does.
struct Filling {
  bool is_used;
  float value;
};

// For a kernel that picks operands by index, the offsets are added to a problem's own.
struct OwnOperands {
  FUNC int64 a_offset(int64) const THREAD { return 0; }
  FUNC int64 b_offset(int64) const THREAD { return 0; }
  FUNC int64 bias_offset(int64) const THREAD { return 0; }
  FUNC Filling filling(int64) const THREAD { return {}; }
};

template <typename Config>
struct SmallGemm {
  using Arrays = Operands;
  using Params = GemmParams;
  using Mma = typename Config::Mma;
  using Real = typename Config::Real;
  template <typename Spec>
  using StageOf =
      Either<Spec::kIsStaged, Stage<Spec, Config::kRank, Config::kProblems, Config::kThreads>,
             Unstaged<Spec, Config::kRank, Config::kProblems>>;
  using SpecA = typename Config::StageA;
  using SpecB = typename Config::StageB;
  using SpecC = typename Config::StageC;
  using SpecOut = typename Config::StageOut;
  CONST int kPaddedK =
      (Config::kK + Mma::kDepthMultiple - 1) / Mma::kDepthMultiple * Mma::kDepthMultiple;
  static_assert(Config::kProblems * Mma::kThreads <= Config::kThreads, "too few threads");

  static FUNC void run(Worker worker, Arrays operands, THREAD const GemmParams& gemm) {
    run_with(OwnOperands{}, worker, operands, gemm);
  }

  // The rows before `first_row` are not stored. The result must then be staged.
  template <typename Picks>
  static FUNC void run_with(Picks picks, Worker worker, Arrays operands,
                            THREAD const GemmParams& gemm, int first_row = 0) {
    const int64 first = worker.block * Config::kProblems, own = first + worker.index;
    const bool is_picker = worker.index < Config::kProblems && own < gemm.batch.count;
    const StageOf<SpecA> a(worker, gemm.batch, gemm.a, is_picker ? picks.a_offset(own) : 0);
    const StageOf<SpecB> b(worker, gemm.batch, gemm.b, is_picker ? picks.b_offset(own) : 0);
    const StageOf<SpecC> c(worker, gemm.batch, gemm.c);
    const StageOf<SpecOut> out(worker, gemm.batch, gemm.out);
    if (Config::kHasStarts) barrier();

    a.fetch(operands.a);
    b.fetch(operands.b);
    if (Config::use_out_source) c.fetch(operands.c);
    copy_commit();
    a.fetch_leftover(operands.a);
    b.fetch_leftover(operands.b);
    if (Config::use_out_source) c.fetch_leftover(operands.c);
    a.template clear_padding<Config::kK, kPaddedK, !SpecA::kColumnMajor>();
    b.template clear_padding<Config::kK, kPaddedK, SpecB::kColumnMajor>();
    copy_wait<0>();
    barrier();

    // Where the batch is the fastest axis, neighbouring threads take neighbouring problems.
    constexpr bool kAcross = Config::kIsInterleaved;
    const int problem = kAcross ? worker.index % Config::kProblems : worker.index / Mma::kThreads;
    const int member = kAcross ? worker.index / Config::kProblems : worker.index % Mma::kThreads;
    const int problems = Config::kProblems == 1
                             ? 1
                             : int(smaller<int64>(Config::kProblems, gemm.batch.count - first));
    const bool has_problem = problem < problems && member < Mma::kThreads;
    Mma mma(member);
    if (has_problem) {
      mma.template accumulate<kPaddedK>(a.matrix(problem, operands.a),
                                        b.matrix(problem, operands.b).transposed());
    }
    if (SpecOut::kIsStaged) barrier();  // The result takes the place of a and b.

    if (has_problem) {
      finish(mma, c.matrix(problem, operands.c),
             operands.bias + gemm.batch.offset(first + problem, gemm.bias) +
                 picks.bias_offset(first + problem),
             out.matrix(problem, operands.out), gemm, picks.filling(first + problem));
    }
    if (SpecOut::kIsStaged) barrier();
    out.flush(operands.out, first_row);
  }

  template <typename C, typename Out>
  static FUNC void finish(THREAD const Mma& mma, C c, GLOBAL const typename Config::Bias* bias,
                          Out out, THREAD const GemmParams& gemm, Filling filling) {
    constexpr bool kPacksC = Config::use_out_source && !C::kColumnMajor;
    constexpr int kWidest = Out::kColumnMajor ? 1 : smaller(Mma::kRun, Out::kVector);
    constexpr int kSize = kPacksC ? smaller(kWidest, C::kVector) : kWidest;
    constexpr int kSizeC = kPacksC ? kSize : 1, kSums = Mma::kRuns * Mma::kRun;
    if (SpecOut::kIsStaged || !(Config::use_out_source || Config::has_bias)) {
      UNROLL
      for (int sum = 0; sum < kSums; sum += kSize) {
        const Place at(mma, sum);
        if (!at.exists) continue;
        out.store(at.row, at.column, finished<kSize, kSizeC>(mma, at, c, bias, gemm, filling));
      }
      return;
    }
    // A group's loads from global memory all come before its stores, which could alias them.
    constexpr int kPacks = larger(16 / kSize, 1);
    UNROLL
    for (int first = 0; first < kSums; first += kPacks * kSize) {
      Pack<typename Config::Out, kSize> results[kPacks] = {};
      UNROLL
      for (int i = 0; i < kPacks; ++i) {
        const Place at(mma, first + i * kSize);
        if (at.exists) results[i] = finished<kSize, kSizeC>(mma, at, c, bias, gemm, filling);
      }
      UNROLL
      for (int i = 0; i < kPacks; ++i) {
        const Place at(mma, first + i * kSize);
        if (at.exists) out.store(at.row, at.column, results[i]);
      }
    }
  }

  // Where one of a thread's sums lies in the result.
  struct Place {
    int sum, row, column;
    bool exists;

    FUNC Place(THREAD const Mma& mma, int index) THREAD {
      sum = index, row = mma.row(sum / Mma::kRun);
      column = mma.column(sum / Mma::kRun) + sum % Mma::kRun;
      exists = sum < Mma::kRuns * Mma::kRun && row < Config::kM && column < Config::kN;
    }
  };

  template <int kSize, int kSizeC, typename C>
  static FUNC Pack<typename Config::Out, kSize> finished(THREAD const Mma& mma, Place at, C c,
                                                         GLOBAL const typename Config::Bias* bias,
                                                         THREAD const GemmParams& gemm,
                                                         Filling filling) {
    Pack<typename Config::C, kSizeC> c_values{};
    Pack<typename Config::Out, kSize> results;
    UNROLL
    for (int i = 0; i < kSize; ++i) {
      // The end of a pack may lie in the padding.
      const int column =
          Config::kN % kSize ? smaller(at.column + i, Config::kN - 1) : at.column + i;
      if (Config::use_out_source && i % kSizeC == 0) {
        c_values = c.template pack<kSizeC>(at.row, column);
      }
      const int64 bias_index = at.row * gemm.bias.row + column * gemm.bias.column;
      const Real bias_value = Config::has_bias ? static_cast<Real>(bias[bias_index]) : Real(0);
      const Real c_value = static_cast<Real>(c_values.at[i % kSizeC]);
      const Real sum = static_cast<Real>(mma.accum[at.sum + i]);
      results.at[i] = epilogue<Config>(sum, c_value, bias_value, gemm.scalars);
      if (filling.is_used) results.at[i] = static_cast<typename Config::Out>(filling.value);
    }
    return results;
  }
};

}  // namespace glass
